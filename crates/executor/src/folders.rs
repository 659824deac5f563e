//! Helpers that measure and remove a job's folders, and that find and run the host's programs.

use std::fs;
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};

use nix::unistd::Uid;

/// Removes a folder recursively, even if a job has made parts of it read-only. A missing folder is not an
/// error.
///
/// It runs `rm`, because a job can nest folders deeply enough to exhaust this process's stack and
/// descriptors.
pub fn remove_folder(folder: &Path) -> io::Result<()> {
    let remove = || run("rm", &["-rf", "--one-file-system"], folder);
    let removed = remove().or_else(|_| {
        // Root needs no `chmod`, and must not risk changing other files through a job's symbolic links.
        if !Uid::effective().is_root() {
            _ = run("chmod", &["-R", "u+rwX"], folder);
        }
        remove()
    });
    removed.map(drop)
}

/// Removes a folder whose subfolders contain only empty folders, and fails otherwise.
///
/// This is faster than starting `rm`. Inside the subfolders only `rmdir` is used, so no symbolic link is
/// followed.
pub(crate) fn remove_if_shallow(folder: &Path) -> io::Result<()> {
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

/// A folder's disk usage, in bytes or in inodes.
pub(crate) fn usage(folder: &Path, in_inodes: bool) -> u64 {
    let mut du = Command::new("du");
    // The exit status is ignored: `du` fails if a file disappears during the scan, but still prints the
    // total.
    let output = du.args(["-sx", if in_inodes { "--inodes" } else { "-B1" }, "--"]).arg(folder).output();
    let sum =
        |output: Output| String::from_utf8_lossy(&output.stdout).split_whitespace().next()?.parse().ok();
    output.ok().and_then(sum).unwrap_or(0)
}

fn run(program: &str, options: &[&str], folder: &Path) -> io::Result<String> {
    output_of(Command::new(program).args(options).arg("--").arg(folder))
}

/// Runs `command` and returns its stdout. If it fails, the error is the last line of its stderr.
pub(crate) fn output_of(command: &mut Command) -> io::Result<String> {
    let Output { status, stdout, stderr } = command.stdin(Stdio::null()).output()?;
    let stderr = String::from_utf8_lossy(&stderr);
    match (status.success(), stderr.trim().lines().last()) {
        (true, _) => Ok(String::from_utf8_lossy(&stdout).into_owned()),
        (false, Some(line)) => Err(io::Error::other(format!("{line:.300}"))),
        (false, None) => {
            Err(io::Error::other(format!("{} ended with {status}", command.get_program().display())))
        }
    }
}

/// Whether every user may traverse `folder` and all of its ancestors.
pub(crate) fn can_anyone_reach(folder: &Path) -> bool {
    let is_open =
        |folder: &Path| fs::metadata(folder).is_ok_and(|found| found.permissions().mode() & 0o001 != 0);
    folder.ancestors().all(is_open) && folder.canonicalize().is_ok_and(|real| real.ancestors().all(is_open))
}

/// Finds a program on `PATH`, or in the `sbin` folders, which an ordinary user's `PATH` lacks.
pub fn find_program(name: &str) -> Option<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let folders = std::env::split_paths(&path).chain(["/usr/local/sbin".into(), "/usr/sbin".into()]);
    folders.map(|folder| folder.join(name)).find(|program| program.is_file())
}
