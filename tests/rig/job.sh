#!/usr/bin/env bash
# A job that runs STEPS steps and logs each start, save and finish to /witness. Its save is not atomic,
# so the next attempt can detect a checkpoint that was taken part-way through one.
cd "$SUNWARD_CHECKPOINT_DIR" || exit
tell() { echo "$KEY $SUNWARD_JOB_ID $SUNWARD_ATTEMPT $NODE_RANK $*" >>/witness/jobs; }
weights() { printf "$KEY $1 %.0s" {1..2000}; }

save() {
    echo "$step" >step
    sleep 0.05
    weights "$step" >weights
    tell saved "$step"
}

step=0
[ ! -e step ] || step=$(<step)
tell started "$step"
[ "$step" = 0 ] || [ "$(<weights)" = "$(weights "$step")" ] || tell torn "$step"

trap 'is_signalled=1' TERM
while ((step < STEPS)); do
    sleep 2 &
    wait
    [ -z "${is_signalled:-}" ] || { save && exit; }
    step=$((step + 1))
    if ((step % 2 == 0 && PET_NNODES == 1)); then
        save
        touch "$SUNWARD_CHECKPOINT_READY"
        while [ -e "$SUNWARD_CHECKPOINT_READY" ]; do sleep 0.1; done
    fi
done
echo "$KEY" >"$SUNWARD_OUTPUT_DIR/key"
tell finished "$step"
