//! Queues that are longer than the head, which is the part that a region sends to its clusters.

use std::cell::Cell;
use std::rc::Rc;

use sunward_domain::JobState::*;
use sunward_protocol::agent::Message;
use sunward_simulator::TraceEvent;

use crate::story::*;

#[test]
fn every_job_of_a_long_queue_runs_in_its_turn_and_no_gpu_waits() {
    let mut story = fleet().site("a", 1).start();
    let ids: Vec<_> = (0..1200).map(|_| story.submit("a", job("1s", "gpus: 8"))).collect();
    // These jobs are on both sides of the end of the queue's head.
    ids[500..530].iter().for_each(|id| story.cancel(id));

    story.pass("1171s");

    let ran: Vec<_> = story.world.ledger().attempts.iter().map(|attempt| attempt.job.clone()).collect();
    assert_eq!(ran, [&ids[..500], &ids[530..]].concat());
}

#[test]
fn a_newcomer_is_ranked_only_if_it_can_enter_the_head() {
    let mut story = fleet().site("a", 1).no_planner().start();
    (0..600).for_each(|_| drop(story.submit("a", job("1m", "gpus: 8"))));
    let orders = Rc::new(Cell::new(0));
    let counted = orders.clone();
    story.world.observe(Box::new(move |_, event| {
        if let TraceEvent::Delivered { message: Message::ClusterOrders(frame), .. } = event {
            counted.update(|orders| orders + frame.put.len());
        }
    }));

    (0..100).for_each(|_| drop(story.submit("a", job("1m", "gpus: 8"))));
    assert_eq!(orders.get(), 0);

    let first = story.submit("a", job("1m", "gpus: 8, priority: 1"));
    story.pass("90s");
    assert_eq!(story.state(&first), Running);
}

#[test]
fn a_job_far_back_in_a_long_queue_is_backfilled_once_it_nears_the_head() {
    let mut story = fleet().site("a", 1).start();
    story.submit("a", job("9h", "gpus: 7, time: 10h"));
    let large: Vec<_> = (0..700).map(|_| story.submit("a", job("1h", "gpus: 8"))).collect();
    let small = story.submit("a", job("1h", "gpus: 1, time: 2h"));
    story.pass("1s");
    assert_eq!(story.state(&small), Pending);

    large[..260].iter().for_each(|id| story.cancel(id));
    story.pass("1s");

    assert_eq!(story.state(&small), Running);
}

#[test]
fn the_price_of_a_gpu_counts_the_jobs_at_the_back_of_a_long_queue() {
    let mut story = fleet().site("a", 8).cluster("dear", "on-demand", 1, 10.0).start();

    story.submit("a", job("1h", "time: 1h, deadline: 24h, array: 1-4000"));
    story.pass("1m");

    let price = story.plan("a").hours[0].marginal_usd_per_gpu_hour;
    assert!(price > 9.0, "{price}");
}
