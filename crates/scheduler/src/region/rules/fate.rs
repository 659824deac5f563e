//! Whether a restored region can tell what became of a job that it did not find running.
//!
//! Its records lack the changes that came after the backup or copy. If those may have ended the job, or
//! cancelled it, to run it would repeat or revive it. Such a job is held for its owner to decide.

use std::collections::{BTreeMap, BTreeSet};

use sunward_domain::{AttemptId, Duration, JobId, NodeName, Timestamp};
use sunward_protocol::agent::{ClusterFact, NodeState};

use crate::region::interface::JobRecord;

/// The longest that the region may have run on after a record was copied, for the record to count as current.
/// An idle region confirms its second copy every five seconds.
const MAX_GAP: Duration = Duration::seconds(10);

/// What the nodes know of the region's last moments.
pub struct NodeEvidence<'a> {
    /// When the region was last heard. If no node knows, it may have run until now.
    alive_until: Timestamp,
    /// The newest attempt of each job that a node was given in those moments.
    attempts: BTreeMap<&'a JobId, &'a AttemptId>,
    answering: BTreeSet<&'a NodeName>,
}

impl<'a> NodeEvidence<'a> {
    pub fn new(facts: impl Iterator<Item = &'a ClusterFact>, now: Timestamp) -> Self {
        let (mut heard_until, mut attempts, mut answering) = (None, BTreeSet::new(), BTreeSet::new());
        for fact in facts {
            match fact {
                ClusterFact::LastOrders { attempts: given, heard_at, .. } => {
                    heard_until = heard_until.max(Some(*heard_at));
                    attempts.extend(given);
                }
                ClusterFact::Node { node, state: NodeState::Ready(_) } => _ = answering.insert(node),
                _ => {}
            }
        }
        let attempts = attempts.into_iter().map(|attempt| (&attempt.job, attempt)).collect();
        Self { alive_until: heard_until.unwrap_or(now), attempts, answering }
    }

    /// Whether an unfinished job that was not found running may have ended, or been cancelled.
    pub fn leaves_fate_unknown(&self, JobRecord { job, restored_as_of, .. }: &JobRecord) -> bool {
        let is_outdated = restored_as_of.is_some_and(|as_of| as_of + MAX_GAP < self.alive_until);
        let has_run_since =
            self.attempts.get(&job.id).is_some_and(|given| given.number > job.progress.attempts_made());
        // An attempt whose node is silent is lost, as at any other time.
        let has_vanished = job.progress.live().is_some_and(|attempt| {
            attempt
                .placement
                .iter()
                .flat_map(|placement| placement.slots.iter())
                .all(|slot| self.answering.contains(&slot.node))
        });
        is_outdated || has_run_since || has_vanished
    }
}
