//! Drives the provider until the nodes that exist are the leases that the region has stored.

use std::collections::BTreeMap;

use sunward_domain::NodeName;

use super::{Event, Task};

#[derive(Default)]
pub(super) struct Leases {
    leases: BTreeMap<NodeName, Lease>,
    /// One listing at a time, or an old one would be held against a node that was created since.
    is_listing: bool,
}

struct Lease {
    is_wanted: bool,
    phase: Phase,
    /// It existed before the listing under way was asked for, so that listing must show it.
    must_be_listed: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Creating,
    Created,
    Deleting,
    Gone,
}

impl Leases {
    /// A lease from before a restart is never created again: the sweep says whether it exists.
    pub fn follow(&mut self, node: NodeName, is_wanted: bool, is_new_order: bool, tasks: &mut Vec<Task>) {
        let lease = self.leases.entry(node.clone()).or_insert_with(|| {
            let creates = is_new_order && is_wanted;
            tasks.extend(creates.then(|| Task::Create(node.clone())));
            Lease {
                is_wanted,
                phase: if creates { Phase::Creating } else { Phase::Created },
                must_be_listed: false,
            }
        });
        lease.is_wanted = is_wanted;
        lease.delete_if_unwanted(&node, tasks);
    }

    pub fn forget(&mut self, node: &NodeName) {
        self.leases.remove(node);
    }

    pub fn knows(&self, node: &NodeName) -> bool {
        self.leases.contains_key(node)
    }

    pub fn is_live(&self, node: &NodeName) -> bool {
        self.leases.get(node).is_some_and(|lease| lease.phase != Phase::Gone)
    }

    pub fn is_gone(&self, node: &NodeName) -> bool {
        self.leases.get(node).is_some_and(|lease| lease.phase == Phase::Gone)
    }

    pub fn is_released(&self, node: &NodeName) -> bool {
        self.leases.get(node).is_some_and(|lease| !lease.is_wanted)
    }

    pub fn sweep(&mut self, tasks: &mut Vec<Task>) {
        if std::mem::replace(&mut self.is_listing, true) {
            return;
        }
        for lease in self.leases.values_mut() {
            lease.must_be_listed = matches!(lease.phase, Phase::Created | Phase::Deleting);
        }
        tasks.push(Task::List);
    }

    /// Returns the leases that this shows to be gone.
    pub fn hear(&mut self, event: Event, tasks: &mut Vec<Task>) -> Vec<NodeName> {
        match event {
            Event::Created(node) => self.end_creating(&node, true, tasks),
            // A failed call may have made half a node.
            Event::CreateFailed(node) => self.end_creating(&node, false, tasks),
            Event::Gone(node) => return self.mark_gone(|name, _| *name == node),
            Event::Listed(mut nodes) => {
                self.is_listing = false;
                nodes.sort_unstable();
                let is_stray = |node: &&NodeName| {
                    self.leases
                        .get(*node)
                        .is_none_or(|lease| matches!(lease.phase, Phase::Deleting | Phase::Gone))
                };
                tasks.extend(nodes.iter().filter(is_stray).cloned().map(Task::Delete));
                return self
                    .mark_gone(|name, lease| lease.must_be_listed && nodes.binary_search(name).is_err());
            }
            Event::ListFailed => self.is_listing = false,
            Event::Market(_) => {}
        }
        Vec::new()
    }

    fn end_creating(&mut self, node: &NodeName, succeeded: bool, tasks: &mut Vec<Task>) {
        if let Some(lease) = self.leases.get_mut(node).filter(|lease| lease.phase == Phase::Creating) {
            lease.phase = Phase::Created;
            lease.is_wanted &= succeeded;
            lease.delete_if_unwanted(node, tasks);
        }
    }

    fn mark_gone(&mut self, is_gone: impl Fn(&NodeName, &Lease) -> bool) -> Vec<NodeName> {
        let gone =
            self.leases.iter_mut().filter(|(node, lease)| lease.phase != Phase::Gone && is_gone(node, lease));
        gone.map(|(node, lease)| {
            lease.phase = Phase::Gone;
            node.clone()
        })
        .collect()
    }
}

impl Lease {
    fn delete_if_unwanted(&mut self, node: &NodeName, tasks: &mut Vec<Task>) {
        if !self.is_wanted && self.phase == Phase::Created {
            self.phase = Phase::Deleting;
            tasks.push(Task::Delete(node.clone()));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn node() -> NodeName {
        "spot-1".parse().unwrap()
    }

    #[test]
    fn a_slow_listing_is_not_held_against_a_node_created_meanwhile() {
        let (mut leases, mut tasks) = (Leases::default(), Vec::new());
        leases.sweep(&mut tasks);
        leases.follow(node(), true, true, &mut tasks);
        leases.hear(Event::Created(node()), &mut tasks);
        leases.sweep(&mut tasks);

        assert_eq!(leases.hear(Event::Listed(Vec::new()), &mut tasks), []);
        assert_eq!(tasks, [Task::List, Task::Create(node())]);
    }

    #[test]
    fn a_lease_is_deleted_again_until_a_listing_lacks_it() {
        let (mut leases, mut tasks) = (Leases::default(), Vec::new());
        leases.follow(node(), false, false, &mut tasks);

        let answers = [Event::Listed(vec![node()]), Event::ListFailed, Event::Listed(Vec::new())];
        let gone = answers.map(|answer| {
            leases.sweep(&mut tasks);
            leases.hear(answer, &mut tasks).len()
        });

        assert_eq!(gone, [0, 0, 1]);
        assert_eq!(tasks.iter().filter(|task| **task == Task::Delete(node())).count(), 2);
    }
}
