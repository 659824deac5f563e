//! What a file's name says about its part in a save.

use std::collections::HashSet;

use crate::names;

/// A number after one of these counts saves, so `step-10` and `step-20` are one file in two saves.
const COUNTER_WORDS: [&str; 8] =
    ["step", "epoch", "iter", "iteration", "ckpt", "checkpoint", "save", "snapshot"];
/// A number after one of these counts the parts of one save.
const PART_WORDS: [&str; 8] = ["shard", "rank", "part", "chunk", "layer", "node", "worker", "of"];
const LOG_EXTENSIONS: [&str; 6] = ["log", "out", "err", "wandb", "lock", "pid"];
const SAVE_EXTENSIONS: [&str; 10] =
    ["pt", "pth", "ckpt", "safetensors", "bin", "pkl", "npy", "npz", "distcp", "tmp"];
const TEXT_EXTENSIONS: [&str; 4] = ["txt", "csv", "tsv", "jsonl"];

pub(super) fn extension(path: &str) -> &str {
    names::split(path).1.rsplit_once('.').map_or("", |(_, extension)| extension)
}

pub(super) fn is_log(path: &str) -> bool {
    let (_, name) = names::split(path);
    LOG_EXTENSIONS.contains(&extension(path))
        || name.contains(".log.")
        || name.contains("tfevents")
        || (path.split('/').any(|folder| folder == "wandb") && !is_save(path))
}

pub(super) fn is_save(path: &str) -> bool {
    SAVE_EXTENSIONS.contains(&extension(path))
}

pub(super) fn is_text(path: &str) -> bool {
    TEXT_EXTENSIONS.contains(&extension(path))
}

pub(super) fn is_temporary(path: &str) -> bool {
    let mut words = path.split(|c: char| !c.is_ascii_alphanumeric());
    words.any(|word| word.starts_with("tmp") || word == "temp")
}

/// `path` with `#` for every number.
pub(super) fn without_numbers(path: &str) -> String {
    path.split(|c: char| c.is_ascii_digit()).filter(|part| !part.is_empty()).collect::<Vec<_>>().join("#")
}

/// Turns a path into the pattern that it shares with the same file of other saves.
#[derive(Default)]
pub(super) struct Patterns {
    /// What has stood before a 0 or a 1 in a file's name. `model_0`, `model_1` and so on may be the parts of
    /// one save, while `model_100` and `model_200` are two.
    numbered_from_one: HashSet<String>,
}

impl Patterns {
    /// `path` with `#` for each number that differs from save to save.
    pub fn of(&mut self, path: &str, is_folder: bool) -> String {
        let (mut pattern, mut rest) = (String::new(), path);
        while let Some(start) = rest.find(|c: char| c.is_ascii_digit()) {
            pattern.push_str(&rest[..start]);
            let (number, after) = split_number(&rest[start..]);
            let counts_saves = self.counts_saves(&pattern, number, is_folder || after.contains('/'));
            pattern.push_str(if counts_saves { "#" } else { number });
            rest = after;
        }
        pattern + rest
    }

    fn counts_saves(&mut self, before: &str, number: &str, is_in_a_folder_name: bool) -> bool {
        let word = before.trim_end_matches(['-', '_', '=', '.']).to_ascii_lowercase();
        let follows = |words: &[&str]| words.iter().any(|known| word.trim_end_matches('s').ends_with(known));
        if follows(&PART_WORDS) {
            return false;
        }
        if follows(&COUNTER_WORDS) || is_in_a_folder_name || number.contains('.') {
            return true;
        }
        if number.parse::<u64>().is_ok_and(|value| value <= 1) {
            self.numbered_from_one.insert(before.to_owned());
        }
        !self.numbered_from_one.contains(before)
    }
}

/// Splits off the whole or decimal number that `text` begins with.
fn split_number(text: &str) -> (&str, &str) {
    let digits = |text: &str| text.bytes().take_while(u8::is_ascii_digit).count();
    let whole = digits(text);
    let fraction = text[whole..].strip_prefix('.').map_or(0, digits);
    text.split_at(if fraction > 0 { whole + 1 + fraction } else { whole })
}
