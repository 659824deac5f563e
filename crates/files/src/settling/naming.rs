//! Classifies files by name, as logs, temporary files or parts of a save.

use std::collections::HashSet;

use crate::names;

/// Words after which a number counts saves. For example, `step-10` and `step-20` are the same file in two
/// saves.
const COUNTER_WORDS: [&str; 8] =
    ["step", "epoch", "iter", "iteration", "ckpt", "checkpoint", "save", "snapshot"];
/// Words after which a number identifies a part of one save, as in `shard-1` and `shard-2`.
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

/// Whether `path` has an extension that is typical of model files.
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

/// `path` with each run of digits inside it replaced by `#`.
pub(super) fn without_numbers(path: &str) -> String {
    path.split(|c: char| c.is_ascii_digit()).filter(|part| !part.is_empty()).collect::<Vec<_>>().join("#")
}

/// Maps a path to its *pattern*, the key that it shares with the corresponding file of other saves.
#[derive(Default)]
pub(super) struct Patterns {
    /// The prefixes that have been followed by the number 0 or 1 in a file name. `model_0` and `model_1` may
    /// be parts of one save, whereas `model_100` and `model_200` are two saves.
    numbered_from_one: HashSet<String>,
}

impl Patterns {
    /// The pattern of `path`, which has `#` in place of each number that changes from save to save. Remembers
    /// the prefixes that are numbered from 0 or 1, which affects later calls.
    pub fn of(&mut self, path: &str, is_folder: bool) -> String {
        let mut pattern = String::new();
        let mut rest = path;
        while let Some(start) = rest.find(|c: char| c.is_ascii_digit()) {
            pattern.push_str(&rest[..start]);
            let (number, after) = split_number(&rest[start..]);
            let counts_saves = self.counts_saves(&pattern, number, is_folder || after.contains('/'));
            pattern.push_str(if counts_saves { "#" } else { number });
            rest = after;
        }
        pattern + rest
    }

    /// Whether `number`, which follows the text `before`, is a counter that changes from save to save. If the
    /// number is 0 or 1 and nothing else decides, records `before` as the prefix of parts of one save.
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

/// Splits `text` after the integer or decimal number that it starts with.
fn split_number(text: &str) -> (&str, &str) {
    let digits = |text: &str| text.bytes().take_while(u8::is_ascii_digit).count();
    let whole = digits(text);
    let fraction = text[whole..].strip_prefix('.').map_or(0, digits);
    text.split_at(if fraction > 0 { whole + 1 + fraction } else { whole })
}
