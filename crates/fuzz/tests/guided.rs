//! The libFuzzer target, which `scripts/fuzz.sh` runs.

#![no_main]

use std::sync::LazyLock;

use sunward_fuzz::Bench;

static PARSER: LazyLock<String> = LazyLock::new(|| std::env::var("SUNWARD_PARSER").unwrap());
static BENCH: LazyLock<Bench> = LazyLock::new(Bench::default);

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    BENCH.read(&PARSER, input);
});
