//! Whom a job runs as, where the agent is root.

use std::ffi::CString;
use std::fs::File;
use std::io::{self, IsTerminal};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileTypeExt, fchown};
use std::path::PathBuf;

use nix::unistd::{self, Gid, Uid};
use serde::{Deserialize, Serialize};
use sunward_domain::Owner;
use sunward_domain::topology::Accounts;

/// Above what systemd sets aside for containers, and below what programs take for negative.
const STRANGERS: std::ops::Range<u32> = 0x7000_0000..0x7800_0000;
const GATES: std::ops::Range<u32> = 0x7800_0000..0x7f00_0000;
const FIRST_PERSON: u32 = 1000;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct User {
    pub name: String,
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
    /// A group of this attempt alone, without which nobody gets into its folder.
    pub gate: u32,
    /// `None` for a user that the machine does not know.
    pub home: Option<PathBuf>,
}

fn id_for(name: &[u8], ids: std::ops::Range<u32>) -> u32 {
    let hash = blake3::hash(name);
    ids.start
        + u32::from_le_bytes(*hash.as_bytes().first_chunk().expect("a hash has 32 bytes")) % ids.len() as u32
}

impl User {
    /// `None` if the agent is not root, and so can only run jobs as itself.
    ///
    /// Without an account, a person has the same uid on every node, so that files on shared storage stay
    /// theirs. Their group is the gate: the kernel then keeps two of their jobs out of each other's /proc.
    pub fn for_job(owner: &Owner, accounts: &Accounts, attempt_mark: &str) -> io::Result<Option<Self>> {
        if !Uid::effective().is_root() {
            return Ok(None);
        }
        let gate = id_for(attempt_mark.as_bytes(), GATES);
        let Some((name, is_literal)) = accounts.of(owner) else {
            let uid = id_for(format!("{}.{}", owner.team, owner.user).as_bytes(), STRANGERS);
            return Ok(Some(Self {
                name: owner.user.to_string(),
                uid,
                gid: gate,
                groups: Vec::new(),
                gate,
                home: None,
            }));
        };
        let refusal = |problem| {
            io::Error::other(format!("the account {name:?} {problem}; an operator corrects `accounts`"))
        };
        let account = unistd::User::from_name(&name)?.ok_or_else(|| refusal("is not on this node"))?;
        if account.uid.as_raw() < FIRST_PERSON && !is_literal {
            return Err(refusal("is the system's own"));
        }
        let groups = unistd::getgrouplist(&CString::new(name.as_str())?, account.gid)?;
        let groups = groups.into_iter().map(Gid::as_raw).chain([gate]).collect();
        Ok(Some(Self {
            name,
            uid: account.uid.as_raw(),
            gid: account.gid.as_raw(),
            groups,
            gate,
            home: Some(account.dir),
        }))
    }

    /// For good: not even a set-uid program gives more rights afterwards.
    pub(crate) fn assume(&self) -> io::Result<()> {
        // Or it could not open /dev/stdout. /dev/null stays as it is.
        let (stdin, stdout, stderr) = (io::stdin(), io::stdout(), io::stderr());
        for stream in [stdin.as_fd(), stdout.as_fd(), stderr.as_fd()] {
            if stream.is_terminal()
                || File::from(stream.try_clone_to_owned()?).metadata()?.file_type().is_fifo()
            {
                fchown(stream, Some(self.uid), None)?;
            }
        }
        unistd::setgroups(&self.groups.iter().copied().map(Gid::from_raw).collect::<Vec<_>>())?;
        unistd::setgid(Gid::from_raw(self.gid))?;
        unistd::setuid(Uid::from_raw(self.uid))?;
        Ok(nix::sys::prctl::set_no_new_privs()?)
    }
}

/// Runs `look` with the user's rights to files, on this thread alone. Root in a container may lack the right to
/// look into other users' processes, which they have themselves.
pub(crate) fn as_user<T>(user: Option<&User>, look: impl FnOnce() -> T) -> T {
    let Some(user) = user else { return look() };
    let (gid, uid) = (unistd::setfsgid(Gid::from_raw(user.gid)), unistd::setfsuid(Uid::from_raw(user.uid)));
    let found = look();
    _ = (unistd::setfsuid(uid), unistd::setfsgid(gid));
    found
}
