#!/usr/bin/env bash
# Installs the external systems that `make test-full` runs Sunward against. Needs root, Debian and micromamba.
# They are installed outside the checkout, because jobs run as users who may not have access to it.
set -euo pipefail
parts=$1

for program in debootstrap iptables podman tc; do
    command -v $program >/dev/null ||
        { apt-get update -qq && apt-get install -y -qq --no-install-recommends debootstrap iproute2 iptables podman; }
done
[ -x "$parts/bin/torchrun" ] ||
    micromamba create --yes --quiet --prefix "$parts" --channel conda-forge \
        python=3.12 pytorch-cpu etcd kubernetes-client kubernetes-server seaweedfs
[ -x "$parts/aws/bin/moto_server" ] ||
    { python3 -m venv "$parts/aws" && "$parts/aws/bin/pip" install --quiet --disable-pip-version-check awscli 'moto[server]'; }
"$parts/bin/python" -m pip install --quiet --disable-pip-version-check --root-user-action ignore \
    accelerate lightning tensorboard transformers
