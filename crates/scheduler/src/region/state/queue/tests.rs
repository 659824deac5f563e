use super::*;
use crate::region::testing::*;

#[test]
fn a_job_behind_the_cutoff_comes_and_goes_without_a_new_ranking() {
    let env = env("");
    let mut queue = Queue::new(&env);
    let [first, cut, behind] = [1, 2, 3].map(|serial| entry(&env, &job(&env, serial, "")));
    let cutoffs = [(SubQueue::clone(&cut.sub_queue), cut.key.clone())].into();
    queue.put(first);
    queue.put(cut);
    queue.set_head(Head { cutoffs, ..Head::default() });

    queue.put(behind);
    queue.remove(&job_id(3));
    assert!(!queue.is_stale());

    queue.remove(&job_id(1));
    assert!(queue.is_stale());
    queue.check_invariants();
}

#[test]
fn the_renters_of_a_cluster_follow_the_entries() {
    let env = env("");
    let spot = spot(&env);
    let mut queue = Queue::new(&env);

    queue.put(QueueEntry { renting_in: Some(spot), ..entry(&env, &job(&env, 1, "")) });
    assert!(queue.is_renting(&job_id(1), spot));
    assert_eq!(queue.take_changed_renters(), [spot].into());

    queue.remove(&job_id(1));
    assert_eq!(queue.renters(spot).count(), 0);
    assert_eq!(queue.take_changed_renters(), [spot].into());
}
