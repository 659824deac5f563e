#!/usr/bin/env bash
# Installs Chromium and promtool for the tests of the dashboard and the metrics. Needs root and Debian.
set -euo pipefail
cd "$(dirname "$0")/.."

PATH=$PATH:$PWD/.tools/bin
command -v chromium >/dev/null && command -v promtool >/dev/null && exit
apt-get update -qq
command -v chromium >/dev/null || apt-get install -y -qq --no-install-recommends chromium fonts-dejavu-core
if ! command -v promtool >/dev/null; then
    # Unpack the package without installing it, because installing would start a Prometheus server.
    package=$(mktemp -d)
    trap 'rm -r "$package"' EXIT
    (cd "$package" && apt-get download -qq prometheus && dpkg -x prometheus_*.deb .)
    install -D "$package/usr/bin/promtool" .tools/bin/promtool
fi
