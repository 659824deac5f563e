//! An entry in /etc/passwd for a user whom the machine does not know. `ssh`, `git` and `whoami` need one.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;

use nix::unistd::{self, Uid};

use crate::JobPaths;

/// The accounts that a container has besides the job's, in the place of its image's.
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
    /// Its lines of /etc/passwd and /etc/group.
    fn lines(&self) -> [String; 2] {
        let Self { name, uid, gid, home } = self;
        [
            format!("{name}:*:{uid}:{gid}:Sunward job:{}:/bin/sh\n", home.display()),
            format!("{name}:*:{gid}:\n"),
        ]
    }

    /// Writes the files that the job is shown in the place of the machine's, or of its image's.
    ///
    /// Its line goes last, so that a name which the machine has too goes on meaning the machine's account.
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

    /// Adds it to the machine's own list, once. It is for an agent that cannot mount, as in a pod.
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
