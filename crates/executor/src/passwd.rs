//! An /etc/passwd entry for a job's user that has no account on the machine. `ssh`, `git` and `whoami` need
//! one.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;

use nix::unistd::{self, Uid};

use crate::JobPaths;

/// The base content of /etc/passwd and /etc/group in a container. It replaces the image's own files.
const CONTAINER_FILES: [&str; 2] = [
    "root:*:0:0::/root:/bin/sh\nnobody:*:65534:65534::/nonexistent:/bin/false\n",
    "root:*:0:\nnogroup:*:65534:\n",
];

pub struct Account<'a> {
    pub name: &'a str,
    pub uid: u32,
    pub gid: u32,
    pub home: &'a Path,
}

impl Account<'_> {
    /// The account's line in /etc/passwd, and its line in /etc/group.
    fn lines(&self) -> [String; 2] {
        let Self { name, uid, gid, home } = self;
        [
            format!("{name}:*:{uid}:{gid}:Sunward job:{}:/bin/sh\n", home.display()),
            format!("{name}:*:{gid}:\n"),
        ]
    }

    /// Writes the passwd and group files that are mounted over the machine's, or over the image's.
    ///
    /// The job's line comes last, so that a name which the machine also has still resolves to the machine's
    /// account.
    pub fn write_files(&self, folder: &JobPaths, is_for_a_container: bool) -> io::Result<()> {
        for (((file, original), line), fixed) in
            folder.account_files().into_iter().zip(self.lines()).zip(CONTAINER_FILES)
        {
            let others =
                if is_for_a_container { fixed.into() } else { fs::read(original).unwrap_or_default() };
            fs::write(file, [others.trim_ascii_end(), b"\n", line.as_bytes()].concat())?;
        }
        Ok(())
    }

    /// Appends the account to the machine's /etc/passwd, unless its uid is already known. An agent that
    /// cannot mount, as in a pod, uses this in place of [`Self::write_files`].
    pub fn register(&self) -> io::Result<()> {
        let mut passwd = File::options().append(true).open("/etc/passwd")?;
        passwd.lock()?;
        if unistd::User::from_uid(Uid::from_raw(self.uid))?.is_some() {
            return Ok(());
        }
        let [line, _] = self.lines();
        passwd.write_all(line.as_bytes())
    }
}
