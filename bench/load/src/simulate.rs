//! Measures the wall-clock time of a simulation, and of each scheduling round and plan within it.

use std::cell::RefCell;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::Instant;

use anyhow::Context;
use serde_json::{Value, json};
use sunward_domain::{Duration, Gpus, Policy};
use sunward_protocol::agent::{Address, Message};
use sunward_simulator::{ForecastMode, Replay, Scenario, TraceEvent};

use crate::{quantile_ms, scaled};

/// The simulated warm-up time, during which the whole fleet's initial jobs arrive. It counts towards the
/// total time, but not towards the step timings. GPU use is sampled at the same interval.
const WARM_UP: Duration = Duration::minutes(10);

#[derive(clap::Args)]
pub struct Options {
    /// The scenario from which jobs are sampled [default: the built-in one]
    scenario: Option<PathBuf>,
    #[arg(long)]
    gpus: u32,
    /// The number of jobs that are queued in each region at the start
    #[arg(long, default_value_t = 0)]
    backlog: usize,
    #[arg(long, value_parser = 1..=24)]
    hours: i64,
}

#[derive(Default)]
struct Stopwatch {
    began: Option<Instant>,
    rounds: Vec<std::time::Duration>,
    plans: Vec<std::time::Duration>,
    hub_bytes: usize,
}

impl Stopwatch {
    fn observe(&mut self, event: TraceEvent) {
        match event {
            TraceEvent::Delivered { message: message @ (Message::Peer(_) | Message::Plan(_)), .. } => {
                self.count_bytes(message)
            }
            TraceEvent::Delivered { message: message @ Message::Report(_), .. } => {
                self.count_bytes(message);
                self.began = Some(Instant::now());
            }
            TraceEvent::Delivered { message: Message::ClusterOrders(frame), .. }
                if frame.upto > frame.after =>
            {
                self.began = Some(Instant::now())
            }
            TraceEvent::Handled(actor) => {
                let times = if *actor == Address::Global { &mut self.plans } else { &mut self.rounds };
                times.extend(self.began.take().map(|began| began.elapsed()));
            }
            _ => {}
        }
    }

    fn count_bytes(&mut self, message: &Message) {
        self.hub_bytes += serde_json::to_vec(message).expect("a message is plain data").len();
    }
}

pub fn run(options: &Options) -> anyhow::Result<Value> {
    let small = options.scenario.as_deref().map_or_else(|| Ok(Scenario::generated(1)), Scenario::load)?;
    let scenario = scaled::scenario(&small, options.gpus, options.backlog)?;
    let began = Instant::now();
    let end = scenario.start + Duration::hours(options.hours);
    let mut replay = Replay::new(&scenario, &Policy::default(), ForecastMode::None);
    replay.run_until(scenario.start + WARM_UP)?;

    let stopwatch = Rc::new(RefCell::new(Stopwatch::default()));
    let mut gpus_in_use = Vec::new();
    let watcher = stopwatch.clone();
    replay.world.observe(Box::new(move |_, event| watcher.borrow_mut().observe(event)));
    while replay.world.now() < end {
        replay.run_until(replay.world.now() + WARM_UP)?;
        let jobs = scenario.topology.regions.iter().flat_map(|region| {
            let jobs = replay.world.stored(&region.name).jobs.values().map(|record| &record.job);
            jobs.filter(|job| job.progress.holder == region.name && job.progress.live().is_some())
        });
        gpus_in_use.push(jobs.map(|job| job.shape().total_gpus()).sum::<Gpus>().as_f64());
    }

    let gpus: Gpus = scenario.topology.regions.iter().map(|region| region.paid_gpus()).sum();
    let Stopwatch { mut rounds, mut plans, hub_bytes, .. } = stopwatch.take();
    Ok(json!({
        "seconds": began.elapsed().as_secs_f64(),
        "jobs": scenario.jobs.partition_point(|job| job.submit <= end),
        "load": gpus_in_use.iter().sum::<f64>() / gpus_in_use.len() as f64 / gpus.as_f64(),
        "peak_mib": peak_mib()?,
        "round_p99_ms": quantile_ms(&mut rounds, 0.99),
        "round_longest_ms": quantile_ms(&mut rounds, 1.0),
        "plan_longest_ms": quantile_ms(&mut plans, 1.0),
        "hub_bytes": hub_bytes,
    }))
}

fn peak_mib() -> anyhow::Result<f64> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).context("/proc has no VmHWM")?;
    Ok(line.trim_end_matches("kB").trim().parse::<f64>()? / 1024.0)
}
