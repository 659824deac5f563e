//! Merges the sub-queues by priority, and within a priority by fair share. The result is the *head*: the
//! front of the queue, which is all that the clusters and the planner see.

use std::cmp::Ordering;
use std::collections::{BTreeMap, BTreeSet, btree_set};

use sunward_protocol::agent::Admission;

use super::fair_share::{Allowance, FairShareSnapshot, SharePath};
use crate::region::env::Env;
use crate::region::state::{Capacity, Head, HeadEntry, Peers, Queue, QueueEntry, QueueKey, SubQueue};

/// The most jobs in the head that look for capacity in the same set of clusters. It keeps a cluster's work
/// from growing with the queue.
const HEAD_SIZE: usize = 512;
/// The places that each sub-queue gets even when the head is full, so that jobs which cannot start hide no
/// others.
const MIN_PLACES_PER_SUB_QUEUE: usize = 8;
/// The jobs over a quota that are skipped in one sub-queue, in search of one that is within it.
const MAX_SKIPS_PER_SUB_QUEUE: usize = 32;
/// The divisor that sets when an uncontested head (one account, no quotas) is ranked again: once more than
/// one in this many of a sub-queue's admitted jobs may have left.
const REFILL_DIVISOR: usize = 8;

pub fn rank(env: &Env, capacity: &Capacity, queue: &Queue, peers: &Peers) -> Head {
    let sub_queues: Vec<_> = queue.sub_queues().collect();
    if sub_queues.is_empty() {
        return Head::default();
    }
    let mut shares = FairShareSnapshot::new(env, capacity, queue, peers);
    let mut head = Head {
        surplus: shares.surplus(),
        is_uncontested: is_uncontested(env, capacity, queue),
        ..Head::default()
    };
    let mut places_taken = BTreeMap::new();
    for tier in sub_queues.chunk_by(|(a, _), (b, _)| a.tier == b.tier) {
        let mut cursors: Vec<_> =
            tier.iter().map(|(sub_queue, keys)| Cursor::new(sub_queue, keys, &mut shares)).collect();
        while let Some(index) = next_cursor(&cursors, &shares) {
            let cursor = &mut cursors[index];
            let taken = places_taken.entry(&cursor.sub_queue.clusters).or_insert(0);
            let has_place = *taken < HEAD_SIZE || cursor.admitted < MIN_PLACES_PER_SUB_QUEUE;
            match cursor.keys.next() {
                Some(key) if has_place && cursor.skipped < MAX_SKIPS_PER_SUB_QUEUE => {
                    let entry = queue.get(&key.job).expect("every key has an entry");
                    *taken += usize::from(cursor.admit(entry, &mut shares, &mut head));
                }
                Some(key) => cursors.remove(index).cut_off(key, &mut head),
                None => _ = cursors.remove(index),
            }
        }
    }
    head
}

fn is_uncontested(env: &Env, capacity: &Capacity, queue: &Queue) -> bool {
    let mut accounts = queue.sub_queues().map(|(sub_queue, _)| &sub_queue.account);
    let Some(account) = accounts.next() else { return false };
    !env.policy.has_quotas()
        && accounts.all(|other| other == account)
        && capacity.usage().totals().all(|(key, _)| key.owner.account.team == account.team)
}

/// The merge's position in one sub-queue.
struct Cursor<'a> {
    sub_queue: &'a SubQueue,
    path: SharePath,
    keys: btree_set::Iter<'a, QueueKey>,
    admitted: usize,
    skipped: usize,
}

impl<'a> Cursor<'a> {
    fn new(sub_queue: &'a SubQueue, keys: &'a BTreeSet<QueueKey>, shares: &mut FairShareSnapshot) -> Self {
        let path = shares.path(&sub_queue.account, sub_queue.class);
        Self { sub_queue, path, keys: keys.iter(), admitted: 0, skipped: 0 }
    }

    /// Gives a job the next place in the head. Returns false if a quota keeps it out.
    fn admit(&mut self, entry: &QueueEntry, shares: &mut FairShareSnapshot, head: &mut Head) -> bool {
        let Allowance { most_nodes, within, paid_blocker } =
            match shares.admit(self.path, &entry.request, self.sub_queue.is_running) {
                Ok(allowance) => allowance,
                Err(why) => {
                    head.over_limit.entry(self.sub_queue.clone()).or_insert(why);
                    self.skipped += 1;
                    return false;
                }
            };
        if entry.renting_in.is_some() {
            shares.count_renter(self.path, &entry.request);
        }
        let admission = Admission { ticket: entry.ticket, most_nodes, within };
        let place =
            HeadEntry { position: head.entries.len(), admission, paid_blocker: paid_blocker.map(Box::new) };
        head.entries.insert(entry.job().clone(), place);
        self.admitted += 1;
        true
    }

    fn cut_off(self, first_left_out: &QueueKey, head: &mut Head) {
        head.cutoffs.insert(self.sub_queue.clone(), first_left_out.clone());
        let removals = self.admitted / REFILL_DIVISOR;
        head.removals_until_refill =
            Some(head.removals_until_refill.map_or(removals, |other| other.min(removals)));
    }
}

/// The cursor whose account is next by fair share. Between equals, it is the one whose next job must start
/// first.
fn next_cursor(cursors: &[Cursor], shares: &FairShareSnapshot) -> Option<usize> {
    if cursors.len() <= 1 {
        return cursors.len().checked_sub(1);
    }
    let keys = cursors.iter().map(|cursor| {
        (shares.order(cursor.path), cursor.keys.clone().next().map(|key| (key.start_by, &key.job)))
    });
    keys.enumerate()
        .min_by(|(_, a), (_, b)| a.partial_cmp(b).unwrap_or(Ordering::Equal))
        .map(|(index, _)| index)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::region::testing::*;

    /// Ranks `waiting`, each a team and its job's GPUs, while `vision` has a claim on eight GPUs.
    fn order(policy: &str, waiting: &[(&str, u32)]) -> Vec<u64> {
        let env = env(policy);
        let mut capacity = capacity(&env);
        claim(&env, &mut capacity, &job(&env, 100, "gpus: 8"), 0);
        let mut queue = Queue::new(&env);
        for (serial, (team, gpus)) in (1..).zip(waiting) {
            queue.put(entry(
                &env,
                &of_team(team, job(&env, serial, &format!("gpus: {gpus}, resumable: true"))),
            ));
        }
        queue.set_head(rank(&env, &capacity, &queue, &Peers::new(&env, 1)));
        queue.head_in_order().iter().map(|entry| entry.job().serial).collect()
    }

    #[test]
    fn a_team_below_its_share_goes_ahead_of_one_that_asked_earlier() {
        assert_eq!(order("", &[("vision", 1), ("speech", 1)]), [2, 1]);
    }

    #[test]
    fn a_job_over_its_teams_limit_is_skipped_for_a_smaller_one() {
        assert_eq!(order("team = [{ name = 'vision', limit = 10 }]", &[("vision", 4), ("vision", 2)]), [2]);
    }
}
