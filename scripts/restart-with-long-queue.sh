#!/usr/bin/env bash
# Measures how long a region with a long queue takes to restart. It kills the region five times, and prints the
# time from each start to the first reply about a job. The queue has ARRAYS arrays of 10,000 tasks (default 10).
# Usage: restart-with-long-queue.sh BINARY [ARRAYS]
set -euo pipefail
sunward=$(realpath "$1")
home=$(mktemp -d)
# shellcheck disable=SC2046 # Word splitting is intended: each pid is a separate argument.
trap 'kill $(jobs -p); wait; rm -rf "$home"' EXIT
cd "$home"
cat >topology.toml <<END
[[region]]
name = "tokyo"
timezone = "Asia/Tokyo"
cluster = [{ name = "tokyo-a", purchase = "owned", gpu_model = "H100", gpus_per_node = 8, nodes = 1 }]
END
"$sunward" init --topology topology.toml --out fleet --port 7950 &>/dev/null
export SUNWARD_CLIENT=$home/fleet/client.json PATH=$PATH:/usr/sbin
(cd fleet/sites/tokyo && exec nats-server -c nats.conf) 2>/dev/null &
start() {
    "$sunward" region --site fleet/sites/tokyo --dir state 2>>region.log &
    region=$!
}
sleep 1
start
for _ in $(seq "${2:-10}"); do
    "$sunward" submit --array 0-9999 --time 1h -- python3 train.py >/dev/null
done

for _ in 1 2 3 4 5; do
    "$sunward" fleet --json | grep -m 1 '"pending"' | tr -d ' ",\n'
    kill -9 $region
    wait $region 2>/dev/null || true
    began=$(date +%s%3N)
    start
    "$sunward" status tokyo-1.0 >/dev/null
    echo "  serves after $(($(date +%s%3N) - began)) ms, with $(awk '/VmRSS/ { print int($2 / 1024) }' /proc/$region/status) MiB"
done
