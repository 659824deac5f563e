//! Tests of the planner on a live fleet: prices, reclaims, datasets, and how commands show them.

use serde_json::Value;

use crate::fleet::*;

/// A topology with two regions that can only rent, and a dataset that one of them has.
const MARKETS: &str = r#"
[[region]]
name = "lima"
timezone = "America/Lima"
carbon = "grid.csv"
cluster = [{ name = "lima-spot", purchase = "spot", gpu_model = "H100", gpus_per_node = 8, nodes = 1, usd_per_gpu_hour = 2, boot = "1s" }]

[[region]]
name = "oslo"
timezone = "Europe/Oslo"
cluster = [{ name = "oslo-spot", purchase = "spot", gpu_model = "H100", gpus_per_node = 8, nodes = 1, usd_per_gpu_hour = 3, boot = "1s" }]

[[dataset]]
name = "web-text"
size = "1M"
replicas = { lima = "words" }
prefetch_to = { oslo = "copied-words" }
prefetch = 'cp "$SUNWARD_FROM" "$SUNWARD_TO"'
"#;

/// A job script that counts its attempts in its checkpoint. It requests a commit when it starts,
/// and saves again when signalled.
const COUNTER: &str = r#"echo >> $SUNWARD_CHECKPOINT_DIR/runs; touch $SUNWARD_CHECKPOINT_READY
    trap 'exit 0' TERM; echo run $(wc -l < $SUNWARD_CHECKPOINT_DIR/runs) in $SUNWARD_REGION; sleep 600 & wait"#;

fn markets(policy: &str) -> Fleet {
    markets_of(MARKETS, policy)
}

fn markets_of(topology: &str, policy: &str) -> Fleet {
    Fleet::with_files(&[
        ("topology.toml", topology),
        ("policy.toml", &format!("timing.plan_every = '1s'\nplanner.min_stay = '1s'\n{policy}")),
        ("grid.csv", "Time;g per kWh\n2024-01-01 00:00;420\n"),
        ("words", "sunward\n"),
    ])
}

fn running_in_lima(fleet: &Fleet) -> String {
    eventually("the market in lima", || {
        let status: Value = serde_json::from_str(&fleet.ok("fleet --json")).unwrap();
        (status["regions"][0]["clusters"][0]["nodes_offered"] == 1).then_some(())
    });
    let id = fleet.submit("--gpus 8 --resumable", COUNTER);
    fleet.await_log(&id, "run 1 in lima");
    eventually("a checkpoint", || (!fleet.status(&id)["checkpoint"].is_null()).then_some(()));
    id
}

#[test]
fn a_price_that_rises_moves_a_real_job_by_itself() {
    let fleet = markets("");
    let id = running_in_lima(&fleet);
    assert!(fleet.refused("price lima-spot 9").contains("only an operator"));

    fleet.operate("price lima-spot 9");

    fleet.await_log(&id, "run 2 in oslo");
    assert_eq!(fleet.attempts(&id), "lima migrated, oslo running");
    let events = fleet.ok("events");
    assert!(events.contains("operator set lima-spot to $9.00 a GPU-hour"), "{events}");
    assert!(
        events.contains(&format!("{id}: starting a move to oslo-spot in oslo: capacity is cheaper there")),
        "{events}"
    );
    assert!(!succeeded(fleet.command_as("product", "events").output().unwrap()).contains(&id));
}

#[test]
fn a_spot_reclaim_moves_a_real_job_by_itself() {
    let fleet = markets("");
    let id = running_in_lima(&fleet);

    fleet.operate("price lima-spot --nodes 0");
    fleet.operate("reclaim lima-spot-1");

    fleet.await_log(&id, "run 2 in oslo");
    assert_eq!(fleet.attempts(&id), "lima reclaimed, oslo running");
}

#[test]
fn a_sold_out_zone_sends_a_real_job_to_the_next_and_is_used_again_when_it_recovers() {
    let stock = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&stock, "0").unwrap();
    let provider =
        format!("usd_per_gpu_hour = 1, provider = {{ kind = 'local', stock = {:?} }},", stock.path());
    let fleet = markets_of(&MARKETS.replace("usd_per_gpu_hour = 2,", &provider), "");

    let id = fleet.submit("--gpus 8 --resumable", COUNTER);
    fleet.await_log(&id, "run 1 in oslo");
    assert!(fleet.read("fleet/logs/region-lima.log").contains("sold out"));

    std::fs::write(&stock, "1").unwrap();
    fleet.await_log(&id, "run 2 in lima");
    assert_eq!(fleet.attempts(&id), "oslo migrated, lima running");
}

#[test]
fn a_paused_planner_moves_nothing_and_the_plan_shows_prices_and_spend() {
    let fleet = markets("renting.cap = 5000");
    let id = running_in_lima(&fleet);
    let plan = || {
        serde_json::from_str::<Value>(&fleet.ok("plan --region lima --json")).unwrap()["regions"][0].clone()
    };

    fleet.operate("plan advise");
    fleet.operate("price lima-spot 9");
    eventually("the advice", || {
        fleet.ok(&format!("explain {id}")).contains("would move to oslo-spot").then_some(())
    });
    let advising = eventually("the coming hours", || {
        Some(plan()).filter(|plan| plan["hours"][71]["grams_per_kwh"].is_number())
    });
    fleet.operate("plan pause");

    assert_eq!((fleet.attempts(&id).as_str(), &plan()["mode"]), ("lima running", &"paused".into()));
    assert_eq!([&advising["hours"][0]["grams_per_kwh"], &advising["spend"][0]["cap_usd"]], [420.0, 5000.0]);
    assert!(advising["spend"][1]["spent_usd"].as_f64() > Some(0.0), "{}", advising["spend"]);
    assert!(fleet.ok("plan").contains("no plan while the planner is paused"));
    assert!(fleet.refused("plan resume").contains("operator"));
}

#[test]
fn a_dataset_is_fetched_by_the_operators_command_and_the_job_is_told_where() {
    let fleet = markets("");

    let id =
        fleet.submit("--dataset web-text --regions oslo --time 5m", "cat $TEST/$SUNWARD_DATASET_WEB_TEXT");

    assert_eq!((fleet.wait(&id), fleet.logs(&id).as_str()), (0, "sunward\n"));
    assert_eq!(fleet.read("copied-words"), "sunward\n");
}
