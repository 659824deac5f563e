//! Measures and removes a job's folders, and finds and runs the host's programs.

use std::fs;
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};

use nix::unistd::Uid;

/// Also removes folders that a job has made read-only. One that is not there is no error.
///
/// By another process, as a job may nest folders deep enough to use up this one's stack and descriptors.
pub fn remove_folder(folder: &Path) -> io::Result<()> {
    let remove = || run("rm", &["-rf", "--one-file-system"], folder);
    let removed = remove().or_else(|_| {
        // Root needs no such help, and must change nothing through a job's links.
        _ = (!Uid::effective().is_root()).then(|| run("chmod", &["-R", "u+rwX"], folder));
        remove()
    });
    removed.map(drop)
}

/// Removes a folder of ours with nothing in its folders but empty ones, which is quicker than starting `rm`.
/// Below `folder` only `rmdir` is used, so no link is followed.
pub(crate) fn remove_if_bare(folder: &Path) -> io::Result<()> {
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        if !entry.file_type()?.is_dir() {
            fs::remove_file(entry.path())?;
        } else if fs::remove_dir(entry.path()).is_err() {
            fs::read_dir(entry.path())?.try_for_each(|inner| fs::remove_dir(inner?.path()))?;
            fs::remove_dir(entry.path())?;
        }
    }
    fs::remove_dir(folder)
}

/// Bytes of the disk, or with `in_entries` inodes.
pub(crate) fn usage(folder: &Path, in_entries: bool) -> u64 {
    let mut du = Command::new("du");
    // It fails if a file goes while it looks, and still gives the sum.
    let output = du.args(["-sx", if in_entries { "--inodes" } else { "-B1" }, "--"]).arg(folder).output();
    let sum =
        |output: Output| String::from_utf8_lossy(&output.stdout).split_whitespace().next()?.parse().ok();
    output.ok().and_then(sum).unwrap_or(0)
}

fn run(program: &str, options: &[&str], folder: &Path) -> io::Result<String> {
    output_of(Command::new(program).args(options).arg("--").arg(folder))
}

/// Fails with the program's last line.
pub(crate) fn output_of(command: &mut Command) -> io::Result<String> {
    let Output { status, stdout, stderr } = command.stdin(Stdio::null()).output()?;
    let said = String::from_utf8_lossy(&stderr);
    match (status.success(), said.trim().lines().last()) {
        (true, _) => Ok(String::from_utf8_lossy(&stdout).into_owned()),
        (false, Some(line)) => Err(io::Error::other(format!("{line:.300}"))),
        (false, None) => {
            Err(io::Error::other(format!("{} ended with {status}", command.get_program().display())))
        }
    }
}

pub(crate) fn can_anyone_reach(folder: &Path) -> bool {
    let is_open =
        |folder: &Path| fs::metadata(folder).is_ok_and(|found| found.permissions().mode() & 0o001 != 0);
    folder.ancestors().all(is_open) && folder.canonicalize().is_ok_and(|real| real.ancestors().all(is_open))
}

/// Also looks in /usr/sbin, which is not on an ordinary user's path.
pub fn find_program(name: &str) -> Option<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let folders = std::env::split_paths(&path).chain(["/usr/local/sbin".into(), "/usr/sbin".into()]);
    folders.map(|folder| folder.join(name)).find(|program| program.is_file())
}
