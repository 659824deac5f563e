//! Builders for fleets, jobs and requests. They supply defaults for everything that a story does not mention.

use sunward_domain::demand::{ByUrgency, Quantiles};
use sunward_domain::{
    Checkpoints, Command, Digest, Duration, FileSet, JobId, JobSpec, JobState, Outcome, Owner,
};
use sunward_formats::document;
use sunward_protocol::agent::{Address, Market};
use sunward_protocol::api::{
    ApiError, Caller, Drain, EventPage, JobStatus, MigrateRequest, PriceRequest, Prospect, RegionPlan,
    RegionStatus, SubmitRequest,
};
use sunward_scheduler::region::{Request, Response};
use sunward_simulator::{Faults, OnSignal, Program, World};

/// The start of every story: midnight on a Monday, in the time zone of all its regions.
const START: &str = "2026-06-01T00:00:00Z";

pub fn time(text: &str) -> Duration {
    text.parse().unwrap()
}

pub fn name<T: std::str::FromStr<Err: std::fmt::Debug>>(text: &str) -> T {
    text.parse().unwrap()
}

pub fn node(region: &str, node: &str) -> Address {
    Address::Node(name(region), name(node))
}

pub fn operator() -> Caller {
    Caller::Operator(name("operator"))
}

#[derive(Default)]
pub struct Fleet {
    topology: String,
    policy: String,
    /// The forecast of a peak: a region, the hours after the start, and the GPUs that urgent jobs will ask
    /// for in each.
    rush: Option<(String, std::ops::Range<i64>, f32)>,
}

pub fn fleet() -> Fleet {
    Fleet::default()
}

impl Fleet {
    /// Adds a region that is in two jurisdictions: its own name, and `earth`.
    pub fn region(self, name: &str) -> Self {
        self.region_in(name, "earth")
    }

    pub fn region_in(mut self, name: &str, jurisdiction: &str) -> Self {
        self.topology += &format!(
            "[[region]]\nname = '{name}'\ntimezone = 'UTC'\njurisdictions = ['{name}', '{jurisdiction}']\n"
        );
        self
    }

    /// Adds a cluster of nodes with eight GPUs to the last region. `usd` is the price of a GPU-hour.
    pub fn cluster(mut self, name: &str, purchase: &str, nodes: u32, usd: f64) -> Self {
        self.topology += &format!(
            "[[region.cluster]]\nname = '{name}'\npurchase = '{purchase}'\ngpu_model = 'H100'\ngpus_per_node = 8\n\
             nodes = {nodes}\nusd_per_gpu_hour = {usd:?}\nboot = '1m'\n"
        );
        self
    }

    /// Adds a region with one owned cluster of the same name.
    pub fn site(self, name: &str, nodes: u32) -> Self {
        self.region(name).cluster(name, "owned", nodes, 0.0)
    }

    pub fn topology(mut self, toml: &str) -> Self {
        self.topology += &format!("{toml}\n");
        self
    }

    pub fn policy(mut self, toml: &str) -> Self {
        self.policy += &format!("{toml}\n");
        self
    }

    pub fn no_planner(self) -> Self {
        self.policy("planner.enabled = false")
    }

    pub fn forecast_rush(self, region: &str, hours: std::ops::Range<i64>, gpus: f32) -> Self {
        Self { rush: Some((region.into(), hours, gpus)), ..self }
    }

    pub fn start(self) -> Story {
        self.start_at(START)
    }

    pub fn start_at(self, start: &str) -> Story {
        let start: sunward_domain::Timestamp = name(start);
        let first_hour = start.millis() / Duration::hours(1).millis();
        let rush = self.rush.clone();
        let forecaster = move |region: &sunward_domain::RegionName,
                               request: &sunward_domain::demand::ForecastRequest| {
            let (_, hours, gpus) = rush.as_ref().filter(|(busy, ..)| busy == region.as_str())?;
            let coming = (request.first..).take(request.step.horizon());
            let coming = coming.map(|number| number / request.step.per_hour() as i64 - first_hour);
            let urgent = coming
                .map(|hour| Quantiles::certain(if hours.contains(&hour) { *gpus } else { 0.0 }))
                .collect();
            Some(request.answer(ByUrgency { urgent, flexible: Vec::new() }))
        };
        let policy = format!("timing.heartbeat = '5s'\ntiming.plan_every = '10s'\n{}", self.policy);
        let policy = document::from_toml(&policy).unwrap();
        let topology = document::from_toml(&self.topology).unwrap();
        let mut world = World::new(topology, policy, start, Box::new(forecaster));
        crate::effects::start_hashing_if_asked(&mut world);
        Story { world, label: std::thread::current().name().unwrap_or_default().to_owned() }
    }
}

