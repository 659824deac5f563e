//! Creates and deletes rented nodes until the provider's nodes match the leases that the region has stored.

use std::collections::BTreeMap;

use sunward_domain::NodeName;
use sunward_domain::reason::Refusal;
use sunward_protocol::agent::NodeState;

use super::{Event, Task};

#[derive(Default)]
pub(super) struct Leases {
    leases: BTreeMap<NodeName, Lease>,
    /// Whether a listing is in progress. Only one may be, or a node could be declared gone because it is
    /// missing from a listing that was made before the node was created.
    is_listing: bool,
    /// The most `Create` calls that may be in progress, or `None` until the provider has refused one. It is 1
    /// after a refusal and grows with each success, so that a gang costs a sold-out provider one call.
    window: Option<usize>,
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
    /// The lease waits for its turn to be created.
    Queued,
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
        let phase = if may_create && is_wanted { Phase::Queued } else { Phase::Created };
        let lease =
            self.leases.entry(node.clone()).or_insert(Lease { is_wanted, phase, must_be_listed: false });
        lease.is_wanted = is_wanted;
        lease.delete_if_unwanted(&node, tasks);
        self.create_queued(tasks);
    }

    /// Starts to create as many queued nodes as the window allows.
    fn create_queued(&mut self, tasks: &mut Vec<Task>) {
        let in_progress = || self.leases.values().filter(|lease| lease.phase == Phase::Creating).count();
        let room = self.window.map_or(usize::MAX, |window| window.saturating_sub(in_progress()));
        for (node, lease) in
            self.leases.iter_mut().filter(|(_, lease)| lease.phase == Phase::Queued).take(room)
        {
            lease.phase = Phase::Creating;
            tasks.push(Task::Create(node.clone()));
        }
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

    /// Ends the listing in progress without acting on it.
    pub fn ignore_listing(&mut self) {
        self.is_listing = false;
    }

    /// Handles an event from the provider, and returns the new state of each leased node that it concerns.
    pub fn on_event(&mut self, event: Event, tasks: &mut Vec<Task>) -> Vec<(NodeName, NodeState)> {
        let gone = |nodes: Vec<NodeName>| nodes.into_iter().map(|node| (node, NodeState::Gone)).collect();
        let changes = match event {
            Event::Created(node) => self.on_created(node, tasks).into_iter().collect(),
            Event::CreateFailed(node, why) => self.on_refused(&node, why, tasks),
            Event::Gone(node) => gone(self.mark_gone(|name, _| *name == node)),
            Event::Listed(nodes) => gone(self.on_listing(nodes, tasks)),
            Event::ListFailed => {
                self.ignore_listing();
                Vec::new()
            }
            Event::Market(_) => Vec::new(),
        };
        self.create_queued(tasks);
        changes
    }

    fn on_created(&mut self, node: NodeName, tasks: &mut Vec<Task>) -> Option<(NodeName, NodeState)> {
        self.window = self.window.map(|window| window + 1);
        let lease = self.leases.get_mut(&node).filter(|lease| lease.phase == Phase::Creating)?;
        lease.phase = Phase::Created;
        lease.delete_if_unwanted(&node, tasks);
        Some((node, NodeState::Booting))
    }

    /// Gives up the refused node, and the queued ones without asking for them. After a fault the node is
    /// deleted, because the call may have created part of it.
    fn on_refused(
        &mut self,
        refused: &NodeName,
        why: Refusal,
        tasks: &mut Vec<Task>,
    ) -> Vec<(NodeName, NodeState)> {
        self.window = Some(1);
        let mut changes = Vec::new();
        for (node, lease) in &mut self.leases {
            if lease.phase == Phase::Queued || (lease.phase == Phase::Creating && node == refused) {
                lease.is_wanted = false;
                lease.phase = if why == Refusal::Fault { Phase::Created } else { Phase::Gone };
                lease.delete_if_unwanted(node, tasks);
                changes.push((node.clone(), NodeState::Refused(why)));
            }
        }
        changes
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
        if !self.is_wanted && matches!(self.phase, Phase::Queued | Phase::Created) {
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
    fn a_provider_that_has_refused_is_asked_for_one_node_of_a_gang_first() {
        let mut leases = Leases::default();
        let mut tasks = Vec::new();
        let nth = |index: u64| format!("spot-{index}").parse::<NodeName>().unwrap();
        leases.set(nth(0), true, true, &mut tasks);
        leases.on_event(Event::CreateFailed(nth(0), Refusal::SoldOut), &mut tasks);

        (1..=4).for_each(|index| leases.set(nth(index), true, true, &mut tasks));
        let refused = leases.on_event(Event::CreateFailed(nth(1), Refusal::SoldOut), &mut tasks);

        assert_eq!(tasks, [Task::Create(nth(0)), Task::Create(nth(1))]);
        assert_eq!(refused.len(), 4);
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
