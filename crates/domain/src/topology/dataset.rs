//! Data too large to travel with a job: where it is, and where it may be copied.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Topology, Transfer};
use crate::validation::{Invalid, ensure};
use crate::{Bytes, Command, DatasetName, RegionName};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Dataset {
    pub name: DatasetName,
    pub size: Bytes,
    /// The regions that have it, each with the path or URL at which its jobs find it.
    pub replicas: BTreeMap<RegionName, String>,
    /// The regions that may get a copy, each with the place for it.
    #[serde(default)]
    pub prefetch_to: BTreeMap<RegionName, String>,
    /// Copies `$SUNWARD_FROM` to `$SUNWARD_TO`. The receiving region runs it, perhaps more than once.
    pub prefetch: Option<Command>,
}

impl DatasetName {
    /// The variable that tells a job where it is.
    pub fn variable(&self) -> String {
        format!("SUNWARD_DATASET_{}", self.as_str().to_uppercase().replace('-', "_"))
    }
}

impl Dataset {
    /// Where it is in `region`, or would be once fetched.
    pub fn place_in(&self, region: &RegionName) -> Option<&String> {
        self.replicas.get(region).or_else(|| self.prefetch_to.get(region))
    }

    /// The replica that is cheapest to copy to `region`, and what that takes.
    pub fn source_for(&self, region: &RegionName, topology: &Topology) -> (&String, Transfer) {
        let sources =
            self.replicas.iter().map(|(from, place)| (place, topology.transfer(from, region, self.size.0)));
        sources.min_by(|(_, a), (_, b)| a.cost.0.total_cmp(&b.cost.0)).expect("a dataset has a replica")
    }

    pub(super) fn check(&self, topology: &Topology) -> Result<(), Invalid> {
        let field = |name: &str| format!("dataset {}: {name}", self.name);
        ensure(!self.replicas.is_empty(), &field("replicas"), "must name at least one region")?;
        for (name, places) in [("replicas", &self.replicas), ("prefetch_to", &self.prefetch_to)] {
            for (region, place) in places {
                topology.check_region_name(region, &field(name))?;
                let is_a_place = (1..=500).contains(&place.len()) && !place.contains('\0');
                ensure(
                    is_a_place,
                    &field(name),
                    format!("needs a path or URL for {region}, of up to 500 bytes"),
                )?;
            }
        }
        let is_new = |region| !self.replicas.contains_key(region);
        ensure(
            self.prefetch_to.keys().all(is_new),
            &field("prefetch_to"),
            "names a region that has a replica; remove it",
        )?;
        let has_program = self.prefetch.as_ref().is_some_and(|command| !command.0.is_empty());
        ensure(
            self.prefetch_to.is_empty() || has_program,
            &field("prefetch"),
            "is missing; give the command that copies $SUNWARD_FROM to $SUNWARD_TO",
        )
    }
}
