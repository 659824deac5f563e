//! Builders for the tests of the region's parts.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use sunward_domain::demand::ByUrgency;
use sunward_domain::{Duration, Job, JobId, Owner, Policy, SchedulingRequest, Slot, Timestamp, Topology};
use sunward_protocol::agent::{Hardware, Market};

use super::env::{ClusterId, Env};
use super::interface::{Counters, SpendHistory};
use super::interface::{FinishedJobs, JobRange, JobRecord, Order};
use super::outbox::Outbox;
use super::rules::terms::QueueTerms;
use super::state::{
    Billing, Capacity, Chargeback, Demand, Estimates, Jobs, Leases, QueueEntry, QueueKey, SubQueue,
};

use sunward_formats::document;

/// The region `home` has two owned nodes and up to four spot nodes, of eight GPUs each. Its peer `away` has
/// none.
const TOPOLOGY: &str = "
    [[region]]
    name = 'home'
    timezone = 'UTC'
    cluster = [
        { name = 'owned', purchase = 'owned', gpu_model = 'H100', gpus_per_node = 8, nodes = 2 },
        { name = 'spot', purchase = 'spot', gpu_model = 'H100', gpus_per_node = 8, nodes = 4, usd_per_gpu_hour = 1.0, boot = '2m' },
    ]
    [[region]]
    name = 'away'
    timezone = 'UTC'
";

pub fn name<T: std::str::FromStr<Err: std::fmt::Debug>>(text: &str) -> T {
    text.parse().unwrap()
}

pub fn duration(text: &str) -> Duration {
    name(text)
}

/// The time that is this long after the start of a test.
pub fn at(after: &str) -> Timestamp {
    name::<Timestamp>("2026-06-01T00:00:00Z") + duration(after)
}

pub fn env(policy: &str) -> Env {
    env_of(TOPOLOGY, policy)
}

/// Like [`env`], but the cluster `spot` is rented on demand.
pub fn env_on_demand(policy: &str) -> Env {
    env_of(&TOPOLOGY.replace("purchase = 'spot'", "purchase = 'on-demand'"), policy)
}

fn env_of(topology: &str, policy: &str) -> Env {
    let topology: Topology = document::from_toml(topology).unwrap();
    let policy: Policy = document::from_toml(policy).unwrap();
    Env::new(name("home"), topology.into(), policy.into(), at("0s"))
}

pub fn owned(env: &Env) -> ClusterId {
    env.cluster_named(&name("owned")).unwrap()
}

pub fn spot(env: &Env) -> ClusterId {
    env.cluster_named(&name("spot")).unwrap()
}

pub fn outbox() -> Outbox {
    Outbox::new(&env(""), Counters::default())
}

pub fn estimates() -> Estimates {
    Estimates::new(Demand::new(BTreeMap::new(), ByUrgency::default(), at("0s")))
}

pub fn job_id(serial: u64) -> JobId {
    JobId { home: name("home"), serial, task: None }
}

/// A job of the team `vision`. `yaml` has fields of its job file.
pub fn job(env: &Env, serial: u64, yaml: &str) -> Job {
    let spec = document::from_yaml(&format!("{{{yaml}}}")).unwrap();
    Job::new(job_id(serial), Owner { team: name("vision"), user: name("user") }, spec, &env.policy, env.now)
}

pub fn of_team(team: &str, mut job: Job) -> Job {
    job.owner.team = name(team);
    job
}

pub fn request(env: &Env, job: &Job) -> SchedulingRequest {
    QueueTerms::new(env, &estimates(), job, env.now).request
}

pub fn entry(env: &Env, job: &Job) -> QueueEntry {
    let request = request(env, job);
    let sub_queue = SubQueue {
        tier: Reverse((request.priority, false)),
        account: job.account(),
        class: job.spec.class,
        clusters: vec![owned(env)],
        is_running: false,
    };
    QueueEntry {
        request: request.into(),
        sub_queue: sub_queue.into(),
        key: QueueKey { own_priority: Reverse(0), start_by: env.now, job: job.id.clone() },
        ticket: job.id.serial,
        may_preempt: true,
        refusals: BTreeMap::new(),
        renting_in: None,
        is_unsupplied: false,
    }
}

/// Capacity in which both owned nodes are up and idle.
pub fn capacity(env: &Env) -> Capacity {
    let mut capacity = Capacity::new(env, 1, Default::default());
    for node in ["owned-0", "owned-1"] {
        capacity.open_node(owned(env), &name(node), &Hardware { gpus: 8, ..Hardware::default() });
    }
    capacity.count_shared_gpus(env, owned(env));
    capacity
}

/// Leases in which the spot market offers `nodes` nodes, and none is leased.
pub fn leases(env: &Env, nodes: u32) -> Leases {
    let mut leases = Leases::new(env, BTreeMap::new(), BTreeMap::new());
    leases[spot(env)].market_mut().set_reported(Some(Market { nodes, usd_per_gpu_hour: 1.0 }));
    leases
}

pub fn billing(env: &Env) -> Billing {
    Billing::new(env, SpendHistory::default(), Chargeback::new(BTreeMap::new(), env.now, env.now))
}

pub fn jobs_with(env: &Env, job: &Job) -> Jobs {
    let mut jobs = no_jobs(env);
    jobs.put(&env.policy, job.clone(), None);
    jobs
}

/// Gives the job a claim on the first GPUs of an owned node.
pub fn claim(env: &Env, capacity: &mut Capacity, job: &Job, node: u64) {
    let gpus = (0..job.shape().gpus.devices() as u16).collect();
    let slot = Slot { node: env.cluster(owned(env)).name.node(node), gpus };
    capacity.claim(env, owned(env), &job.id, &request(env, job), [slot].into());
}

pub fn no_jobs(env: &Env) -> Jobs {
    struct EmptyDisk;

    impl FinishedJobs for EmptyDisk {
        fn jobs(&self, _: JobRange, _: Order) -> Box<dyn Iterator<Item = Box<JobRecord>>> {
            Box::new(std::iter::empty())
        }

        fn serials_with_key(&self, _: u64) -> Vec<u64> {
            Vec::new()
        }
    }

    Jobs::new(env.name.clone(), Box::new(EmptyDisk))
}
