//! Environment variables that must be set when the process starts.
//!
//! Changing the environment of a running process is unsafe, so the process executes itself again
//! with them set.

use std::collections::BTreeMap;
use std::os::unix::process::CommandExt;
use std::path::Path;

use anyhow::Context;
use sunward_formats::document::{self, Malformed};

/// The name of the optional file in a site's folder that holds one machine's credentials and
/// settings.
pub const FILE: &str = "environment";

/// The setting for a command that runs models. Small networks are fastest on one thread, and without the
/// variable Candle reads /proc/cpuinfo before every matrix product.
pub const ONE_THREAD: (&str, &str) = ("RAYON_NUM_THREADS", "1");

/// The allocator's settings for a region, which return freed memory to the system promptly. With few arenas, one
/// thread reuses what another has freed.
pub const PROMPT_PURGE: (&str, &str) = ("_RJEM_MALLOC_CONF", "narenas:2,dirty_decay_ms:500,thp:never");

/// Executes this program again if any variable of `defaults` or of the site's file is unset. Variables that are
/// already set keep their values.
pub fn reexec_if_missing(site: Option<&Path>, defaults: &[(&str, &str)]) -> anyhow::Result<()> {
    let file = site.map(|site| site.join(FILE)).filter(|file| file.exists());
    let mut variables = file.map(|file| document::load(&file, parse)).transpose()?.unwrap_or_default();
    for (name, value) in defaults {
        variables.entry(name.to_string()).or_insert_with(|| value.to_string());
    }
    variables.retain(|name, _| std::env::var_os(name).is_none());
    if variables.is_empty() {
        return Ok(());
    }
    let mut arguments = std::env::args_os();
    let mut command = std::process::Command::new(std::env::current_exe()?);
    Err(command.arg0(arguments.next().unwrap_or_default()).args(arguments).envs(variables).exec())
        .context("cannot restart with the required environment variables")
}

/// Parses `NAME=VALUE` lines. An error never quotes the line, which may hold a secret.
fn parse(text: &str) -> Result<BTreeMap<String, String>, Malformed> {
    let lines =
        text.lines().map(str::trim).zip(1..).filter(|(line, _)| !line.is_empty() && !line.starts_with('#'));
    let variable = |line: &str| {
        let (name, value) = line.strip_prefix("export ").unwrap_or(line).split_once('=')?;
        let name = name.trim();
        let value = value.trim();
        let is_name =
            !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
        let value = match value.chars().next() {
            Some(quote @ ('"' | '\'')) => value[1..].strip_suffix(quote)?,
            _ if value.contains(" #") => return None,
            _ => value,
        };
        (is_name && !value.contains('\0')).then(|| (name.to_owned(), value.to_owned()))
    };
    let wrong = "is not NAME=VALUE; close its quotes, and put a comment on a line of its own";
    lines.map(|(line, number)| variable(line).ok_or_else(|| Malformed::new(Some(number), wrong))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_reads_as_a_shell_or_systemd_would_have_it() {
        let variables = parse("# keys\n\nexport A=\"x y\"\n B = a=b#c \nC='$D'\n").unwrap();

        assert_eq!(variables.into_values().collect::<Vec<_>>(), ["x y", "a=b#c", "$D"]);
        for line in ["hunter2", "A=\"hunter2", "A=hunter2 # note"] {
            let error = parse(&format!("\n{line}")).unwrap_err().to_string();
            assert!(error.starts_with("line 2: "), "{error}");
            assert!(!error.contains("hunter2"), "{error}");
        }
    }
}
