//! How much of a store each team uses, and which writes the store refuses for want of room.
//!
//! Refusals leave room for what matters more. Files stop first, then logs. The rest of the disk is for the
//! state database, which by default shares it, and for the lists of files that commits write.

use std::collections::BTreeMap;

use sunward_domain::{Bytes, Policy, TeamName};
use sunward_protocol::api::{StoreStatus, TeamStorage};

/// The bounds of the space that files leave free, which is otherwise a twentieth of the disk.
const RESERVE_LIMITS: [u64; 2] = [16 << 20, 2 << 30];
const DEFAULT_BUCKET_QUOTA: u64 = 10 << 40;

#[derive(Debug, Clone, Copy)]
pub struct DiskSpace {
    pub size: u64,
    pub free: u64,
}

impl DiskSpace {
    fn reserve(self) -> u64 {
        (self.size / 20).clamp(RESERVE_LIMITS[0], RESERVE_LIMITS[1])
    }
}

/// What a write is for.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Purpose {
    File,
    /// A page of a log. `jobs.log_limit` bounds these, and they are how a user learns what went wrong.
    Log,
    /// The list of files that have already been accepted.
    Commit,
}

/// The bytes of each team's objects. `disk`, wherever it is passed, is `None` for a bucket.
#[derive(Default)]
pub struct StoreSpace {
    used: BTreeMap<TeamName, u64>,
}

impl StoreSpace {
    pub fn add(&mut self, team: &TeamName, bytes: u64) {
        *self.used.entry(team.clone()).or_default() += bytes;
    }

    pub fn remove(&mut self, team: &TeamName, bytes: u64) {
        self.used.entry(team.clone()).and_modify(|used| *used = used.saturating_sub(bytes));
    }

    /// Checks that the store may take a write. The error says why not, and what to do.
    pub fn admit(
        &self,
        policy: &Policy,
        disk: Option<DiskSpace>,
        team: &TeamName,
        purpose: Purpose,
    ) -> Result<(), String> {
        if let Some(problem) = disk.and_then(|disk| why_full(disk, purpose)) {
            return Err(problem);
        }
        match self.of(policy, disk, team) {
            storage if purpose == Purpose::File && storage.is_full() => Err(format!(
                "team {team} has used its storage quota of {}; delete old jobs' files with `sunward purge`, or ask an operator to raise the team's `storage`",
                Bytes(storage.quota_bytes.unwrap_or_default()).rounded()
            )),
            _ => Ok(()),
        }
    }

    fn of(&self, policy: &Policy, disk: Option<DiskSpace>, team: &TeamName) -> TeamStorage {
        let default =
            (policy.teams.len() > 1).then(|| disk.map_or(DEFAULT_BUCKET_QUOTA, |disk| disk.size / 2));
        let set = policy.team(team).and_then(|team| team.storage);
        let used_bytes = self.used.get(team).copied().unwrap_or(0);
        TeamStorage { team: team.clone(), used_bytes, quota_bytes: set.map(|quota| quota.0).or(default) }
    }

    pub fn status(&self, policy: &Policy, disk: Option<DiskSpace>) -> StoreStatus {
        let teams = self.used.keys().map(|team| self.of(policy, disk, team));
        StoreStatus {
            free_bytes: disk.map(|disk| disk.free),
            problem: disk.and_then(|disk| why_full(disk, Purpose::File)),
            teams: teams.filter(|team| team.used_bytes > 0).collect(),
        }
    }
}

fn why_full(disk: DiskSpace, purpose: Purpose) -> Option<String> {
    let least_free = match purpose {
        Purpose::File => disk.reserve(),
        Purpose::Log => disk.reserve() / 2,
        Purpose::Commit => 0,
    };
    let advice = "delete old jobs' files with `sunward purge`, or ask an operator to enlarge it";
    (disk.free < least_free).then(|| format!("the store's disk is full; {advice}"))
}

#[cfg(test)]
mod tests {
    use sunward_formats::document;

    use super::*;

    const GIB: u64 = 1 << 30;

    #[test]
    fn a_team_at_its_quota_stores_no_files_but_its_logs_and_other_teams_files_go_on() {
        let policy: Policy =
            document::from_toml("team = [{ name = 'x' }, { name = 'y', storage = '90GiB' }]").unwrap();
        let [x, y] = ["x", "y"].map(|name| name.parse().unwrap());
        let disk = Some(DiskSpace { size: 200 * GIB, free: 20 * GIB });
        let mut space = StoreSpace::default();
        space.add(&x, 100 * GIB);
        space.add(&y, 80 * GIB);

        assert!(space.admit(&policy, disk, &x, Purpose::File).unwrap_err().contains("quota of 100"));
        assert_eq!(space.admit(&policy, disk, &x, Purpose::Log), Ok(()));
        assert_eq!(space.admit(&policy, disk, &y, Purpose::File), Ok(()));
        space.remove(&x, 1);
        assert_eq!(space.admit(&policy, disk, &x, Purpose::File), Ok(()));
    }

    #[test]
    fn as_the_disk_fills_files_stop_first_then_logs_and_commits_never() {
        let admitted = |free| {
            let (disk, team) = (Some(DiskSpace { size: 200 * GIB, free }), "x".parse().unwrap());
            [Purpose::File, Purpose::Log, Purpose::Commit]
                .map(|purpose| StoreSpace::default().admit(&Policy::default(), disk, &team, purpose).is_ok())
        };

        assert_eq!([2 * GIB, GIB, 0].map(admitted), [[true; 3], [false, true, true], [false, false, true]]);
    }
}
