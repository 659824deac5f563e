#!/usr/bin/env bash
# Moves a job with one large file of random bytes between two regions of a local fleet, and prints each
# process's peak memory. It needs free disk space of five times SIZE.
# Usage: move-large-checkpoint.sh BINARY [SIZE]
set -euo pipefail
sunward=$1
size=${2:-10GB}
XDG_STATE_HOME=$(mktemp -d)
export XDG_STATE_HOME
unset SUNWARD_CLIENT
fleet=$XDG_STATE_HOME/fleet
chmod 711 "$XDG_STATE_HOME"
echo 'planner.enabled = false' >"$XDG_STATE_HOME/policy.toml"

"$sunward" up --dir "$fleet" --policy "$XDG_STATE_HOME/policy.toml" --port 7750 2>/dev/null &
trap 'kill $!; wait; rm -rf "$XDG_STATE_HOME"' EXIT
until [ -e "$fleet/client.json" ]; do kill -0 $! && sleep 0.1; done

# shellcheck disable=SC2016 # The job's own shell expands these.
id=$("$sunward" submit --resumable --env SIZE="$size" -- bash -c 'cd $SUNWARD_CHECKPOINT_DIR
    [ $SUNWARD_ATTEMPT = 1 ] || { echo resumed; cksum weights | cmp - sum && echo intact; exit; }
    head -c $SIZE /dev/urandom >weights; cksum weights >sum; trap "exit 0" TERM; echo written; sleep inf & wait')
await() { until "$sunward" logs "$id" | grep "$1" >/dev/null; do sleep 1; done; }
await written
began=$SECONDS
"$sunward" migrate "$id" --to frankfurt >/dev/null
await resumed
echo "$size moved in $((SECONDS - began)) s"
"$sunward" wait "$id"
"$sunward" logs "$id" | tail -n 1

tr -d '",:' <"$fleet/pids.json" | while read -r name pid; do
    [ -z "$pid" ] || awk -v name="$name" '/VmHWM/ { printf "%-20s %4.0f MiB\n", name, $2 / 1024 }' "/proc/$pid/status"
done
