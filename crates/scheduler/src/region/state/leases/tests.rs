use super::*;
use crate::region::testing::*;

fn spot_with_one_lease(env: &Env) -> (Leases, ClusterId) {
    let mut leases = leases(env, 4);
    let spot = spot(env);
    leases[spot].add(env.now, name("spot-1"), true, Creation::Requested(env.now));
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

    leases[spot].on_refusal(env.now, Refusal::SoldOut, Duration::ZERO);

    assert_eq!([at("14s"), at("15s")].map(|time| leases[spot].leasable(time)), [0, 3]);
}

#[test]
fn a_slow_refusal_lengthens_the_pause_for_spot_nodes_and_not_for_on_demand_nodes() {
    let pause_ends = |env: Env| {
        let (mut leases, rented) = spot_with_one_lease(&env);
        leases[rented].on_refusal(env.now, Refusal::SoldOut, duration("40s"));
        leases[rented].shortage(env.now).unwrap().until
    };

    assert_eq!([env(""), env_on_demand("")].map(pause_ends), [at("400s"), at("15s")]);
}

#[test]
fn a_node_costs_rent_only_once_the_provider_may_have_created_it() {
    let env = env("");
    let (mut leases, spot) = spot_with_one_lease(&env);
    let while_requested = leases[spot].count_billed();

    leases[spot].on_created(env.now, &name("spot-1"));

    assert_eq!([while_requested, leases[spot].count_billed()], [0, 1]);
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
