use super::*;
use crate::region::testing::*;

fn spot_with_one_lease(env: &Env) -> (Leases, ClusterId) {
    let mut leases = leases(env, 4);
    let spot = spot(env);
    leases[spot].add(env.now, name("spot-1"), true);
    (leases, spot)
}

#[test]
fn a_node_is_released_once_it_has_been_idle_for_the_policys_time() {
    let mut env = env("renting.idle_release = '5m'");
    let (mut leases, spot) = spot_with_one_lease(&env);
    assert!(leases[spot].take_due_review(env.now));

    assert_eq!(leases[spot].take_idle(&env, |_| true), []);
    assert_eq!(leases.next_review(), Some(at("5m")));

    env.now = at("5m");
    assert_eq!(leases[spot].take_idle(&env, |_| true), [name("spot-1")]);
}

#[test]
fn after_a_refusal_no_more_is_leased_than_was_supplied_until_the_pause_ends() {
    let env = env("");
    let (mut leases, spot) = spot_with_one_lease(&env);
    leases[spot].on_created(env.now, &name("spot-1"));

    leases[spot].on_refusal(env.now, Refusal::SoldOut);

    assert_eq!([at("14s"), at("15s")].map(|time| leases[spot].leasable(time)), [0, 3]);
}

#[test]
fn a_reclaim_that_was_announced_counts_once() {
    let env = env("");
    let (mut leases, spot) = spot_with_one_lease(&env);

    assert!(leases[spot].on_notice(env.now, &name("spot-1")));
    assert!(!leases[spot].on_notice(env.now, &name("spot-1")));
    assert_eq!(leases[spot].remove(env.now, &name("spot-1")), Some(LeaseEnd::Expected));
}

#[test]
fn an_operator_can_lower_the_offer_and_never_raise_it() {
    let env = env("");
    let (mut leases, spot) = spot_with_one_lease(&env);
    let mut leasable_with = |nodes| {
        let request =
            PriceRequest { cluster: name("spot"), usd_per_gpu_hour: None, nodes: Some(nodes), reset: false };
        leases[spot].market_mut().set_override(&mut outbox(), request);
        leases[spot].leasable(env.now)
    };

    assert_eq!(leasable_with(2), 1);
    assert_eq!(leasable_with(100), 3);
}
