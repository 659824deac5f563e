#!/usr/bin/env bash
# Fuzzes each parser with libFuzzer, starting from its samples in crates/fuzz/samples.
# An input that crashes a parser is saved in target/fuzz. Fix the bug, and add that input to the samples.
# Usage: fuzz.sh [SECONDS] [PARSER...]
set -euo pipefail
cd "$(dirname "$0")/.."
seconds=${1:-60}
shift || true
work=$PWD/target/fuzz
mkdir -p "$work"

# Instrument only the workspace's crates for coverage, so that dependencies need not be rebuilt.
cat >"$work/rustc" <<'END'
#!/bin/sh
exec "$@" -C debug-assertions -C passes=sancov-module -C llvm-args=-sanitizer-coverage-level=4 \
    -C llvm-args=-sanitizer-coverage-inline-8bit-counters -C llvm-args=-sanitizer-coverage-pc-table \
    -C llvm-args=-sanitizer-coverage-trace-compares
END
chmod +x "$work/rustc"
fuzzer=$(RUSTC_WORKSPACE_WRAPPER=$work/rustc cargo test --workspace --locked --no-run --test guided \
    --features sunward-fuzz/guided --message-format json-render-diagnostics | grep -o '"executable":"[^"]*' | cut -d '"' -f 4)

broken=0
for parser in ${*:-$(ls crates/fuzz/samples)}; do
    mkdir -p "$work/$parser"
    SUNWARD_PARSER=$parser TMPDIR=/dev/shm "$fuzzer" -max_total_time="$seconds" -timeout=5 -max_len=2048 \
        -artifact_prefix="$work/$parser-" "$work/$parser" "crates/fuzz/samples/$parser" 2>"$work/$parser.log" || broken=1
    echo "$parser: $(grep -A 2 -E 'panicked|ERROR|^Done' "$work/$parser.log" | cut -c 1-300)"
done
exit $broken
