#!/bin/sh
# Runs the node agent for @NODE@ on this machine. This script contains the login of that lease.
set -eu
home=$(mktemp -d "${SUNWARD_SCRATCH:-/var/tmp}/sunward-@NODE@.XXXXXX")
trap 'rm -rf "$home"' EXIT
chmod 711 "$home"
mkdir -m 700 "$home/site"
(umask 077 && cat >"$home/site/agent.json") <<'END'
@LOGIN@
END

# A signal is passed on to the agent, which exits when its jobs' saves are in the store.
agent= stopping=
trap 'stopping=yes; kill $agent 2>/dev/null || true' TERM INT HUP

# When the machine shuts down, this unit signals the script, and keeps the network up until the script has ended.
if [ "$(id -u)" = 0 ] && [ -d /run/systemd/system ] && [ -z "${SLURM_JOB_ID:-}" ]; then
    systemd-run --quiet --collect --unit "${home##*/}" --remain-after-exit --property TimeoutStopSec=300 \
        --property 'After=network-online.target nss-lookup.target remote-fs.target docker.service' \
        --property "ExecStop=/bin/sh -c 'test -d $home && kill $$ && while test -d $home; do sleep 0.2; done'" true || true
fi

while [ -z "$stopping" ]; do
    "${SUNWARD_PROGRAM:-sunward}" node --site "$home/site" --dir "$home/state" --name @NODE@ &
    agent=$!
    # A signal interrupts `wait`, which is then repeated.
    until wait $agent && stopping=yes; do kill -0 $agent 2>/dev/null || break; done
    agent=
    [ -n "$stopping" ] || sleep 1
done
