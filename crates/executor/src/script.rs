//! Commands that are scripts: one with a `#!` line, and one that was saved with Windows line ends.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;

use sunward_domain::Command;

use crate::JobPaths;

/// As much as the kernel reads of a `#!` line.
const HEAD_BYTES: u64 = 256;
const SHELLS: [&str; 3] = ["sh", "bash", "zsh"];

/// The words that run `command`. A block with a `#!` line is written into `folder`, which the job knows as
/// `paths`, and given to that interpreter as the kernel would give it.
pub fn words_for(command: &Command, folder: &JobPaths, paths: &JobPaths) -> io::Result<Vec<String>> {
    let script = command.shell_script().map(str::trim_start).unwrap_or_default();
    let Some(line) = interpreter_line(script) else { return Ok(command.0.clone()) };
    fs::write(folder.script(), script)?;
    let words = line.splitn(2, [' ', '\t']).map(|word| word.trim().to_owned());
    Ok(words.chain([paths.script().to_string_lossy().into_owned()]).collect())
}

fn interpreter_line(script: &str) -> Option<&str> {
    Some(script.strip_prefix("#!")?.lines().next()?.trim()).filter(|line| !line.is_empty())
}

/// The start of the file at `path`. A pipe is not opened, since that would block.
fn head(path: &Path) -> Option<String> {
    let mut bytes = Vec::new();
    path.is_file().then(|| File::open(path)?.take(HEAD_BYTES).read_to_end(&mut bytes))?.ok()?;
    Some(String::from_utf8_lossy(&bytes).into_owned())
}

/// The interpreter that the script at `path` names, if it is a script.
pub(crate) fn interpreter_of(path: &Path) -> Option<String> {
    Some(interpreter_line(&head(path)?)?.split_whitespace().next()?.to_owned())
}

/// Says what is wrong if `command` runs a script in `folder` whose lines end in CRLF. A shell, or the kernel in a
/// `#!` line, takes the CR for part of the last word, and complains of something else.
pub fn crlf_complaint(command: &[String], folder: &Path) -> Option<String> {
    let words: Vec<_> =
        command.iter().flat_map(|word| word.split([' ', '\t', '\n', ';'])).take(200).collect();
    let is_shell = |word: &str| SHELLS.contains(&word.rsplit('/').next().unwrap_or_default());
    let before = [None].into_iter().chain(words.iter().map(Some));
    let (_, script) = before.zip(&words).find(|(before, word)| {
        let is_run_by_a_shell = word.ends_with(".sh") || before.is_some_and(|before| is_shell(before));
        let is_run_itself = before.is_none_or(|before| word.starts_with("./") && !before.contains("python"));
        let first_line = (is_run_by_a_shell || is_run_itself).then(|| head(&folder.join(word))).flatten();
        let first_line = first_line.as_ref().and_then(|head| Some(head.split_once('\n')?.0));
        first_line.is_some_and(|line| line.ends_with('\r') && (is_run_by_a_shell || line.starts_with("#!")))
    })?;
    Some(format!(
        "{script:?} has Windows line ends (CRLF), which a shell or a #! line takes for part of the last word; \
         save it with LF, as `dos2unix` does"
    ))
}