#[derive(Clone)]
pub struct Job {
    pub spec: JobSpec,
    pub program: Program,
    pub key: Option<String>,
    owner: Owner,
}

/// A job on one GPU that saves when it is signalled, with `work` to do. `yaml` overrides the fields of its job file.
pub fn job(work: &str, yaml: &str) -> Job {
    let spec = document::from_yaml::<JobSpec>(&format!("{{{yaml}}}")).unwrap();
    let resumable = !yaml.contains("resumable") || spec.resumable;
    let program = Program {
        work: time(work),
        on_signal: OnSignal::Saves(time("10s")),
        restore: time("10s"),
        saves_every: None,
        saves_unannounced: false,
        checkpoint_bytes: 1_000_000_000,
        failure: None,
    };
    Job {
        spec: JobSpec {
            command: Command(vec!["train".into()]),
            resumable,
            checkpoints: Checkpoints::Explicit,
            ..spec
        },
        program,
        key: None,
        owner: Owner { team: name("vision"), user: name("user") },
    }
}

impl Job {
    /// Sets the job's owner, given as `team` or `team.user`.
    pub fn by(self, who: &str) -> Self {
        let (team, user) = who.split_once('.').unwrap_or((who, "user"));
        Self { owner: Owner { team: name(team), user: name(user) }, ..self }
    }

    pub fn saving_every(mut self, work: &str) -> Self {
        self.program.saves_every = Some(time(work));
        self
    }

    /// Makes the job an ordinary script, which saves after each `saves_every` of work without announcing it,
    /// and dies of the signal.
    pub fn ordinary(mut self, saves_every: &str) -> Self {
        self.spec.checkpoints = Checkpoints::Auto;
        self.program = Program { on_signal: OnSignal::Dies, saves_unannounced: true, ..self.program };
        self.saving_every(saves_every)
    }

    pub fn ignoring_the_signal(mut self) -> Self {
        self.program.on_signal = OnSignal::Ignores;
        self
    }

    pub fn failing(mut self, rank: u16, code: i32) -> Self {
        self.program.failure = Some((rank, code));
        self
    }

    pub fn with_data_gb(mut self, gb: u64) -> Self {
        self.spec.inputs = Some(FileSet { root: Digest([1; 32]), bytes: gb * 1_000_000_000 }.into());
        self
    }
}

pub struct Story {
    pub world: World,
    /// The name under which the hash of the story's effects is written.
    pub label: String,
}

impl Drop for Story {
    fn drop(&mut self) {
        crate::effects::write_hash(&self.label, &self.world);
    }
}

impl Story {
    pub fn try_submit(&mut self, home: &str, job: Job) -> Result<JobId, ApiError> {
        let id = self.world.submit(
            &name(home),
            &Caller::Member(job.owner),
            SubmitRequest { key: job.key, job: job.spec },
            job.program,
        );
        self.pass("0s");
        id
    }

    pub fn submit(&mut self, home: &str, job: Job) -> JobId {
        self.try_submit(home, job).unwrap()
    }

    /// Advances virtual time.
    pub fn pass(&mut self, duration: &str) {
        self.world.run_for(time(duration));
        self.world.check_invariants();
    }

    pub fn ask(&mut self, id: &JobId, request: impl Fn() -> Request) -> Result<Response, ApiError> {
        self.world.request(&id.home, &operator(), request)
    }

    pub fn cancel(&mut self, id: &JobId) {
        self.ask(id, || Request::Cancel(id.clone())).unwrap();
    }

    pub fn try_migrate(&mut self, id: &JobId, to: &str) -> Result<(), ApiError> {
        self.ask(id, || Request::Migrate(MigrateRequest { id: id.clone(), to: name(to) })).map(drop)
    }

    pub fn migrate(&mut self, id: &JobId, to: &str) {
        self.try_migrate(id, to).unwrap();
    }

    pub fn status(&mut self, id: &JobId) -> JobStatus {
        match self.ask(id, || Request::Status(id.clone())).unwrap() {
            Response::Status(status) => *status,
            other => panic!("{other:?}"),
        }
    }

    pub fn state(&mut self, id: &JobId) -> JobState {
        self.status(id).summary.state
    }

    /// Each attempt's cluster and outcome, as `tokyo migrated, oslo running`.
    pub fn attempts(&mut self, id: &JobId) -> String {
        let outcome =
            |outcome: Option<Outcome>| outcome.map_or("running".into(), |outcome| outcome.to_string());
        let attempts = self.status(id).attempts.into_iter();
        attempts
            .map(|attempt| format!("{} {}", attempt.cluster, outcome(attempt.outcome)))
            .collect::<Vec<_>>()
            .join(", ")
    }

