//! The latest ownership sync of each home, this region included. See `controllers::ownership` for the
//! protocol.

use std::collections::{BTreeMap, BTreeSet};

use sunward_domain::{JobId, RegionName};
use sunward_protocol::agent::OwnershipSync;

use crate::region::interface::Record;
use crate::region::outbox::Outbox;

static NEVER_SYNCED: OwnershipSync =
    OwnershipSync { number: 0, is_open: false, lost: BTreeSet::new(), incarnation: 0, is_recovering: false };

pub struct Ownership {
    region: RegionName,
    syncs: BTreeMap<RegionName, OwnershipSync>,
}

impl Ownership {
    pub fn new(region: RegionName, syncs: BTreeMap<RegionName, OwnershipSync>) -> Self {
        Self { region, syncs }
    }

    /// Whether no region has ever been declared lost or restored.
    pub fn is_empty(&self) -> bool {
        self.syncs.is_empty()
    }

    pub fn get(&self, home: &RegionName) -> Option<&OwnershipSync> {
        self.syncs.get(home)
    }

    pub fn of(&self, home: &RegionName) -> &OwnershipSync {
        self.get(home).unwrap_or(&NEVER_SYNCED)
    }

    pub fn own(&self) -> &OwnershipSync {
        self.of(&self.region)
    }

    /// Replaces a home's sync. It is stored, so that a restart does not lift its ban on handoffs.
    pub fn set(&mut self, out: &mut Outbox, home: &RegionName, sync: OwnershipSync) {
        out.store(Record::OwnershipSync(home.clone(), sync.clone()));
        self.syncs.insert(home.clone(), sync);
    }

    /// Whether this region regards `region` as lost.
    pub fn is_lost(&self, region: &RegionName) -> bool {
        self.own().lost.contains(region)
    }

    /// Whether this region has been restored from a backup, and has yet to learn what happened since.
    pub fn is_recovering(&self) -> bool {
        self.own().is_recovering
    }

    /// Why the job may not be handed over between this region and `other` now. `None` if it may.
    pub fn why_no_handoff(&self, id: &JobId, other: &RegionName) -> Option<String> {
        let OwnershipSync { is_open, lost, .. } = self.of(&id.home);
        match [other, &self.region].into_iter().find(|region| lost.contains(*region)) {
            Some(region) => Some(format!("{region} has been declared lost")),
            None => is_open
                .then(|| format!("{} is running an ownership sync; try again when it has finished", id.home)),
        }
    }
}
