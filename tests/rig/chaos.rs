//! A chaos test. It kills, freezes, disconnects and restarts every container while users submit,
//! move and cancel jobs. It then checks the replies that the users got against the jobs' own logs
//! of what they did.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Mutex;
use std::thread::{scope, sleep};
use std::time::{Duration, Instant};

use rand::seq::SliceRandom;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::Value;

use super::{Rig, setting};
use crate::fleet::*;

const POLICY: &str = "timing = { node_timeout = '15s', handoff_timeout = '30s' }
jobs = { grace = '10s' }\nrenting.idle_release = '10s'\nbackups.every = '1m'";
const REGIONS: [&str; 3] = ["tokyo", "frankfurt", "oregon"];
const MACHINES: [&str; 5] = ["tokyo-a-0", "tokyo-a-1", "frankfurt-a-0", "frankfurt-a-1", "oregon"];
const OTHERS: [&str; 8] =
    ["hub-nats", "global", "tokyo", "tokyo-nats", "frankfurt", "frankfurt-nats", "oregon-nats", "oregon-s3"];
const JOBS_PER_MINUTE: u64 = 120;
const FAULT_EVERY: Duration = Duration::from_secs(9);

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Fault {
    Kill,
    Freeze,
    BlackHole,
    Restart,
}

fn inject(rig: &Rig, service: &str, fault: Fault, time: Duration) {
    let docker = |verb: &str| drop(bash(&format!("docker {verb} {}", rig.container(service))));
    match fault {
        Fault::Kill => docker("kill"),
        Fault::Freeze => docker("pause"),
        Fault::BlackHole => rig.set_black_hole(service, true),
        Fault::Restart => return docker("restart --time 2"),
    }
    sleep(time);
    match fault {
        Fault::Kill => docker("start"),
        Fault::Freeze => docker("unpause"),
        _ => rig.set_black_hole(service, false),
    }
}

/// Injects each kind of fault into each container, in a new order each round, and returns how many
/// it injected. Faults overlap, and some last longer than the node timeout.
fn inject_faults(rig: &Rig, until: Instant) -> usize {
    let kinds = [Fault::Kill, Fault::Freeze, Fault::BlackHole, Fault::Restart];
    let mut random = ChaCha8Rng::seed_from_u64(setting("SUNWARD_CHAOS_SEED", 0));
    let mut round = Vec::new();
    let mut count = 0;
    let turns: BTreeMap<_, _> =
        MACHINES.into_iter().chain(OTHERS).map(|service| (service, Mutex::new(()))).collect();
    scope(|scope| {
        while Instant::now() < until {
            if round.is_empty() {
                round.extend(turns.iter().flat_map(|service| kinds.map(|kind| (service, kind))));
                round.shuffle(&mut random);
            }
            let ((service, turn), fault) = round.pop().unwrap();
            let time = Duration::from_secs(random.random_range(1..=25));
            scope.spawn(move || {
                let _turn = turn.lock();
                inject(rig, service, fault, time)
            });
            count += 1;
            sleep(FAULT_EVERY);
        }
    });
    count
}

/// One line of the log in which the jobs record what they did.
struct JobLogLine<'a> {
    id: &'a str,
    attempt: u64,
    rank: &'a str,
    what: &'a str,
    step: &'a str,
}

fn check_job(key: &str, answers: &[(&str, &str)], status: &Value, entries: &[JobLogLine]) {
    let id = answers[0].0;
    let attempts = status["attempts"].as_array().unwrap();
    let was_told = |what| answers.contains(&(id, what));
    assert!(entries.iter().all(|entry| entry.id == id), "{key} ran under two ids");
    let starts: Vec<_> = entries.iter().filter(|entry| entry.what == "started").collect();
    let distinct: BTreeSet<_> = starts.iter().map(|entry| (entry.attempt, entry.rank)).collect();
    assert_eq!(starts.len(), distinct.len(), "a rank of {id} was started twice");
    for start in starts {
        let is_its_source = |entry: &JobLogLine| {
            entry.what == "saved" && entry.step == start.step && entry.attempt < start.attempt
        };
        assert!(
            start.step == "0" || entries.iter().any(is_its_source),
            "{id} resumed from a step that it never saved"
        );
        assert!(attempts.iter().any(|attempt| attempt["number"] == start.attempt), "{id} ran unrecorded");
    }
    assert!(entries.iter().all(|entry| entry.what != "torn"), "{id} resumed from half a checkpoint");
    let counted: Vec<_> = attempts.iter().filter(|attempt| attempt["outcome"] == "succeeded").collect();
    if status["state"] == "cancelled" {
        return assert!(counted.is_empty() && (was_told("cancelled") || was_told("doubted")), "{status}");
    }
    assert_eq!(status["state"], "succeeded", "{status}");
    assert_eq!(counted, [attempts.last().unwrap()], "{status}");
    let finished =
        entries.iter().filter(|entry| entry.what == "finished" && counted[0]["number"] == entry.attempt);
    assert!(counted[0]["nodes"] == finished.count(), "{id} succeeded without finishing");
    assert!(status["outputs"]["bytes"] == key.len() + 1, "{status}");
}

