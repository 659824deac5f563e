#!/bin/bash
# A provider whose nodes are Slurm jobs: `slurm.sh create|delete|list`.
# Slurm's own variables, such as SBATCH_PARTITION, SBATCH_ACCOUNT and SBATCH_TIMELIMIT, apply as usual.
# Anything after `create` is passed to sbatch.
set -euo pipefail
prefix=sunward-$SUNWARD_FLEET-$SUNWARD_CLUSTER.

# Prints the amount of a node's resource, in sinfo's field $1, that goes with this cluster's GPUs. It is the least
# over all nodes with GPUs, so that it fits in any partition, less a tenth for what the site reserves.
share_of() {
    sinfo --all --noheader --Node --format "$1 %G" | sed 's/([^)]*)//g' | awk -v wanted="$SUNWARD_GPUS" '
        {
            gpus = 0
            for (i = split($2, resources, ","); i > 0; i--)
                if (sub(/^gpu:(.*:)?/, "", resources[i])) gpus += resources[i]
            if (gpus >= wanted && gpus > 0 && (!seen++ || $1 / gpus < least)) least = $1 / gpus
        }
        END { print int(least * wanted * 0.9) }'
}

case $1 in
create)
    # `--export NIL` keeps the region's environment, which holds its store's credentials, out of the job. `NONE` would
    # also log in as the user, who has no shell. `--propagate=NONE` keeps the region's limits out too.
    options=(--job-name "$prefix$SUNWARD_NODE" --nodes 1 --no-requeue --export NIL --propagate=NONE --chdir /tmp)
    options+=(--output "${SLURM_LOGS:-/tmp}/sunward-%j.log")
    # The node's jobs save when it gets this signal, three minutes before its time limit.
    options+=(--signal B:TERM@180)
    [ "$SUNWARD_GPUS" = 0 ] || options+=(--gres "gpu:$SUNWARD_GPUS")
    # Slurm's default is one CPU for the whole node.
    cpus=${SUNWARD_CPUS:-0} mib=${SUNWARD_MEMORY_MIB:-0}
    [[ $cpus != 0 || " $*" =~ \ (-c|--cpus|--exclusive) ]] || cpus=$(share_of %c)
    [[ $mib != 0 || " $*" =~ \ --mem || ${!SBATCH_MEM_PER_*} ]] || mib=$(share_of %m)
    [ "$cpus" = 0 ] || options+=(--cpus-per-task "$cpus")
    [ "$mib" = 0 ] || options+=(--mem "${mib}M")
    {
        echo '#!/bin/sh'
        # shellcheck disable=SC2016
        echo 'export PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin; export USER=$(id -un)'
        # shellcheck disable=SC2016
        echo 'export HOME=$(getent passwd "$USER" | cut -d: -f6)'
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
