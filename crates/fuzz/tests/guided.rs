//! The libFuzzer target, which `scripts/fuzz.sh` runs.

#![no_main]

use std::sync::LazyLock;

use sunward_fuzz::Harness;

static PARSER: LazyLock<String> = LazyLock::new(|| std::env::var("SUNWARD_PARSER").unwrap());
static HARNESS: LazyLock<Harness> = LazyLock::new(Harness::default);

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    HARNESS.read(&PARSER, input);
});