/// Checks every job that was submitted, and returns how many attempts had each outcome.
fn check_jobs(rig: &Rig, submitted: u64) -> BTreeMap<String, usize> {
    let told = rig.witnessed("told");
    let done = rig.witnessed("jobs");
    let mut answers = BTreeMap::<_, Vec<_>>::new();
    let mut entries = BTreeMap::<_, Vec<_>>::new();
    for line in told.lines().chain(done.lines()) {
        match line.split(' ').collect::<Vec<_>>()[..] {
            [key, id, what] => answers.entry(key).or_default().push((id, what)),
            [key, id, attempt, rank, what, step] => entries.entry(key).or_default().push(JobLogLine {
                id,
                attempt: attempt.parse().unwrap(),
                rank,
                what,
                step,
            }),
            _ => panic!("{line}"),
        }
    }
    let listed: BTreeSet<_> =
        list(rig, "--all").iter().map(|job| job["id"].as_str().unwrap().to_owned()).collect();
    let acknowledged: BTreeSet<_> = answers.values().map(|answers| answers[0].0.to_owned()).collect();
    assert_eq!(
        listed.symmetric_difference(&acknowledged).collect::<Vec<_>>(),
        [""; 0],
        "lost, or made twice"
    );
    assert_eq!(acknowledged.len() as u64, submitted);

    let statuses =
        rig.compose.shell("cut -d ' ' -f 2 /witness/told | sort -u | xargs -n 1 sunward status --json");
    let statuses = serde_json::Deserializer::from_str(&statuses).into_iter::<Value>().map(Result::unwrap);
    let statuses: BTreeMap<_, _> =
        statuses.map(|status| (status["id"].as_str().unwrap().to_owned(), status)).collect();
    for (key, answers) in &answers {
        check_job(key, answers, &statuses[answers[0].0], entries.get(key).map_or(&[], Vec::as_slice));
    }
    let mut outcomes = BTreeMap::new();
    for attempt in statuses.values().flat_map(|status| status["attempts"].as_array().unwrap()) {
        *outcomes.entry(attempt["outcome"].as_str().unwrap().into()).or_default() += 1;
    }
    let resumes = entries.values().flatten().filter(|entry| entry.what == "started" && entry.step != "0");
    outcomes.insert("ranks that resumed".into(), resumes.count());
    outcomes
}

fn list(rig: &Rig, flags: &str) -> Vec<Value> {
    let at = |home| {
        rig.compose
            .shell(&format!("SUNWARD_CLIENT=/clients/{home}/research.user.json sunward list {flags} --json"))
    };
    REGIONS.into_iter().flat_map(|home| json(&at(home)).as_array().unwrap().clone()).collect()
}

/// Returns whether a container runs only tini, the agent and possibly the agent's spawner. A job's
/// supervisor is never the agent's direct child, so it cannot be mistaken for the spawner.
fn has_only_its_agent(container: &str) -> bool {
    let table = bash(&format!("docker top {container} -o pid,ppid,args --forest | tail -n +2"));
    match &table.lines().map(|line| line.split_whitespace().collect()).collect::<Vec<Vec<_>>>()[..] {
        [tini, agent] => agent[1] == tini[0],
        [tini, agent, spawner] => {
            agent[1] == tini[0] && spawner[1] == agent[0] && spawner.ends_with(&["assist", "supervise"])
        }
        _ => false,
    }
}

#[test]
#[ignore = "SKIPPED: needs Docker, root, debootstrap and iptables; run `make test-full`"]
fn under_real_faults_no_job_is_lost_counted_twice_or_badly_resumed_and_nothing_is_left_behind() {
    let rig = Rig::up("chaos", POLICY);
    let minutes = setting("SUNWARD_CHAOS_MINUTES", 1);
    let jobs_each = minutes * JOBS_PER_MINUTE / 3;
    let seconds = minutes * 60;

    let faults = scope(|scope| {
        for region in REGIONS {
            let compose = &rig.compose;
            let users = format!("bash /witness/users.sh {region} {jobs_each} {seconds}");
            scope.spawn(move || compose.shell(&users));
        }
        inject_faults(&rig, Instant::now() + Duration::from_secs(seconds))
    });
    let mut left = list(&rig, "");
    let mut shrank_at = Instant::now();
    while !left.is_empty() {
        assert!(shrank_at.elapsed() < Duration::from_secs(180), "these do not end: {left:?}");
        sleep(Duration::from_secs(3));
        let before = std::mem::replace(&mut left, list(&rig, "")).len();
        shrank_at = if left.len() < before { Instant::now() } else { shrank_at };
    }

    let outcomes = check_jobs(&rig, jobs_each * 3);
    eventually("every lease to end", || {
        (rig.ask("fleet")["regions"][2]["clusters"][0]["leases"] == json("[]")).then_some(())
    });
    for machine in MACHINES {
        // Oregon's rented nodes run inside its container, so a leaked one would show there as a
        // process and a folder.
        let container = rig.container(machine);
        let folders = format!(
            "docker exec {container} sh -c 'ls -d /state/attempts/* /state/leases/*/* 2>/dev/null' || true"
        );
        eventually(&format!("{machine} to be clear"), || {
            (has_only_its_agent(&container) && bash(&folders).is_empty()).then_some(())
        });
    }
    print_uncaptured(&format!(
        "{} jobs and {faults} faults in {minutes} minutes; attempts: {outcomes:?}",
        jobs_each * 3
    ));
}
