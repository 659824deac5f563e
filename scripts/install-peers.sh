#!/usr/bin/env bash
# Installs the schedulers that `make bench` compares with Sunward. Needs root, Debian and micromamba.
set -euo pipefail
peers=$(realpath --canonicalize-missing "$1")
export PATH=$PATH:/usr/sbin

for program in ip munged slurmctld; do
    command -v $program >/dev/null ||
        { apt-get update -qq && apt-get install -y -qq --no-install-recommends iproute2 munge slurm-wlm; }
done
[ -x "$peers/nomad/bin/nomad" ] ||
    micromamba create --yes --quiet --prefix "$peers/nomad" --channel conda-forge nomad=1.11
[ -d "$peers/python" ] || python3 -m venv "$peers/python"
"$peers/python/bin/pip" install --quiet --disable-pip-version-check \
    --constraint "$(dirname "$0")/python-tools.txt" hyperqueue==0.27.0 nats-py
