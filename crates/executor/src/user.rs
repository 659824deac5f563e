//! The Unix user that a job runs as when the agent is root.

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

/// The uids for users who have no account on the machine. The range is above systemd's ranges for containers,
/// and below 2^31, which some programs treat as negative.
const SYNTHETIC_UIDS: std::ops::Range<u32> = 0x7000_0000..0x7800_0000;
/// The gids for [`User::access_group`].
const ACCESS_GROUPS: std::ops::Range<u32> = 0x7800_0000..0x7f00_0000;
/// The lowest uid that is not a system account.
const FIRST_REGULAR_UID: u32 = 1000;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct User {
    pub name: String,
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
    /// A group that only this attempt has. Only its members can enter the attempt's folder.
    #[serde(rename = "gate")]
    pub access_group: u32,
    /// The home folder, or `None` if the user has no account on the machine.
    pub home: Option<PathBuf>,
}

/// Hashes `name` to an id in the range `ids`.
fn id_for(name: &[u8], ids: std::ops::Range<u32>) -> u32 {
    let hash = blake3::hash(name);
    ids.start
        + u32::from_le_bytes(*hash.as_bytes().first_chunk().expect("a hash has 32 bytes")) % ids.len() as u32
}

impl User {
    /// Chooses the user for an attempt. Returns `None` if the agent is not root, and so can run jobs only as
    /// itself.
    ///
    /// An owner without an account gets the same uid on every node, so that they keep their files on shared
    /// storage. Their primary group is the attempt's access group, so the kernel denies two of their jobs
    /// access to each other's `/proc`.
    pub fn for_job(owner: &Owner, accounts: &Accounts, attempt_mark: &str) -> io::Result<Option<Self>> {
        if !Uid::effective().is_root() {
            return Ok(None);
        }
        let access_group = id_for(attempt_mark.as_bytes(), ACCESS_GROUPS);
        let Some((name, is_literal)) = accounts.of(owner) else {
            let uid = id_for(format!("{}.{}", owner.team, owner.user).as_bytes(), SYNTHETIC_UIDS);
            return Ok(Some(Self::without_account(owner.user.as_str(), uid, access_group)));
        };
        let refusal = |problem| {
            io::Error::other(format!("the account {name:?} {problem}; ask an operator to correct `accounts`"))
        };
        let account = unistd::User::from_name(&name)?.ok_or_else(|| refusal("is not on this node"))?;
        if account.uid.as_raw() < FIRST_REGULAR_UID && !is_literal {
            return Err(refusal("is the system's own"));
        }
        let groups = unistd::getgrouplist(&CString::new(name.as_str())?, account.gid)?;
        let groups = groups.into_iter().map(Gid::as_raw).chain([access_group]).collect();
        Ok(Some(Self {
            name,
            uid: account.uid.as_raw(),
            gid: account.gid.as_raw(),
            groups,
            access_group,
            home: Some(account.dir),
        }))
    }

    /// A user that owns nothing, for tests of what a job could do. Returns `None` if the agent is not root.
    pub(crate) fn for_probe() -> Option<Self> {
        let user = Self::without_account("probe", SYNTHETIC_UIDS.end, ACCESS_GROUPS.end);
        Uid::effective().is_root().then_some(user)
    }

    fn without_account(name: &str, uid: u32, access_group: u32) -> Self {
        Self { name: name.into(), uid, gid: access_group, groups: Vec::new(), access_group, home: None }
    }

    /// Gives this process the user's supplementary groups.
    pub(crate) fn assume_groups(&self) -> io::Result<()> {
        Ok(unistd::setgroups(&self.groups.iter().copied().map(Gid::from_raw).collect::<Vec<_>>())?)
    }

    /// Switches this process to the user permanently. Not even a setuid program can regain privileges
    /// afterwards.
    pub(crate) fn assume(&self) -> io::Result<()> {
        // The user must own its pipes and terminal, or it could not open /dev/stdout. /dev/null keeps its
        // owner.
        let (stdin, stdout, stderr) = (io::stdin(), io::stdout(), io::stderr());
        for stream in [stdin.as_fd(), stdout.as_fd(), stderr.as_fd()] {
            if stream.is_terminal()
                || File::from(stream.try_clone_to_owned()?).metadata()?.file_type().is_fifo()
            {
                fchown(stream, Some(self.uid), None)?;
            }
        }
        self.assume_groups()?;
        unistd::setgid(Gid::from_raw(self.gid))?;
        unistd::setuid(Uid::from_raw(self.uid))?;
        Ok(nix::sys::prctl::set_no_new_privs()?)
    }
}

/// Runs `action` with the user's file-system permissions, on this thread only.
///
/// Root in a container may lack the capability to inspect another user's processes, while that user can.
pub(crate) fn as_user<T>(user: Option<&User>, action: impl FnOnce() -> T) -> T {
    let Some(user) = user else { return action() };
    let previous_gid = unistd::setfsgid(Gid::from_raw(user.gid));
    let previous_uid = unistd::setfsuid(Uid::from_raw(user.uid));
    let result = action();
    unistd::setfsuid(previous_uid);
    unistd::setfsgid(previous_gid);
    result
}
