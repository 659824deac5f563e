//! Datasets: data that is too large to copy with each job, with the regions that have it or may fetch it.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Topology, Transfer};
use crate::validation::{Invalid, ensure};
use crate::{Bytes, Command, DatasetName, RegionName};

/// A named set of data that jobs can ask for, and that is too large to copy with each job.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Dataset {
    pub name: DatasetName,
    pub size: Bytes,
    /// The regions that have the dataset, each with the path or URL at which jobs there find it.
    pub replicas: BTreeMap<RegionName, String>,
    /// The regions that may fetch a copy, each with the path or URL to copy it to.
    #[serde(default)]
    pub prefetch_to: BTreeMap<RegionName, String>,
    /// The command that copies `$SUNWARD_FROM` to `$SUNWARD_TO`. The receiving region runs it, possibly more
    /// than once.
    pub prefetch: Option<Command>,
}

impl DatasetName {
    /// The name of the environment variable that gives a job the dataset's location.
    pub fn variable(&self) -> String {
        format!("SUNWARD_DATASET_{}", self.as_str().to_uppercase().replace('-', "_"))
    }
}

impl Dataset {
    /// The dataset's path or URL in `region`: its replica there, or the destination of a fetch.
    pub fn place_in(&self, region: &RegionName) -> Option<&String> {
        self.replicas.get(region).or_else(|| self.prefetch_to.get(region))
    }

    /// The location of the replica that is cheapest to copy to `region`, with the time and cost of that copy.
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
                let is_valid_location = (1..=500).contains(&place.len()) && !place.contains('\0');
                ensure(
                    is_valid_location,
                    &field(name),
                    format!("needs a path or URL for {region}, of up to 500 bytes"),
                )?;
            }
        }
        let is_new = |region| !self.replicas.contains_key(region);
        ensure(
            self.prefetch_to.keys().all(is_new),
            &field("prefetch_to"),
            "names a region that already has a replica; remove that region",
        )?;
        let has_program = self.prefetch.as_ref().is_some_and(|command| !command.0.is_empty());
        ensure(
            self.prefetch_to.is_empty() || has_program,
            &field("prefetch"),
            "is missing; give the command that copies $SUNWARD_FROM to $SUNWARD_TO",
        )
    }
}
