#!/bin/bash
# A provider whose nodes are Slurm jobs: `slurm.sh create|delete|list`.
# Slurm's own SBATCH_PARTITION, SBATCH_ACCOUNT, SBATCH_TIMELIMIT and the like apply.
# Anything after `create` is passed to sbatch.
set -euo pipefail
prefix=sunward-$SUNWARD_FLEET-$SUNWARD_CLUSTER.

case $1 in
create)
    # Nothing of the region's environment goes along: it holds the credentials of its store.
    options=(--job-name "$prefix$SUNWARD_NODE" --nodes 1 --no-requeue --export NONE --chdir /tmp)
    options+=(--output "${SLURM_LOGS:-/tmp}/sunward-%j.log")
    [ "$SUNWARD_GPUS" = 0 ] || options+=(--gres "gpu:$SUNWARD_GPUS")
    [ -z "${SUNWARD_CPUS:-}" ] || options+=(--cpus-per-task "$SUNWARD_CPUS")
    [ -z "${SUNWARD_MEMORY_MIB:-}" ] || options+=(--mem "${SUNWARD_MEMORY_MIB}M")
    {
        echo '#!/bin/sh'
        # Only the GPUs that Slurm has given it, and within Slurm's limits.
        # shellcheck disable=SC2016
        echo 'export SUNWARD_NO_CGROUP=true ${CUDA_VISIBLE_DEVICES:+SUNWARD_DEVICES=$CUDA_VISIBLE_DEVICES}'
        echo "${SETUP:-}"
        cat
    } | sbatch --quiet "${options[@]}" "${@:2}"
    ;;
delete)
    scancel --user "$(id -un)" --name "$prefix$SUNWARD_NODE"
    ;;
list)
    squeue --all --noheader --user "$(id -un)" --format %j |
        while read -r name; do
            if [[ $name == "$prefix"* ]]; then echo "${name#"$prefix"}"; fi
        done
    ;;
*)
    echo "usage: slurm.sh create|delete|list" >&2
    exit 2
    ;;
esac
