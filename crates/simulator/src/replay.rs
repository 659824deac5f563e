//! Plays a scenario through the world until every job has finished.

use std::collections::BTreeMap;

use sunward_domain::demand::{ByUrgency, DemandClock, Forecast, ForecastRequest, Part, Quantiles, Step};
use sunward_domain::policy::Timing;
use sunward_domain::{
    Checkpoints, Class, Command, Deadline, Digest, Duration, FileSet, GpuRequest, JobId, JobSpec, NodeRange,
    Owner, Policy, RegionName, Timestamp, Topology,
};
use sunward_formats::jobs::JobRow;
use sunward_protocol::api::{ApiError, Caller, SubmitRequest};

use crate::ledger::AttemptEnd;
use crate::{Forecaster, Ledger, OnSignal, Program, Scenario, World};

/// A replay is stuck if no job finishes for this long plus the longest job's run time. Time before the
/// scenario's end does not count.
const STALL_LIMIT: Duration = Duration::hours(24 * 30);
const SHORTEST_ROUND: Duration = Duration::minutes(1);
/// The number of different lengths that [`round_for`] chooses from, one second apart.
const ROUND_LENGTHS: u64 = 10;

/// The source of the demand forecasts that the planner gets in a replay.
pub enum ForecastMode {
    /// Each region's average demand so far, for every future step.
    None,
    /// A forecaster that learns from past demand, as in production.
    Learned(Forecaster),
    /// The scenario's true arrivals. This is the only mode that uses knowledge of the future.
    Oracle,
}

#[derive(Debug, thiserror::Error)]
pub enum ReplayError {
    #[error("job {job:?} was refused: {error}")]
    Refused { job: String, error: ApiError },
    #[error(
        "{unfinished} jobs never finished, {first:?} among them; the market may never offer the nodes they need"
    )]
    Stuck { unfinished: usize, first: String },
}

/// The length of a planning round for a seed. One second more or less changes many later decisions, so
/// comparing seeds shows how much of a difference between two runs is chance.
pub fn round_for(seed: u64) -> Duration {
    SHORTEST_ROUND + Duration::seconds((seed.wrapping_sub(1) % ROUND_LENGTHS) as i64)
}

/// A replay in progress.
pub struct Replay<'a> {
    pub world: World,
    scenario: &'a Scenario,
    policy: Policy,
    /// The scenario's own name for each job that has been submitted so far.
    names: BTreeMap<JobId, String>,
}

impl<'a> Replay<'a> {
    pub fn new(scenario: &'a Scenario, policy: &Policy, forecast: ForecastMode) -> Self {
        let policy = fit_to(scenario, policy.clone());
        let forecaster: Forecaster = match forecast {
            ForecastMode::None => Box::new(|_, request| Some(flat_average(request))),
            ForecastMode::Learned(forecaster) => forecaster,
            ForecastMode::Oracle => oracle(scenario, &policy),
        };
        let mut world = World::new(
            with_hub_in_every_jurisdiction(&scenario.topology),
            policy.clone(),
            scenario.start,
            forecaster,
        );
        world.set_market_view(scenario.market_view);
        for region in &scenario.topology.regions {
            world.import_history(&region.name, scenario.history_of(&region.name));
        }
        scenario.carbon.iter().for_each(|(region, intensity)| world.set_carbon(region, intensity.clone()));
        scenario
            .market
            .iter()
            .for_each(|row| world.schedule_market(row.time, row.cluster.clone(), row.market));
        Self { world, scenario, policy, names: BTreeMap::new() }
    }

    pub fn run_until(&mut self, end: Timestamp) -> Result<(), ReplayError> {
        while let Some(job) = self.scenario.jobs.get(self.names.len()).filter(|job| job.submit <= end) {
            self.world.run_until(job.submit);
            // Teams that the policy does not list are merged into one, so that no fair share applies between
            // them.
            let team = self
                .policy
                .team(&job.team)
                .map_or_else(|| "others".parse().expect("a valid name"), |team| team.name.clone());
            let caller = Caller::Member(Owner { team, user: "user".parse().expect("a valid name") });
            let request = SubmitRequest { key: None, job: spec_of(job, self.names.len() as u64) };
            let id = self.world.submit(&job.region, &caller, request, program_of(job, self.scenario));
            self.names.insert(
                id.map_err(|error| ReplayError::Refused { job: job.id.clone(), error })?,
                job.id.clone(),
            );
        }
        self.world.run_until(end);
        Ok(())
    }

    fn into_stuck(mut self) -> ReplayError {
        let completed =
            self.world.ledger().attempts.iter().filter(|row| row.outcome == AttemptEnd::Completed);
        completed.for_each(|row| drop(self.names.remove(&row.job)));
        ReplayError::Stuck {
            unfinished: self.names.len(),
            first: self.names.into_values().next().unwrap_or_default(),
        }
    }
}

