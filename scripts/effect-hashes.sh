#!/usr/bin/env bash
# Prints a hash of every machine's effects for each story, 200 fault seeds and the generated scenario. Run it on
# two commits, on one machine, and compare the outputs: a change that only moves or renames code leaves them equal.
set -euo pipefail
cd "$(dirname "$0")/.."
SUNWARD_EFFECT_HASHES=$(mktemp)
export SUNWARD_EFFECT_HASHES SUNWARD_CHAOS_SEEDS=200
trap 'rm -f "$SUNWARD_EFFECT_HASHES"' EXIT
cargo test --locked --quiet -p sunward-simulator --test scenarios -- --include-ignored >&2
sort "$SUNWARD_EFFECT_HASHES"