    /// The job's reasons for waiting and its history, as structured data.
    pub fn explain(&mut self, id: &JobId) -> (Vec<serde_json::Value>, Vec<serde_json::Value>) {
        let Response::Explanation(explanation, _) = self.ask(id, || Request::Explain(id.clone())).unwrap()
        else {
            panic!()
        };
        let details = |reasons: Vec<sunward_protocol::api::Reason>| {
            reasons.into_iter().map(|reason| reason.detail).collect()
        };
        (details(explanation.waits), details(explanation.history))
    }

    /// The holder's assessment of whether and when it could run the job.
    pub fn prospect(&mut self, id: &JobId) -> Prospect {
        let Response::Explanation(_, Some(request)) = self.ask(id, || Request::Explain(id.clone())).unwrap()
        else {
            panic!()
        };
        let Response::Prospect(prospect) =
            self.ask(id, || Request::Prospect(id.clone(), request.clone())).unwrap()
        else {
            panic!()
        };
        prospect
    }

    pub fn try_update(&mut self, id: &JobId, fields: &str) -> Result<(), ApiError> {
        let request = format!(r#"{{"id": "{id}", {fields}}}"#);
        let updated = self.ask(id, || Request::Update(document::from_json(request.as_bytes()).unwrap()));
        self.pass("0s");
        updated.map(drop)
    }

    pub fn update(&mut self, id: &JobId, fields: &str) {
        self.try_update(id, fields).unwrap();
    }

    pub fn hold(&mut self, id: &JobId, is_held: bool) {
        self.update(id, &format!(r#""hold": {is_held}"#));
    }

    /// Sends an operator's request to region `a`, and lets its immediate consequences happen.
    pub fn operate(&mut self, request: impl Fn() -> Request) -> Result<Response, ApiError> {
        let response = self.world.request(&name("a"), &operator(), request);
        self.pass("0s");
        response
    }

    pub fn try_declare_lost(&mut self, at: &str, region: &str) -> Result<(), ApiError> {
        self.world.request(&name(at), &operator(), || Request::DeclareLost(name(region))).map(drop)
    }

    pub fn drain(&mut self, place: &str, force: bool) {
        self.operate(|| Request::Drain(Drain { place: name(place), force })).unwrap();
    }

    pub fn undrain(&mut self, place: &str) {
        self.operate(|| Request::Undrain(Drain { place: name(place), force: false })).unwrap();
    }

    pub fn overview(&mut self, region: &str) -> RegionStatus {
        let Ok(Response::Overview(overview)) =
            self.world.request(&name(region), &operator(), || Request::Overview)
        else {
            panic!()
        };
        overview
    }

    pub fn plan(&mut self, region: &str) -> RegionPlan {
        let Ok(Response::Plan(plan)) =
            self.world.request(&name(region), &operator(), || Request::Plan { with_hours: true })
        else {
            panic!()
        };
        plan
    }

    /// The region's events, as a member of `team` sees them.
    pub fn events(&mut self, region: &str, team: &str, from: Option<u64>) -> EventPage {
        let caller = Caller::Member(Owner { team: name(team), user: name("user") });
        let Ok(Response::Events(page)) = self.world.request(&name(region), &caller, || Request::Events(from))
        else {
            panic!()
        };
        page
    }

    pub fn set_planner(&mut self, region: &str, mode: &str) {
        self.world.request(&name(region), &operator(), || Request::Mode(name(mode))).unwrap();
    }

    /// Overrides a cluster's price or supply. With both `None`, it removes the override.
    pub fn set_price(&mut self, cluster: &str, usd_per_gpu_hour: Option<f64>, nodes: Option<u32>) {
        self.operate(|| {
            Request::Price(PriceRequest {
                cluster: name(cluster),
                usd_per_gpu_hour,
                nodes,
                reset: usd_per_gpu_hour.is_none() && nodes.is_none(),
            })
        })
        .unwrap();
    }

    /// The details of the job's first reason for waiting that is of this `kind`.
    pub fn wait(&mut self, id: &JobId, kind: &str) -> serde_json::Value {
        let waits = self.explain(id).0;
        waits.iter().find(|why| why["kind"] == kind).unwrap_or_else(|| panic!("{waits:?}")).clone()
    }

    pub fn isolate(&mut self, actor: Address) {
        self.world.set_faults(Faults { isolated: vec![actor], ..Faults::default() });
    }

    pub fn cut_hub(&mut self) {
        self.world.set_faults(Faults { hub_is_down: true, ..Faults::default() });
    }

    /// Sets a rented cluster's supply and price.
    pub fn offer(&mut self, cluster: &str, nodes: u32, usd_per_gpu_hour: f64) {
        self.world.schedule_market(self.world.now(), name(cluster), Market { nodes, usd_per_gpu_hour });
        self.pass("0s");
    }
}
