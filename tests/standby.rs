//! Tests of a region with two machines.

use std::io;
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};

use crate::deployed::*;
use crate::fleet::*;
use crate::load::*;
use crate::s3::S3;

const MACHINES: [&str; 2] = ["tokyo", "tokyo-standby"];

fn topology(store: &str, has_standby: bool) -> String {
    let standby = if has_standby { "standby = '127.0.0.1'\n" } else { "" };
    let oslo = format!("{TOKYO}{ONE_NODE}").replace("tokyo", "oslo");
    format!("{TOKYO}store = '{store}'\n{standby}{ONE_NODE}{oslo}")
}

fn set_topology(fleet: &Deployed, store: &str, has_standby: bool) {
    fleet.write("topology.toml", &topology(store, has_standby));
    fleet.init_again("");
}

/// Waits until one machine leads and the other follows, and returns the leader's index.
fn leader(fleet: &Deployed) -> usize {
    let last_said = |machine: &str, words: &str| {
        let log = fleet.log(machine);
        let mut roles = log.lines().filter(|line| {
            ["is serving", "following", "standing by", "stopping"].iter().any(|it| line.contains(it))
        });
        roles.next_back().is_some_and(|line| line.contains(words))
    };
    eventually("a leader and a follower", || {
        (0..2).find(|index| {
            last_said(MACHINES[*index], "is serving") && last_said(MACHINES[1 - index], "following")
        })
    })
}

fn signal_machine(fleet: &Deployed, machine: &str, signal: Signal) {
    [machine, &format!("nats-{machine}")]
        .iter()
        .for_each(|process| kill(fleet.pid(process), signal).unwrap());
}

/// Waits for a former leader to notice, and starts it again as a service manager would.
fn restart_once_deposed(fleet: &mut Deployed, machine: &str) {
    eventually("the old leader to stop", || (!is_alive(&fleet.pid(machine).to_string())).then_some(()));
    assert!(fleet.log(machine).lines().last().unwrap().contains("no longer leads"), "{}", fleet.log(machine));
    fleet.kill(machine);
}

#[test]
fn a_standby_is_added_takes_over_from_a_frozen_leader_and_is_removed_with_no_job_lost() {
    let mut fleet = Deployed::init(TOPOLOGY, NO_PLANNER);
    let store = fleet.path("shared").display().to_string();
    std::fs::remove_dir_all(fleet.path("fleet/sites")).unwrap();
    set_topology(&fleet, &store, false);
    fleet.start_all();
    let running = fleet.submit("", "echo ready; until [ -e $TEST/finish ]; do sleep 0.05; done");
    fleet.await_log(&running, "ready");
    set_topology(&fleet, &store, true);
    let metrics = format!("127.0.0.1:{}", fleet.port + 19);
    fleet.write("fleet/sites/tokyo-standby/environment", &format!("SUNWARD_METRICS={metrics}"));
    ["tokyo", "nats-tokyo", "tokyo-a-0"].iter().for_each(|process| fleet.kill(process));
    fleet.start_all();
    assert_eq!(leader(&fleet), 0);
    assert_eq!(crate::doctor::problems(&fleet, "--site fleet/sites/tokyo-standby"), "");
    let mut held = vec![fleet.submit("--hold", "true")];
    eventually("the metrics that its alert needs", || {
        let served = crate::http::get(&format!("http://{metrics}/metrics")).body;
        let stands_by =
            served.lines().any(|line| line.starts_with("sunward_standing_by{") && line.ends_with(" 1"));
        (stands_by && served.contains("sunward_standby_timestamp_seconds{")).then_some(())
    });

    fleet.ok(&format!("update {} --priority 1", held[0]));
    signal_machine(&fleet, "tokyo", Signal::SIGSTOP);
    held.push(eventually("the standby", || {
        fleet
            .command("submit --hold --key k -- true")
            .output()
            .ok()
            .filter(|it| it.status.success())
            .map(succeeded)
    }));
    signal_machine(&fleet, "tokyo", Signal::SIGCONT);
    restart_once_deposed(&mut fleet, "tokyo");
    fleet.start_all();
    assert_eq!(leader(&fleet), 1);
    assert!(fleet.operate("audit").contains("job.update"));
    held.push(fleet.submit("--hold", "true"));

    ["tokyo-standby", "nats-tokyo-standby", "tokyo", "nats-tokyo"]
        .iter()
        .for_each(|process| fleet.kill(process));
    set_topology(&fleet, &store, false);
    fleet.start_all();

    assert_eq!(held.iter().map(|id| id.trim()).collect::<Vec<_>>(), ["tokyo-2", "tokyo-3", "tokyo-4"]);
    assert!(held.iter().all(|id| fleet.status(id)["state"] == "pending"));
    // A write that was cut short leaves a file with `#` in its name, which is not an entry.
    assert_eq!(bash(&format!("cd {store}/tokyo; find . -path './log/v1/*' ! -name '*#*'")), "");
    fleet.write("finish", "");
    assert_eq!((fleet.wait(&running), fleet.attempts(&running).as_str()), (0, "tokyo succeeded"));
}

