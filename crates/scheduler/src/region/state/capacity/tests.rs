use super::*;
use crate::region::testing::*;

#[test]
fn a_claim_counts_towards_usage_until_it_is_dropped() {
    let env = env("");
    let mut capacity = capacity(&env);
    let gpus_charged = |capacity: &Capacity| capacity.usage().totals().map(|(_, sum)| sum.gpus).sum::<i64>();

    claim(&env, &mut capacity, &job(&env, 1, "gpus: 2"), 0);
    assert_eq!(gpus_charged(&capacity), 2000);
    assert_eq!(capacity.table(owned(&env)).idle(), Gpus::whole(14));
    assert_eq!(capacity.take_changes().allocations, [owned(&env)].into());

    capacity.drop_claim(&env, &job_id(1));
    assert_eq!(gpus_charged(&capacity), 0);
    assert_eq!(capacity.table(owned(&env)).idle(), Gpus::whole(16));
}

#[test]
fn a_drained_node_is_not_shared_out_and_one_with_maintenance_ahead_is() {
    let env = env("");
    let mut capacity = capacity(&env);
    let cordon = |node: &str, until| Cordon { node: Some(name(node)), from: at("1h"), until };

    capacity.set_cordons(owned(&env), vec![cordon("owned-0", None), cordon("owned-1", Some(at("2h")))]);
    capacity.count_shared_gpus(&env, owned(&env));

    assert_eq!(capacity.shared_gpus(owned(&env)), Gpus::whole(8));
}
