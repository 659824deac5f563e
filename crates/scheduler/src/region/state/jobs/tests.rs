use super::*;
use crate::region::testing::*;

fn with_one_job(env: &Env) -> Jobs {
    let mut jobs = no_jobs(env);
    jobs.put(&env.policy, job(env, 1, ""), Some("key".into()));
    jobs.take_dirty();
    jobs
}

#[test]
fn an_edit_raises_the_revision_and_is_stored() {
    let env = env("");
    let mut jobs = with_one_job(&env);

    jobs.cancel(&env, &mut outbox(), &job_id(1));

    assert_eq!(jobs[&job_id(1)].progress.revision, 1);
    assert_eq!(jobs.take_dirty(), [job_id(1)].into());
}

#[test]
fn a_declined_offer_returns_the_job_at_a_later_epoch() {
    let env = env("");
    let mut jobs = with_one_job(&env);

    jobs.offer(&env, &job_id(1), name("away"), 0);
    assert!(!jobs.holds(&job_id(1)));
    jobs.offer_declined(&job_id(1));

    assert_eq!(jobs.held(&job_id(1)).unwrap().progress.epoch, 2);
    assert_eq!(jobs.offered().count(), 0);
}

#[test]
fn an_older_report_is_ignored_and_a_newer_one_keeps_the_homes_cancel() {
    let env = env("");
    let mut jobs = with_one_job(&env);
    jobs.offer(&env, &job_id(1), name("away"), 0);
    let Job { terms, progress, .. } = jobs[&job_id(1)].clone();
    jobs.cancel(&env, &mut outbox(), &job_id(1));

    assert!(!jobs.merge_report(&job_id(1), terms, Progress { epoch: 0, revision: 9, ..progress.clone() }));
    assert!(jobs.merge_report(&job_id(1), terms, Progress { revision: 9, ..progress }));
    assert!(jobs[&job_id(1)].progress.cancelled);
}

#[test]
fn a_key_finds_its_job_for_its_owner_alone_until_the_job_is_forgotten() {
    let env = env("");
    let mut jobs = with_one_job(&env);
    let owner = jobs[&job_id(1)].owner.clone();

    assert_eq!(jobs.with_key(&owner, "key").unwrap().id, job_id(1));
    assert_eq!(jobs.with_key(&Owner { user: name("other"), ..owner.clone() }, "key"), None);

    jobs.forget(&job_id(1));
    assert_eq!(jobs.with_key(&owner, "key"), None);
}

#[test]
fn only_a_users_first_short_job_is_express() {
    let env = env("queue.express = '15m'");
    let mut jobs = no_jobs(&env);
    for (serial, time) in [(1, "time: 2h"), (2, "time: 5m"), (3, "time: 5m")] {
        jobs.put(&env.policy, job(&env, serial, time), None);
    }

    assert_eq!([1, 2, 3].map(|serial| jobs.is_express(&job_id(serial))), [false, true, false]);
}
