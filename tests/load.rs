//! A steady stream of short jobs, for tests that break a region under load.

use std::collections::BTreeSet;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crate::fleet::*;

/// A submit that was acknowledged.
#[derive(Clone)]
pub struct Acknowledged {
    pub id: String,
    pub began: Instant,
    pub at: Instant,
}

pub struct Load {
    is_over: Arc<AtomicBool>,
    acknowledged: Arc<Mutex<Vec<Acknowledged>>>,
    submitters: Vec<JoinHandle<()>>,
}

impl Load {
    /// Starts to submit jobs to Tokyo, each of which adds its id to the file `ran`.
    pub fn start(fleet: &Fleet, submitters: usize, pause: Duration) -> Self {
        let mut load = Self { is_over: Arc::default(), acknowledged: Arc::default(), submitters: Vec::new() };
        bash(&format!("install -m 666 /dev/null {}", fleet.path("ran").display()));
        for _ in 0..submitters {
            let mut submit: Command = fleet.command("submit --regions tokyo --gpus 1 -- sh -c");
            submit.arg(format!("echo $SUNWARD_JOB_ID >> {}", fleet.path("ran").display()));
            let (is_over, acknowledged) = (load.is_over.clone(), load.acknowledged.clone());
            load.submitters.push(thread::spawn(move || {
                while !is_over.load(Ordering::Relaxed) {
                    let began = Instant::now();
                    let output = submit.output().unwrap();
                    if output.status.success() {
                        let id = text(&output.stdout).trim().into();
                        acknowledged.lock().unwrap().push(Acknowledged { id, began, at: Instant::now() });
                    }
                    thread::sleep(pause);
                }
            }));
        }
        load
    }

    pub fn acknowledged(&self) -> Vec<Acknowledged> {
        self.acknowledged.lock().unwrap().clone()
    }

    /// Waits for a submit that began after `time` to be acknowledged, and returns when that was.
    pub fn first_taken_after(&self, time: Instant) -> Instant {
        eventually("a submit to be taken", || {
            self.acknowledged().iter().find(|submit| submit.began > time).map(|submit| submit.at)
        })
    }

    pub fn stop(mut self) -> Vec<Acknowledged> {
        self.is_over.store(true, Ordering::Relaxed);
        self.submitters.drain(..).for_each(|submitter| submitter.join().unwrap());
        self.acknowledged()
    }
}

impl Drop for Load {
    fn drop(&mut self) {
        self.is_over.store(true, Ordering::Relaxed);
    }
}

/// The ids of the jobs that have run. It fails if one has run twice.
#[track_caller]
pub fn ran_once(fleet: &Fleet) -> BTreeSet<String> {
    let mut ids = BTreeSet::new();
    fleet.read("ran").lines().for_each(|id| assert!(ids.insert(id.to_owned()), "{id} ran twice"));
    ids
}

/// Every job that Tokyo has, as `sunward list --json` gives it.
pub fn all_jobs(fleet: &Fleet) -> Vec<serde_json::Value> {
    json(&fleet.ok("list --all --json")).as_array().unwrap().clone()
}
