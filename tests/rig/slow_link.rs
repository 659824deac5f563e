//! A test of copying a large checkpoint over links that are slow, lose packets, and are cut
//! part-way through.

use std::thread::sleep;
use std::time::{Duration, Instant};

use super::{Rig, setting};
use crate::fleet::*;

/// A policy whose handoff timeout is shorter than both the default and the whole copy. A cut can
/// stall the copy for a minute: a site takes up to 40 s to detect a dead connection, and a lost
/// chunk is requested again after 20 s.
const POLICY: &str =
    "planner.enabled = false\ntiming = { node_timeout = '10s', handoff_timeout = '70s' }\njobs.grace = '5s'";
const CUT: Duration = Duration::from_secs(20);

fn await_slowly(what: &str, patience: Duration, mut holds: impl FnMut() -> bool) {
    let began = Instant::now();
    while !holds() {
        assert!(began.elapsed() < patience, "gave up waiting for {what}");
        sleep(Duration::from_secs(2));
    }
}

#[test]
#[ignore = "SKIPPED: needs Docker, root, debootstrap, tc and iptables; run `make test-full`"]
fn a_migration_over_a_slow_lossy_link_times_no_node_out_and_goes_on_after_a_cut() {
    let megabytes = setting("SUNWARD_LINK_MB", 20);
    let megabits = setting("SUNWARD_LINK_MBIT", 4);
    let rig = Rig::up("link", POLICY);
    let patience = Duration::from_secs(120 + megabytes * 8 * 5 / megabits);
    let submit = |flags: &str, script: &str| {
        rig.compose.shell(&format!("sunward submit {flags} -- bash -c '{script}'")).trim().to_owned()
    };
    let bystanders =
        ["tokyo", "frankfurt"].map(|region| submit(&format!("--regions {region} --nodes 2"), "sleep inf"));
    let id = submit(
        "--resumable",
        &format!(
            r#"cd $SUNWARD_CHECKPOINT_DIR; [ $SUNWARD_ATTEMPT = 1 ] || {{ cksum weights | cmp - sum; exit; }}
        head -c {megabytes}MB /dev/urandom > weights; cksum weights > sum; trap "exit 0" TERM; echo written; sleep inf & wait"#
        ),
    );
    let attempts = |id: &str| attempts_of(&rig.ask(&format!("status {id}")));
    await_slowly("the file", patience, || {
        rig.compose.shell(&format!("sunward logs {id}")).contains("written")
    });
    // The nodes' heartbeats share these links. Each link queues up to half a second of traffic, and
    // loses 1% of packets.
    for service in ["tokyo-a-0", "tokyo-a-1", "tokyo-nats", "frankfurt-nats"] {
        rig.in_network(service, &format!(
            "for link in $(ip -o link | grep -Eo 'eth[0-9]+'); do tc qdisc add dev $link root tbf rate {megabits}mbit burst 256k latency 500ms; done
            iptables -A INPUT ! -i lo -m statistic --mode random --probability 0.01 -j DROP"));
    }
    let relayed = || {
        rig.in_network("hub-nats", "awk '/eth0/ { printf \"%.0f\", $2 / 1e6 }' /proc/net/dev")
            .parse::<u64>()
            .unwrap()
    };

    let began = Instant::now();
    rig.compose.shell(&format!("sunward migrate {id} --to frankfurt"));
    await_slowly("half of the copy", patience, || {
        assert!(!attempts(&id).contains(','), "{}", rig.ask(&format!("explain {id}")));
        relayed() > megabytes / 2
    });
    rig.set_black_hole("hub-nats", true);
    sleep(CUT);
    rig.set_black_hole("hub-nats", false);
    await_slowly("the job to end", patience, || {
        !["tokyo migrated", "tokyo migrated, frankfurt running"].contains(&attempts(&id).as_str())
    });

    assert_eq!(attempts(&id), "tokyo migrated, frankfurt succeeded", "{}", rig.ask(&format!("explain {id}")));
    assert_eq!(bystanders.map(|id| attempts(&id)), ["tokyo running", "frankfurt running"]);
    assert!(relayed() < megabytes * 14 / 10, "the copy began anew: {} MB crossed", relayed());
    print_uncaptured(&format!(
        "{megabytes} MB at {megabits} Mbit/s in {} s; {} MB crossed the hub",
        began.elapsed().as_secs(),
        relayed()
    ));
}
