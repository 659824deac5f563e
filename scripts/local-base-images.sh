#!/usr/bin/env bash
# Builds stand-ins for the Dockerfile's two base images, for machines that can pull none.
# Needs root, debootstrap and a Debian mirror. The build image carries this machine's Rust toolchain
# and crates, so that the Dockerfile builds without a network.
set -euo pipefail
cd "$(dirname "$0")/.."

runtime=sunward-base:runtime
build="sunward-base:build-$(sha256sum Cargo.lock | cut -c1-12)"
has() { docker image inspect "$1" >/dev/null 2>&1; }

if ! has "$runtime" || ! has "$build"; then
    command -v debootstrap >/dev/null || apt-get install -y debootstrap >&2
    root=$(mktemp -d)
    trap 'rm -rf --one-file-system "$root"' EXIT
    # shellcheck disable=SC2016 # apt expands these itself.
    mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | head -n 1)
    debootstrap --variant=minbase --include=nats-server,python3,tini,gcc,libc6-dev bookworm "$root" "$mirror" >&2
    tar -C "$root" -c . | docker import - "$runtime" >&2

    cargo fetch --locked >&2
    cargo_home=${CARGO_HOME:-$HOME/.cargo}
    mkdir -p "$root$cargo_home" "$root/target/release"
    cp -a "$(rustc --print sysroot)" "$root/rust"
    cp -a "$cargo_home/registry" "$root$cargo_home/"
    # Dependencies that are already compiled here need not be compiled again.
    if [ -d target/release/deps ]; then
        tar -C target/release -c --exclude='*sunward*' deps build .fingerprint | tar -C "$root/target/release" -x --preserve-permissions
    fi
    settings="ENV PATH=/rust/bin:/usr/bin:/bin CARGO_HOME=$cargo_home CARGO_NET_OFFLINE=true CARGO_TARGET_DIR=/target"
    tar -C "$root" -c . | docker import --change "$settings" - "$build" >&2
fi
echo "SUNWARD_RUNTIME_IMAGE=$runtime"
echo "SUNWARD_BUILD_IMAGE=$build"
