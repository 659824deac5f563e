#!/bin/bash
# A provider whose nodes are Slurm jobs: `slurm.sh create|delete|list`.
# Slurm's own variables, such as SBATCH_PARTITION, SBATCH_ACCOUNT and SBATCH_TIMELIMIT, apply as usual.
# Anything after `create` is passed to sbatch.
set -euo pipefail
prefix=sunward-$SUNWARD_FLEET-$SUNWARD_CLUSTER.

case $1 in
create)
    # `--export NONE` keeps the region's environment, which holds its store's credentials, out of the job.
    options=(--job-name "$prefix$SUNWARD_NODE" --nodes 1 --no-requeue --export NONE --chdir /tmp)
    options+=(--output "${SLURM_LOGS:-/tmp}/sunward-%j.log")
    [ "$SUNWARD_GPUS" = 0 ] || options+=(--gres "gpu:$SUNWARD_GPUS")
    [ -z "${SUNWARD_CPUS:-}" ] || options+=(--cpus-per-task "$SUNWARD_CPUS")
    [ -z "${SUNWARD_MEMORY_MIB:-}" ] || options+=(--mem "${SUNWARD_MEMORY_MIB}M")
    {
        echo '#!/bin/sh'
        # The node agent uses only the GPUs that Slurm allocated, and keeps its jobs in Slurm's cgroup.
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
