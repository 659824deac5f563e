#!/usr/bin/env bash
# Installs nats-server if it is missing. It tries the system's package first, and otherwise downloads the NATS
# project's release to .tools/bin.
set -euo pipefail
cd "$(dirname "$0")/.."

release=v2.10.27
PATH=$PATH:$PWD/.tools/bin:/usr/local/sbin:/usr/sbin
command -v nats-server >/dev/null && exit

as_root() { if [ "$(id -u)" = 0 ]; then "$@"; else sudo -n "$@"; fi; }

from_system() {
    command -v apt-get >/dev/null && as_root apt-get update -qq && as_root apt-get install -y -qq nats-server
}

from_release() {
    local arch name
    arch=$(uname -m | sed 's/x86_64/amd64/; s/aarch64/arm64/')
    name=nats-server-$release-linux-$arch
    mkdir -p .tools/bin
    curl -fsSL "https://github.com/nats-io/nats-server/releases/download/$release/$name.tar.gz" |
        tar -xz -C .tools/bin --strip-components=1 "$name/nats-server"
}

echo "Installing nats-server" >&2
from_system || from_release || {
    echo "Could not install nats-server. Run 'sudo apt-get install nats-server', or put a release from" >&2
    echo "https://github.com/nats-io/nats-server/releases on your PATH, and try again." >&2
    exit 1
}
