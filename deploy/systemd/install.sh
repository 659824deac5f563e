#!/bin/sh
# Installs this folder as /etc/sunward/@NAME@, and starts its services. To update, run it again from a newer
# folder. It restarts only the services whose files have changed, and stops no job.
set -eu
cd "$(dirname "$0")"
target=/etc/sunward/@NAME@
reader=@READER@
# The list of the secrets that the last run installed.
delivered=$target/.delivered

[ "$(id -u)" = 0 ] || { echo "Run this as root." >&2; exit 1; }
id "$reader" >/dev/null 2>&1 || useradd --system --user-group --home-dir /var/lib/sunward --shell /usr/sbin/nologin "$reader"

differs() {
    for file; do
        [ ! -e "$file" ] || diff -r "$file" "$target/$file" >/dev/null 2>&1 || return 0
    done
    return 1
}

# Find the services that need a restart. An agent reloads its policy, secrets and carbon file without one.
stale=
for unit in *.service; do
    case $unit in
    sunward-nats-*) if differs "$unit" nats.conf tls; then stale="$stale $unit"; fi ;;
    *) if differs "$unit" agent.json topology.toml environment copy.key nodes; then stale="$stale $unit"; fi ;;
    esac
done

install -d -m 755 /etc/sunward
install -d -m 750 -g "$reader" "$target"
if [ "$(pwd -P)" = "$target" ]; then
    stale=$(echo ./*.service | sed 's|\./||g')
else
    rm -rf "$target/nodes"
    cp -R . "$target"
    # Delete the secrets that were delivered before and are now gone. Others may have been put here by hand.
    for file in "$target"/secrets/*; do
        name=secrets/${file##*/}
        if [ ! -e "$file" ] || [ -e "$name" ]; then
            continue
        elif grep -qsxF "$name" "$delivered"; then
            rm "$file"
            echo "Deleted $file."
        else
            echo "warning: $file is not in this folder, and is kept; delete it if it is no longer wanted." >&2
        fi
    done
    printf '%s\n' secrets/* >"$delivered"
fi
chown -R "root:$reader" "$target"
chmod -R u=rwX,g=rX,o= "$target"
if [ -e "$target/copy.key" ]; then
    chown "$reader" "$target/copy.key"
    chmod 400 "$target/copy.key"
fi

# A reload can take GPUs from running containers, so there is one only if a unit has changed.
changed=
for unit in *.service; do
    cmp -s "$unit" "/etc/systemd/system/$unit" || { install -m 644 "$unit" /etc/systemd/system && changed=yes; }
done
[ -z "$changed" ] || systemctl daemon-reload
for unit in $stale; do systemctl try-restart "$unit"; done
for unit in *.service; do systemctl enable --quiet --no-reload --now "$unit"; done
echo "Installed. To check it: sunward doctor --site $target"
