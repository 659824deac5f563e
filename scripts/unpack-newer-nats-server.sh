#!/usr/bin/env bash
# Unpacks Debian 13's nats-server into the given folder, without installing it, so that the tests can
# run against a second version.
set -euo pipefail

target=$(realpath -m "$1")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
chmod 755 "$work"
mkdir -p "$work/lists/partial" "$target"
# shellcheck disable=SC2016 # apt expands these itself.
mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | head -n 1)
echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror trixie main" >"$work/sources.list"
apt=(apt-get -qq -o "Dir::Etc::SourceList=$work/sources.list" -o Dir::Etc::SourceParts=- -o "Dir::State::Lists=$work/lists"
    -o "Dir::Cache=$work" -o Dir::State::status=/dev/null -o "APT::Sandbox::User=$(id -un)")
cd "$work"
"${apt[@]}" update
"${apt[@]}" download nats-server
dpkg-deb -x nats-server_*.deb unpacked
cp unpacked/usr/sbin/nats-server "$target/"
