#!/bin/sh
# Runs the node agent for @NODE@ on this machine. This script contains a password.
set -eu
home=$(mktemp -d "${SUNWARD_SCRATCH:-/var/tmp}/sunward-@NODE@.XXXXXX")
trap 'rm -rf "$home"' EXIT
trap exit TERM INT HUP
chmod 711 "$home"
mkdir -m 700 "$home/site"
(umask 077 && cat >"$home/site/agent.json") <<'END'
@LOGIN@
END
until "${SUNWARD_PROGRAM:-sunward}" node --site "$home/site" --dir "$home/state" --name @NODE@; do sleep 1; done
