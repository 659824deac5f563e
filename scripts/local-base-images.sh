#!/usr/bin/env bash
# Builds local substitutes for the base images, for machines that cannot pull images, and prints their names.
# Needs root, debootstrap and a Debian mirror.
#
# With no argument, it builds a Debian image with systemd and ssh. With `s3`, it also builds an S3 server image.
# With `build`, it builds both, and an image with this machine's Rust toolchain and crates, so that the
# Dockerfile can be built offline. With `slurm SUITE`, it builds only an image with the Slurm of that Debian suite.
set -euo pipefail
cd "$(dirname "$0")/.."

packages=ca-certificates,gcc,iproute2,libc6-dev,make,nats-server,openssh-server,python3,sudo,systemd,tini,tzdata
runtime="sunward-base:runtime-$(echo $packages | sha256sum | cut -c1-12)"
build="sunward-base:build-$(sha256sum Cargo.lock | cut -c1-12)"
s3=sunward-base:s3
has() { docker image inspect "$1" >/dev/null 2>&1; }
exec 9>"${TMPDIR:-/tmp}/sunward-base-images.lock"
flock 9
root=$(mktemp -d)
trap 'rm -rf --one-file-system "$root"' EXIT
chmod 755 "$root"

# Builds the image $1 from the Debian suite $2 and the packages $3, unless it exists.
bootstrap() {
    has "$1" && return
    # shellcheck disable=SC2016 # apt expands these itself.
    mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | head -n 1)
    debootstrap --variant=minbase --include="$3" "$2" "$root" "$mirror" >&2
    rm "$root"/var/cache/apt/archives/*.deb
    tar -C "$root" -c . | docker import - "$1" >&2
    find "$root" -xdev -mindepth 1 -delete
}

if [ "${1:-}" = slurm ]; then
    bootstrap "sunward-base:slurm-$2" "$2" munge,slurm-client,slurmctld,slurmd
    echo "sunward-base:slurm-$2"
    exit
fi

bootstrap "$runtime" bookworm $packages
echo "SUNWARD_RUNTIME_IMAGE=$runtime"
[ -n "${1:-}" ] || exit 0

if ! has "$s3"; then
    cp "$(command -v weed)" "$root"
    printf 'FROM %s\nCOPY weed /usr/bin/\n' "$runtime" | docker build --quiet --tag "$s3" --file - "$root" >&2
    rm "$root/weed"
fi
echo "SUNWARD_S3_IMAGE=$s3"
[ "$1" = build ] || exit 0

if ! has "$build"; then
    cargo fetch --locked >&2
    cargo_home=${CARGO_HOME:-$HOME/.cargo}
    mkdir -p "$root/more$cargo_home" "$root/more/target/release"
    cp -a "$(rustc --print sysroot)" "$root/more/rust"
    cp -a "$cargo_home/registry" "$root/more$cargo_home/"
    # Copy the dependencies that are already compiled, so that the image need not compile them again.
    if [ -d target/release/deps ]; then
        # Take the lock that Cargo holds while it writes to that folder.
        flock target/release/.cargo-lock tar -C target/release -c --exclude='*sunward*' deps build .fingerprint |
            tar -C "$root/more/target/release" -x --preserve-permissions
    fi
    container=$(docker create "$runtime" true)
    docker export "$container" | tar -C "$root/more" -x --skip-old-files
    docker rm "$container" >&2
    settings="ENV PATH=/rust/bin:/usr/bin:/bin CARGO_HOME=$cargo_home CARGO_NET_OFFLINE=true CARGO_TARGET_DIR=/target"
    tar -C "$root/more" -c . | docker import --change "$settings" - "$build" >&2
fi
echo "SUNWARD_BUILD_IMAGE=$build"
