//! The mark phase of a round, which finds every object that some region needs.

use std::collections::{BTreeSet, VecDeque};

use sunward_domain::{Digest, FileSet, JobId, RegionName, TeamName};

use super::sweep::Marks;
use super::tasks::Task;
use crate::region::{Kept, KeptRequest};

pub(super) struct Marking {
    /// The regions that have not sent their last page. The first one is being asked.
    regions: VecDeque<RegionName>,
    /// The job after which the next page of the first region begins.
    after: Option<JobId>,
    /// The file sets of the last page whose chunks are not yet marked. The first one's manifest is being
    /// read.
    unread: VecDeque<(TeamName, FileSet)>,
    /// The only teams whose file sets are read, or `None` for all.
    teams: Option<BTreeSet<TeamName>>,
    pub marks: Marks,
    is_abandoned: bool,
}

impl Marking {
    pub fn new(regions: Vec<RegionName>, teams: Option<BTreeSet<TeamName>>) -> Self {
        Self {
            regions: regions.into(),
            after: None,
            unread: VecDeque::new(),
            teams,
            marks: Marks::default(),
            is_abandoned: false,
        }
    }

    /// The next manifest to read or page to ask for, or `None` once everything is marked.
    pub fn next_task(&self, store: &RegionName) -> Option<Task> {
        if let Some((team, files)) = self.unread.front() {
            return Some(Task::ReadManifest(team.clone(), *files));
        }
        let request = KeptRequest { store: store.clone(), after: self.after.clone() };
        Some(Task::ListKept(self.regions.front()?.clone(), request))
    }

    /// The region that is being asked.
    pub fn region(&self) -> &RegionName {
        &self.regions[0]
    }

    /// Gives up on the marks. Each remaining region is still asked once, to learn whether it is silent.
    pub fn abandon(&mut self) {
        self.is_abandoned = true;
    }

    pub fn has_failed(&self) -> bool {
        self.is_abandoned && self.regions.is_empty()
    }

    pub fn add_page(&mut self, page: Kept) {
        let page = if self.is_abandoned { Kept::default() } else { page };
        for job in &page.logs {
            self.marks.keep_logs(job);
        }
        for (team, files) in page.files {
            if self.teams.as_ref().is_none_or(|teams| teams.contains(&team))
                && self.marks.add_file_set(&team, files)
            {
                self.unread.push_back((team, files));
            }
        }
        self.after = page.after;
        if self.after.is_none() {
            self.regions.pop_front();
        }
    }

    pub fn keep_chunks(&mut self, chunks: &[Digest]) {
        let team = self.end_read();
        for chunk in chunks {
            self.marks.keep_chunk(&team, *chunk);
        }
    }

    /// Keeps all of a team's chunks, because any of them may belong to the file set whose manifest is
    /// unreadable.
    pub fn keep_whole_team(&mut self) {
        let team = self.end_read();
        self.marks.keep_team(&team);
    }

    /// Removes the file set whose manifest was being read, and returns its team.
    fn end_read(&mut self) -> TeamName {
        let (team, _) = self.unread.pop_front().expect("a manifest is being read");
        team
    }
}
