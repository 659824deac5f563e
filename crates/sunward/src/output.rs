//! Writes the output files that a user names on the command line.
//!
//! Unlike an agent's state, these files sit among the user's own. The temporary file therefore gets
//! a unique name, and the result gets ordinary permissions.

use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, BufWriter, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use tempfile::NamedTempFile;

use crate::terminal;

/// Checks that `path` can be written and is not one of `inputs`. Call this first, so that a bad
/// path does not waste a long computation.
pub fn check<'a>(path: &Path, inputs: impl IntoIterator<Item = &'a PathBuf>) -> anyhow::Result<()> {
    let is_input = path.canonicalize().is_ok_and(|output| {
        inputs.into_iter().any(|input| input.canonicalize().is_ok_and(|input| input == output))
    });
    ensure!(!is_input, "{} is also an input; write the result to another file", path.display());
    let has_folder = std::path::absolute(path)?.parent().is_some_and(Path::is_dir);
    ensure!(has_folder && !path.is_dir(), "{} is not a file in a folder that exists", path.display());
    if let Target::File(file) = Target::at(path) {
        temp_file_beside(&file).with_context(|| format!("cannot write {}", path.display()))?;
    }
    Ok(())
}

/// Writes a file atomically. If `path` is standard output, the command's later output goes to
/// standard error, so that a pipe receives only `content`.
pub fn write(path: &Path, content: impl AsRef<[u8]>) -> anyhow::Result<()> {
    write_with(path, |output| output.write_all(content.as_ref()))
}

/// Streams the content of a file that is too large to hold in memory. Otherwise the same as
/// [`write`].
pub fn write_with(path: &Path, fill: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> anyhow::Result<()> {
    let write_buffered = |output: &mut dyn Write| {
        let mut output = BufWriter::new(output);
        fill(&mut output).and_then(|()| output.flush())
    };
    let written = match Target::at(path) {
        Target::Stdout => {
            write_buffered(&mut io::stdout()).and_then(|()| Ok(nix::unistd::dup2_stdout(io::stderr())?))
        }
        Target::Stream => File::create(path).and_then(|mut stream| write_buffered(&mut stream)),
        Target::File(file) => temp_file_beside(&file).and_then(|mut draft| {
            write_buffered(draft.as_file_mut())?;
            draft.as_file().sync_data()?;
            Ok(draft.persist(&file).map(drop)?)
        }),
    };
    written
        .inspect_err(terminal::exit_on_closed_pipe)
        .with_context(|| format!("cannot write {}", path.display()))
}

enum Target {
    /// Standard output: a pipe, or a file that the shell has opened and may be appending to.
    Stdout,
    /// A device, or a pipe other than standard output.
    Stream,
    /// A regular file. Symbolic links are resolved, so that writing does not replace them.
    File(PathBuf),
}

impl Target {
    fn at(path: &Path) -> Self {
        match path.metadata() {
            Ok(found) if !found.file_type().is_char_device() && is_stdout(&found) => Self::Stdout,
            Ok(found) if !found.is_file() => Self::Stream,
            _ => Self::File(path.canonicalize().unwrap_or_else(|_| path.into())),
        }
    }
}

fn is_stdout(found: &Metadata) -> bool {
    let stdout = io::stdout().as_fd().try_clone_to_owned().and_then(|own| File::from(own).metadata());
    stdout.is_ok_and(|stdout| (stdout.dev(), stdout.ino()) == (found.dev(), found.ino()))
}

/// Creates a temporary file beside `file`, with `file`'s permissions if it exists and the umask's
/// otherwise.
fn temp_file_beside(file: &Path) -> io::Result<NamedTempFile> {
    let draft = tempfile::Builder::new()
        .permissions(Permissions::from_mode(0o666))
        .tempfile_in(file.with_file_name("."))?;
    if let Ok(before) = fs::metadata(file) {
        draft.as_file().set_permissions(before.permissions())?;
    }
    Ok(draft)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failure_leaves_the_old_file_and_no_draft() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("jobs.csv");
        write(&path, "old").unwrap();

        let failed =
            write_with(&path, |output| output.write_all(b"new").and(Err(io::ErrorKind::StorageFull.into())));

        assert!(failed.is_err());
        assert_eq!(fs::read_to_string(&path).unwrap(), "old");
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
    }

    #[test]
    fn a_new_file_is_like_any_other_and_an_old_one_keeps_its_links_and_permissions() {
        let folder = tempfile::tempdir().unwrap();
        let [usual, file, link] = ["usual", "file", "link"].map(|name| folder.path().join(name));
        let mode = |path: &Path| path.metadata().unwrap().mode() & 0o777;
        fs::write(&usual, "").unwrap();
        write(&file, "old").unwrap();
        assert_eq!(mode(&file), mode(&usual));
        fs::set_permissions(&file, Permissions::from_mode(0o640)).unwrap();
        std::os::unix::fs::symlink(&file, &link).unwrap();

        write(&link, "new").unwrap();

        assert_eq!((fs::read_to_string(&file).unwrap().as_str(), mode(&file)), ("new", 0o640));
    }
}
