//! Creates and deletes rented nodes until the provider's nodes match the leases that the region has stored.

use std::collections::BTreeMap;

use sunward_domain::NodeName;

use super::{Event, Task};

#[derive(Default)]
pub(super) struct Leases {
    leases: BTreeMap<NodeName, Lease>,
    /// Whether a listing is in progress. Only one may be, or a node could be declared gone because it is
    /// missing from a listing that was made before the node was created.
    is_listing: bool,
}

struct Lease {
    is_wanted: bool,
    phase: Phase,
    /// Whether the node had been created when the latest listing was requested. If so, and the listing does
    /// not show it, the node is gone.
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
    /// Adds or updates a lease, and calls the provider if necessary.
    ///
    /// `may_create` is false for a lease from before a restart. Its node is never created again: the next
    /// listing shows whether the node exists.
    pub fn set(&mut self, node: NodeName, is_wanted: bool, may_create: bool, tasks: &mut Vec<Task>) {
        let lease = self.leases.entry(node.clone()).or_insert_with(|| {
            let phase = if may_create && is_wanted {
                tasks.push(Task::Create(node.clone()));
                Phase::Creating
            } else {
                Phase::Created
            };
            Lease { is_wanted, phase, must_be_listed: false }
        });
        lease.is_wanted = is_wanted;
        lease.delete_if_unwanted(&node, tasks);
    }

    pub fn forget(&mut self, node: &NodeName) {
        self.leases.remove(node);
    }

    pub fn contains(&self, node: &NodeName) -> bool {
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

    /// Asks the provider for a list of its nodes, unless a listing is in progress.
    pub fn request_listing(&mut self, tasks: &mut Vec<Task>) {
        if self.is_listing {
            return;
        }
        self.is_listing = true;
        for lease in self.leases.values_mut() {
            lease.must_be_listed = matches!(lease.phase, Phase::Created | Phase::Deleting);
        }
        tasks.push(Task::List);
    }

    /// Handles an event from the provider, and returns the leased nodes that the event shows to be gone.
    pub fn on_event(&mut self, event: Event, tasks: &mut Vec<Task>) -> Vec<NodeName> {
        match event {
            Event::Created(node) => self.on_create_result(&node, true, tasks),
            Event::CreateFailed(node) => self.on_create_result(&node, false, tasks),
            Event::Gone(node) => return self.mark_gone(|name, _| *name == node),
            Event::Listed(nodes) => return self.on_listing(nodes, tasks),
            Event::ListFailed => self.is_listing = false,
            Event::Market(_) => {}
        }
        Vec::new()
    }

    /// Handles the end of a `Create` call. After a failure the node is deleted, because the call may have
    /// created part of it.
    fn on_create_result(&mut self, node: &NodeName, succeeded: bool, tasks: &mut Vec<Task>) {
        if let Some(lease) = self.leases.get_mut(node)
            && lease.phase == Phase::Creating
        {
            lease.phase = Phase::Created;
            lease.is_wanted &= succeeded;
            lease.delete_if_unwanted(node, tasks);
        }
    }

    /// Deletes the listed nodes that should not exist, and returns the leased nodes that are missing from the
    /// list.
    fn on_listing(&mut self, mut listed: Vec<NodeName>, tasks: &mut Vec<Task>) -> Vec<NodeName> {
        self.is_listing = false;
        listed.sort_unstable();
        for node in &listed {
            if self.leases.get(node).is_none_or(|lease| matches!(lease.phase, Phase::Deleting | Phase::Gone))
            {
                tasks.push(Task::Delete(node.clone()));
            }
        }
        self.mark_gone(|node, lease| lease.must_be_listed && listed.binary_search(node).is_err())
    }

    /// Marks the leases that pass `is_gone` as gone, and returns those that were not marked before.
    fn mark_gone(&mut self, is_gone: impl Fn(&NodeName, &Lease) -> bool) -> Vec<NodeName> {
        let mut gone = Vec::new();
        for (node, lease) in &mut self.leases {
            if lease.phase != Phase::Gone && is_gone(node, lease) {
                lease.phase = Phase::Gone;
                gone.push(node.clone());
            }
        }
        gone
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
    fn a_node_created_during_a_slow_listing_is_not_declared_gone() {
        let mut leases = Leases::default();
        let mut tasks = Vec::new();
        leases.request_listing(&mut tasks);
        leases.set(node(), true, true, &mut tasks);
        leases.on_event(Event::Created(node()), &mut tasks);
        leases.request_listing(&mut tasks);

        assert_eq!(leases.on_event(Event::Listed(Vec::new()), &mut tasks), []);
        assert_eq!(tasks, [Task::List, Task::Create(node())]);
    }

    #[test]
    fn a_deletion_is_repeated_until_a_listing_lacks_the_node() {
        let mut leases = Leases::default();
        let mut tasks = Vec::new();
        leases.set(node(), false, false, &mut tasks);

        let answers = [Event::Listed(vec![node()]), Event::ListFailed, Event::Listed(Vec::new())];
        let gone = answers.map(|answer| {
            leases.request_listing(&mut tasks);
            leases.on_event(answer, &mut tasks).len()
        });

        assert_eq!(gone, [0, 0, 1]);
        assert_eq!(tasks.iter().filter(|task| **task == Task::Delete(node())).count(), 2);
    }
}
