//! Runs each parser on its samples, and on seeded random mutations of them. Samples named `refused-…` must be
//! refused; those and the ones named `read-…` are regression cases.

use std::fs;
use std::path::Path;

use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use sunward_fuzz::Harness;

const EDGE_VALUES: [&str; 12] = [
    "0",
    "-1",
    "65536",
    "4294967295",
    "18446744073709551615",
    "1e308",
    ".",
    "é",
    "\"",
    "\n",
    "\0",
    "9999-12-31T23:59:60Z",
];

fn mutate(sample: &[u8], random: &mut ChaCha8Rng) -> Vec<u8> {
    let mut input = sample.to_vec();
    for _ in 0..random.random_range(1..4) {
        let start = random.random_range(0..=input.len());
        let end = input.len().min(start + random.random_range(0..6));
        let elsewhere = random.random_range(0..sample.len());
        let replacement = if random.random() {
            EDGE_VALUES.choose(random).unwrap().as_bytes()
        } else {
            &sample[elsewhere..sample.len().min(elsewhere + end - start)]
        };
        input.splice(start..end, replacement.iter().copied());
    }
    input
}

#[test]
fn every_parser_handles_its_samples_and_mutations_of_them() {
    let harness = Harness::default();
    let mut random = ChaCha8Rng::seed_from_u64(0);
    let names = |folder: &Path| {
        let mut names: Vec<_> = fs::read_dir(folder)
            .unwrap()
            .map(|entry| entry.unwrap().file_name().into_string().unwrap())
            .collect();
        names.sort();
        names
    };
    let samples = Path::new(env!("CARGO_MANIFEST_DIR")).join("samples");
    for parser in names(&samples) {
        for name in names(&samples.join(&parser)) {
            let sample = fs::read(samples.join(&parser).join(&name)).unwrap();

            assert_eq!(harness.read(&parser, &sample), !name.starts_with("refused"), "{parser}/{name}");

            for input in (0..200).map(|_| mutate(&sample, &mut random)) {
                let outcome = std::panic::catch_unwind(|| harness.read(&parser, &input));
                assert!(outcome.is_ok(), "{parser}: {:?}", String::from_utf8_lossy(&input));
            }
        }
    }
}
