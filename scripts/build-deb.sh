#!/usr/bin/env bash
# Packs a built binary as a Debian package.
# Usage: build-deb.sh BINARY OUT.deb
set -euo pipefail
source=$(cd "$(dirname "$0")/.." && pwd)
binary=$1
root=$(mktemp -d)
trap 'rm -rf "$root"' EXIT
umask 022
chmod 755 "$root"

install -D --strip "$binary" "$root/usr/bin/sunward"
for place in bash:bash-completion/completions/sunward zsh:zsh/vendor-completions/_sunward fish:fish/vendor_completions.d/sunward.fish; do
    "$binary" completions "${place%%:*}" | install -D -m 644 /dev/stdin "$root/usr/share/${place#*:}"
done
mkdir -p "$root/usr/share/sunward" "$root/usr/share/doc/sunward" "$root/DEBIAN"
tar -C "$source" -c --exclude '.*_cache' --exclude __pycache__ examples policies python topology | tar -C "$root/usr/share/sunward" -x --no-same-permissions
cp -R "$source/README.md" "$source/docs" "$root/usr/share/doc/sunward"

glibc=$(objdump -T "$binary" | grep -o 'GLIBC_[0-9.]*' | sort -V | tail -n 1)
cat >"$root/DEBIAN/control" <<END
Package: sunward
Version: $("$binary" --version | cut -d ' ' -f 2)
Architecture: $(dpkg --print-architecture)
Maintainer: The Sunward project
Depends: nats-server (>= 2.9.10), ca-certificates, libc6 (>= ${glibc#GLIBC_}), libgcc-s1
Recommends: tzdata
Suggests: docker.io | podman
Installed-Size: $(du -sk "$root" | cut -f 1)
Section: admin
Priority: optional
Description: multi-region GPU scheduler
 The package starts no services. Run sunward init to generate them.
END
dpkg-deb --root-owner-group --build "$root" "$2" >&2
