#!/usr/bin/env bash
# Makes a binary write one example of each format that it stores, and archives the files. Tests then check that
# later builds can still read them.
# Usage: keep-formats.sh BINARY tests/formats/VERSION
set -euo pipefail
sunward=$(realpath "$1")
mkdir -p "$2"
out=$(realpath "$2")
home=/tmp/sunward-formats
mkdir -m 777 $home
trap 'rm -rf $home' EXIT
cd $home
export XDG_STATE_HOME=$home PATH=/usr/sbin:/usr/bin:/bin
unset SUNWARD_CLIENT
cp "$out"/../{topology,policy}.toml .
mkdir project
echo input >project/file

"$sunward" up --topology topology.toml --policy policy.toml --dir fleet --port 7850 2>/dev/null &
until [ -e fleet/client.json ]; do kill -0 $! && sleep 0.1; done
await() { until "$sunward" logs "$1" | grep "$2" >/dev/null; do sleep 0.1; done; }
pid() { grep -o "\"$1\": *[0-9]*" fleet/pids.json | grep -o '[0-9]*$'; }

# shellcheck disable=SC2016 # The jobs' own shells expand these.
{
    "$sunward" run --regions oslo -- bash -c 'echo said; echo made >$SUNWARD_OUTPUT_DIR/file'
    "$sunward" submit --hold --key kept --array 0-1 --workdir project -- cat file
    "$sunward" submit --resumable -- bash -c 'cd $SUNWARD_CHECKPOINT_DIR; [ $SUNWARD_ATTEMPT = 1 ] || exec cat state
        echo saved >state; touch $SUNWARD_CHECKPOINT_READY; sleep 2; echo ready; sleep inf'
    "$sunward" submit -- bash -c 'echo ready; sleep 6; echo unreported; exit 7'
}
await tokyo-3 ready
SUNWARD_CLIENT=fleet/clients/operator.json "$sunward" record backup
kill -STOP "$(pid region/tokyo)"
sleep 6

# Copy the files while the region is frozen, as a power cut would leave them. Replace the passwords.
mkdir -p kept/fleet
cp -a fleet/{state,nodes} kept/fleet
sed -E '/"passwords"/,/}/s/: "[0-9a-f]{32}"/: "not-a-secret"/; s/"[0-9a-f]{64}.n"/"not-a-secret"/' fleet/logins.json >kept/fleet/logins.json
kill -CONT "$(pid region/tokyo)"
kill $!
wait
tar -C kept --sparse --owner 0 --group 0 --numeric-owner --exclude ballast --exclude reserve --exclude '*.lock' -czf "$out/fleet.tar.gz" fleet
