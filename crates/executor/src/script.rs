//! Support for commands that are scripts: `#!` lines, and the detection of Windows line ends.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;

use sunward_domain::Command;

use crate::JobPaths;

/// The number of bytes of a `#!` line that the kernel reads.
const HEAD_BYTES: u64 = 256;
const SHELLS: [&str; 3] = ["sh", "bash", "zsh"];

/// Returns the argument vector that runs `command`.
///
/// An inline script with a `#!` line is written into `folder`, which the job sees as `paths`. It is then
/// passed to its interpreter in the way that the kernel would pass it.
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

/// Reads the start of the regular file at `path`. A pipe is not opened, since that would block.
fn head(path: &Path) -> Option<String> {
    let mut bytes = Vec::new();
    path.is_file().then(|| File::open(path)?.take(HEAD_BYTES).read_to_end(&mut bytes))?.ok()?;
    Some(String::from_utf8_lossy(&bytes).into_owned())
}

/// The interpreter that the script at `path` names, if it is a script.
pub(crate) fn interpreter_of(path: &Path) -> Option<String> {
    Some(interpreter_line(&head(path)?)?.split_whitespace().next()?.to_owned())
}

/// Returns a warning if `command` runs a script in `folder` whose lines end in CRLF.
///
/// A shell, or the kernel in a `#!` line, treats the CR as part of the last word and gives a misleading
/// error.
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