/// Replays a scenario until every job has finished and every lease has ended. `on_progress` receives the
/// number of finished jobs after each simulated hour.
pub fn replay(
    scenario: &Scenario,
    policy: &Policy,
    forecast: ForecastMode,
    mut on_progress: impl FnMut(usize),
) -> Result<Ledger, ReplayError> {
    let mut replay = Replay::new(scenario, policy, forecast);
    let mut last_completed = 0;
    let mut last_progress_at = scenario.end;
    while replay.world.completed() < scenario.jobs.len() || replay.world.leased_nodes() > 0 {
        replay.run_until(replay.world.now() + Duration::hours(1))?;
        let completed = replay.world.completed();
        let now = replay.world.now();
        on_progress(completed);
        if completed > last_completed {
            last_completed = completed;
            last_progress_at = now.max(scenario.end);
        } else if now > last_progress_at + STALL_LIMIT + longest_runtime(scenario) {
            return Err(replay.into_stuck());
        }
    }
    replay.world.check_invariants();
    Ok(Ledger { names: replay.names, ..replay.world.into_ledger() })
}

fn longest_runtime(scenario: &Scenario) -> Duration {
    scenario.jobs.iter().map(|job| job.runtime).max().unwrap_or_default()
}

/// Adapts a policy to the scenario's checkpoint times and wait target. Heartbeats become rare, because a
/// replay's network never fails and frequent heartbeats would take nearly all of the running time.
fn fit_to(scenario: &Scenario, mut policy: Policy) -> Policy {
    policy.jobs.save = scenario.checkpoint.save;
    policy.jobs.restore = scenario.checkpoint.restore;
    policy.jobs.checkpoint_every = scenario.checkpoint.every;
    policy.jobs.grace = policy.jobs.grace.max(scenario.checkpoint.save);
    policy.classes.entry(Class::Development).or_default().max_wait.get_or_insert(scenario.development_wait);
    // Every job of a scenario ends after its run time, so even an inference job must not be restarted.
    policy.classes.entry(Class::Inference).or_default().restarts = Some(false);
    policy.planner.hour = Duration::hours(1);
    policy.timing = Timing {
        heartbeat: Duration::hours(6),
        node_timeout: Duration::hours(24),
        plan_every: policy.timing.plan_every.max(SHORTEST_ROUND),
        ..policy.timing
    };
    policy
}

/// Puts the hub in every jurisdiction. A scenario's links are direct, so the hub must not restrict any move.
fn with_hub_in_every_jurisdiction(topology: &Topology) -> Topology {
    let mut topology = topology.clone();
    topology.hub.jurisdictions =
        topology.regions.iter().flat_map(|region| region.jurisdictions.clone()).collect();
    topology
}

/// The job file for a scenario's job. `index` makes the digest of its inputs unique.
fn spec_of(job: &JobRow, index: u64) -> JobSpec {
    let mut root = [0xda; 32];
    root[..8].copy_from_slice(&index.to_le_bytes());
    JobSpec {
        command: Command(vec!["job".into()]),
        gpus: GpuRequest { amount: job.gpus_per_node, models: None },
        nodes: NodeRange::exactly(job.nodes),
        class: job.class,
        time: Some(job.time_limit.max(Duration::seconds(1))),
        deadline: job.deadline.map(|deadline| Deadline::At(deadline.max(job.submit))),
        resumable: job.class != Class::Development,
        checkpoints: Checkpoints::Explicit,
        residency: job.residency.clone(),
        inputs: (job.data_bytes > 0).then(|| FileSet { root: Digest(root), bytes: job.data_bytes }.into()),
        ..JobSpec::default()
    }
}

fn program_of(job: &JobRow, scenario: &Scenario) -> Program {
    Program {
        work: job.runtime,
        on_signal: OnSignal::Saves(scenario.checkpoint.save),
        restore: scenario.checkpoint.restore,
        saves_every: (job.class != Class::Development).then_some(scenario.checkpoint.every),
        saves_unannounced: false,
        checkpoint_bytes: job.checkpoint_bytes,
        failure: None,
    }
}

fn flat_average(request: &ForecastRequest) -> Forecast {
    let mean = |steps: &Vec<f32>| steps.iter().sum::<f32>() / steps.len().max(1) as f32;
    request.answer(request.history.map(|steps| vec![Quantiles::certain(mean(steps)); request.step.horizon()]))
}

fn oracle(scenario: &Scenario, policy: &Policy) -> Forecaster {
    let clock = DemandClock { hour: policy.planner.hour };
    let mut truth: BTreeMap<(RegionName, Part, Step, i64), f32> = BTreeMap::new();
    for job in &scenario.jobs {
        for step in [Step::Hour, Step::FiveMinutes] {
            let key = (job.region.clone(), policy.part_of(job.class), step, clock.step_at(step, job.submit));
            *truth.entry(key).or_default() += job.gpus().as_f64() as f32;
        }
    }
    Box::new(move |region, request| {
        let gpus = |part, number| truth.get(&(region.clone(), part, request.step, number)).copied();
        let steps = || (request.first..).take(request.step.horizon());
        Some(request.answer(ByUrgency::from_fn(|part| {
            steps().map(|number| Quantiles::certain(gpus(part, number).unwrap_or_default())).collect()
        })))
    })
}