/// One machine's way to the S3 server. While it is cut, nothing passes and nothing is refused.
struct Cable {
    port: u16,
    is_cut: Arc<AtomicBool>,
}

impl Cable {
    fn to(server: u16) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let cable = Self { port: listener.local_addr().unwrap().port(), is_cut: Arc::default() };
        let is_cut = cable.is_cut.clone();
        thread::spawn(move || {
            for near in listener.incoming().flatten() {
                let Ok(far) = TcpStream::connect(("127.0.0.1", server)) else { continue };
                for (from, to) in [(near.try_clone().unwrap(), far.try_clone().unwrap()), (far, near)] {
                    let is_cut = is_cut.clone();
                    thread::spawn(move || Self::carry(from, to, &is_cut));
                }
            }
        });
        cable
    }

    fn carry(mut from: TcpStream, mut to: TcpStream, is_cut: &AtomicBool) -> io::Result<()> {
        let mut buffer = [0; 1 << 16];
        to.set_nodelay(true)?;
        while let Ok(bytes @ 1..) = io::Read::read(&mut from, &mut buffer) {
            while is_cut.load(Ordering::Relaxed) {
                thread::sleep(Duration::from_millis(20));
            }
            io::Write::write_all(&mut to, &buffer[..bytes])?;
        }
        to.shutdown(Shutdown::Write)
    }
}

fn start_all_through(fleet: &mut Deployed, cables: &[Cable; 2]) {
    for (machine, cable) in MACHINES.iter().zip(cables) {
        fleet.env.insert("AWS_ENDPOINT", format!("http://127.0.0.1:{}", cable.port));
        fleet.spawn(
            machine,
            &mut fleet.command(&format!("region --site fleet/sites/{machine} --dir state/{machine}")),
        );
    }
    fleet.start_all();
}

#[test]
#[ignore = "SKIPPED: needs SeaweedFS and the AWS CLI; run `make test-full`"]
fn on_s3_kills_freezes_and_cuts_of_the_leader_lose_no_job_and_last_under_15_seconds() {
    let faults = std::env::var("SUNWARD_FAILOVERS").map_or(5, |count| count.parse().unwrap());
    let mut fleet = Deployed::init(&topology("s3://jobs/shared", true), NO_PLANNER);
    let s3 = S3::start(&mut fleet);
    let cables = [(); 2].map(|()| Cable::to(s3.port));
    start_all_through(&mut fleet, &cables);
    let load = Load::start(&fleet, 3, Duration::from_millis(300));

    for fault in ["kill machine", "freeze machine", "cut", "kill process", "freeze process"]
        .into_iter()
        .cycle()
        .take(faults)
    {
        let index = leader(&fleet);
        let machine = MACHINES[index];
        load.first_taken_after(Instant::now());
        match fault {
            "kill machine" => {
                [machine, &format!("nats-{machine}")].iter().for_each(|process| fleet.kill(process))
            }
            "kill process" => fleet.kill(machine),
            "freeze machine" => signal_machine(&fleet, machine, Signal::SIGSTOP),
            "freeze process" => kill(fleet.pid(machine), Signal::SIGSTOP).unwrap(),
            _ => cables[index].is_cut.store(true, Ordering::Relaxed),
        }
        let broken_at = Instant::now();

        // An answer that was on its way does not count.
        let outage = eventually("a submit to be taken", || {
            load.acknowledged().iter().map(|submit| submit.at - broken_at).find(|after| after.as_secs() >= 1)
        });

        println!("{fault} {machine}: {outage:.1?}");
        assert!(outage < Duration::from_secs(15));
        if !fault.starts_with("kill") {
            signal_machine(&fleet, machine, Signal::SIGCONT);
            cables[index].is_cut.store(false, Ordering::Relaxed);
            restart_once_deposed(&mut fleet, machine);
        }
        start_all_through(&mut fleet, &cables);
        eventually("the other machine to lead", || (leader(&fleet) != index).then_some(()));
    }

    let submits = load.stop();
    eventually("every job to end", || {
        all_jobs(&fleet).iter().all(|job| job["terminal"] == true).then_some(())
    });
    let (jobs, ran) = (all_jobs(&fleet), ran_once(&fleet));
    assert!(jobs.iter().all(|job| job["state"] == "succeeded"));
    assert!(
        submits
            .iter()
            .all(|submit| ran.contains(&submit.id) && jobs.iter().any(|job| job["id"] == submit.id))
    );
    let audit = fleet.operate("audit");
    assert!(
        submits.iter().all(|submit| audit.contains(&format!("job.submit id={}\n", submit.id))),
        "{audit}"
    );
    println!("{} jobs were acknowledged", submits.len());
}
