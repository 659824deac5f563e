//! A whole fleet in one thread: the machines, and stand-ins for all that they touch.

mod agenda;
mod crashes;
mod effects_hash;
mod faults;
mod feeding;
mod programs;
mod providers;
mod sightings;
mod stores;

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::Arc;

use sunward_domain::carbon::Intensity;
use sunward_domain::demand::{Forecast, ForecastRequest, PastJob};
use sunward_domain::{
    AttemptId, ClusterName, Duration, JobId, NodeName, Policy, RegionName, Timestamp, Topology,
};
use sunward_protocol::agent::{Address, Hardware, Message};
use sunward_protocol::api::{ApiError, Caller, ErrorCode, SubmitRequest};
use sunward_scheduler::global::Global;
use sunward_scheduler::region::{self, Request, Response};
use sunward_scheduler::{Input, cluster, node};

use self::agenda::{Agenda, Happening};
use self::crashes::Mishaps;
use self::effects_hash::EffectsHash;
use self::faults::Network;
use self::programs::Process;
use self::providers::Provider;
use self::sightings::Onlooker;
use self::stores::Stores;
use crate::Ledger;

pub use self::crashes::{Backup, Crash};
pub use self::faults::Faults;
pub use self::programs::{OnSignal, Program};
pub use self::sightings::{Sighting, Watcher};

/// Answers one region's request for a forecast, or has none to give.
pub type Forecaster = Box<dyn FnMut(&RegionName, &ForecastRequest) -> Option<Forecast>>;

pub struct World {
    topology: Arc<Topology>,
    policy: Arc<Policy>,
    now: Timestamp,
    hosts: HashMap<Address, Host>,
    /// Inputs that arrive at this very instant.
    inbox: VecDeque<Delivery>,
    /// Hosts whose wish to be woken may have changed.
    stirred: Vec<Address>,
    agenda: Agenda,
    network: Network,
    mishaps: Mishaps,
    onlooker: Onlooker,
    /// `None` unless asked for, since hashing takes longer than simulating.
    effects_hash: Option<EffectsHash>,
    /// Some node has had to wait for its region's store, so the agenda may hold work of its.
    has_waiting_work: bool,
    programs: HashMap<JobId, Program>,
    processes: BTreeMap<AttemptId, Process>,
    /// When the supervisor of each exclusive rank kills it.
    permits: BTreeMap<(AttemptId, Address), Timestamp>,
    providers: BTreeMap<ClusterName, Provider>,
    stores: Stores,
    forecaster: Forecaster,
    reply: Option<Result<Response, ApiError>>,
    ledger: Ledger,
    completed: usize,
    checkpoints_wanted: usize,
}

struct Host {
    actor: Actor,
    wants_wake: Option<Timestamp>,
    scheduled_wake: Option<Timestamp>,
}

/// A machine and its disk.
enum Actor {
    Global(Vec<Global>),
    Region(Box<region::Region>, Box<region::Stored>),
    Cluster(Box<cluster::Cluster>),
    Node(Box<node::Node>, node::Stored, ClusterName),
}

enum Delivery {
    Tick(Address),
    Message { from: Address, to: Address, message: Message },
    Region(RegionName, region::Event),
    Cluster(Address, cluster::Event),
    Node(Address, AttemptId, node::News),
}

impl World {
    pub fn new(topology: Topology, policy: Policy, start: Timestamp, forecaster: Forecaster) -> Self {
        let mut world = Self {
            providers: Provider::for_each_rented(&topology),
            topology: topology.into(),
            policy: policy.into(),
            now: start,
            hosts: HashMap::new(),
            inbox: VecDeque::new(),
            stirred: Vec::new(),
            agenda: Agenda::default(),
            network: Network::default(),
            mishaps: Mishaps::default(),
            onlooker: Onlooker::default(),
            effects_hash: None,
            has_waiting_work: false,
            programs: HashMap::new(),
            processes: BTreeMap::new(),
            permits: BTreeMap::new(),
            stores: Stores::default(),
            forecaster,
            reply: None,
            ledger: Ledger::default(),
            completed: 0,
            checkpoints_wanted: 0,
        };
        world.restart_global();
        for region in &world.topology.clone().regions {
            world.restart_region(&region.name);
            world.drain();
            for cluster in region.clusters.iter().filter(|cluster| !cluster.purchase.is_rented()) {
                (0..cluster.nodes)
                    .for_each(|index| world.start_node(&cluster.name, cluster.name.node(index.into())));
            }
        }
        world.drain();
        world
    }

    pub fn now(&self) -> Timestamp {
        self.now
    }

    pub fn start_hashing_effects(&mut self) {
        self.effects_hash = Some(EffectsHash::default());
    }

    /// A hash of every machine's effects since [`Self::start_hashing_effects`].
    pub fn effects_hash(&self) -> Option<u64> {
        self.effects_hash.as_ref().map(EffectsHash::value)
    }

    pub fn ledger(&self) -> &Ledger {
        &self.ledger
    }

    pub(crate) fn into_ledger(self) -> Ledger {
        self.ledger
    }

    /// How many programs have run to their end.
    pub fn completed(&self) -> usize {
        self.completed
    }

    /// How often a program has been asked for a checkpoint. None obliges: each saves by its own habit.
    pub fn checkpoints_wanted(&self) -> usize {
        self.checkpoints_wanted
    }

    /// What the region has on its disk.
    pub fn stored(&self, region: &RegionName) -> &region::Stored {
        match &self.hosts[&Address::Region(region.clone())].actor {
            Actor::Region(_, stored) => stored,
            _ => unreachable!("a region's address holds a region"),
        }
    }

    pub fn import_history(&mut self, region: &RegionName, jobs: Vec<PastJob>) {
        self.inbox.push_back(Delivery::Region(region.clone(), region::Event::History(jobs)));
    }

    pub fn set_carbon(&mut self, region: &RegionName, intensity: Intensity) {
        self.inbox.push_back(Delivery::Region(region.clone(), region::Event::Carbon(intensity)));
    }

    pub fn submit(
        &mut self,
        home: &RegionName,
        caller: &Caller,
        request: SubmitRequest,
        program: Program,
    ) -> Result<JobId, ApiError> {
        request.job.inputs().into_iter().for_each(|inputs| self.put(home, inputs));
        let next = JobId { home: home.clone(), serial: self.stored(home).counters.last_job + 1, task: None };
        // Before it is answered, since a job may be stored and its answer lost.
        self.programs.insert(next, program);
        match self.request(home, caller, || Request::Submit(request.clone().into()))? {
            Response::Submitted(submitted) => Ok(submitted.id),
            other => unreachable!("a submit was answered with {other:?}"),
        }
    }

    /// Asks `region`, and whichever region it refers to. What follows from it happens at the next `run_`.
    pub fn request(
        &mut self,
        region: &RegionName,
        caller: &Caller,
        request: impl Fn() -> Request,
    ) -> Result<Response, ApiError> {
        let mut region = region.clone();
        for _ in 0..4 {
            self.deliver(Delivery::Region(
                region,
                region::Event::Request { token: 0, caller: caller.clone(), request: request() },
            ));
            match self
                .reply
                .take()
                .ok_or_else(|| ErrorCode::Unavailable.because("the region did not answer"))??
            {
                Response::Ask(other) => region = other,
                response => return Ok(response),
            }
        }
        Ok(Response::Ask(region))
    }

    pub fn run_for(&mut self, time: Duration) {
        self.run_until(self.now + time);
    }

    pub fn run_until(&mut self, end: Timestamp) {
        self.drain();
        while let Some((time, happening)) = self.agenda.pop_until(end) {
            self.now = time;
            match happening {
                Happening::Program(attempt, step) => self.step_program(&attempt, step),
                Happening::Market(cluster, market) => self.change_market(&cluster, market),
                Happening::Booted(cluster, node) => self.boot(&cluster, node),
                Happening::Arrival(delivery) => self.inbox.push_back(*delivery),
                Happening::Deletion(cluster, node) => {
                    self.call_provider(&cluster, cluster::Task::Delete(node))
                }
                Happening::Creation(cluster, node) => self.create(&cluster, node),
                Happening::Copy(region, copy) => self.step_copy(region, copy),
                Happening::Work(node, cluster, attempt, work) => {
                    self.do_work(&node, &cluster, attempt, *work)
                }
                Happening::Restart(process) => self.restart_if_down(&process),
                Happening::Wake(address) => self.wake(address),
            }
            self.drain();
        }
        self.now = self.now.max(end);
    }

    pub fn restart_global(&mut self) {
        self.begin_life(&Address::Global);
        self.start(
            Address::Global,
            Actor::Global(vec![Global::new(self.topology.clone(), self.policy.clone())]),
        );
    }

    /// Kills the region's process, with the clusters that it hosts, and starts it again from its disk.
    pub fn restart_region(&mut self, name: &RegionName) {
        let address = Address::Region(name.clone());
        let now = self.begin_life(&address);
        let stored = match self.hosts.remove(&address).map(|host| host.actor) {
            Some(Actor::Region(_, stored)) => stored,
            _ => Box::default(),
        };
        let (topology, policy) = (self.topology.clone(), self.policy.clone());
        let region =
            region::Region::new(name.clone(), topology.clone(), policy.clone(), *stored.clone(), now);
        let session = region.session();
        self.start(address, Actor::Region(region.into(), stored));
        for spec in topology.region(name).into_iter().flat_map(|region| &region.clusters) {
            let cluster = cluster::Cluster::new(name.clone(), spec.clone(), &policy, session, now);
            self.start(Address::Cluster(name.clone(), spec.name.clone()), Actor::Cluster(cluster.into()));
            self.announce_market(&spec.name);
        }
    }

    /// Starts a node's agent, or restarts it. Its processes live on.
    pub fn start_node(&mut self, cluster: &ClusterName, name: NodeName) {
        self.start_node_with(cluster, name, u16::MAX);
    }

    /// The same, on a machine that has no more than `gpus` left.
    pub fn start_node_with(&mut self, cluster: &ClusterName, name: NodeName, gpus: u16) {
        let topology = self.topology.clone();
        let (region, spec) = topology.cluster(cluster).expect("a known cluster");
        let address = Address::Node(region.name.clone(), name.clone());
        let now = self.begin_life(&address);
        let stored = match self.hosts.remove(&address).map(|host| host.actor) {
            Some(Actor::Node(_, stored, _)) => stored,
            _ => node::Stored::default(),
        };
        let rack = name.as_str().rsplit('-').next().and_then(|index| spec.rack_of(index.parse().ok()?));
        let hardware = Hardware {
            gpus: gpus.min(spec.gpus_per_node),
            address: name.to_string(),
            rack,
            ..Hardware::default()
        };
        let above = Address::Cluster(region.name.clone(), cluster.clone());
        let node = node::Node::new(above, hardware, &self.policy, stored.clone(), now);
        self.start(address, Actor::Node(node.into(), stored, cluster.clone()));
    }

    /// What the node's agent finds out about its machine.
    pub fn tell_node(&mut self, node: Address, event: node::Event) {
        self.feed_node(node, Input::Event(event));
    }

    /// Changes the policy of the running regions and clusters.
    pub fn set_policy(&mut self, policy: Policy) {
        self.policy = policy.into();
        for region in &self.topology.clone().regions {
            self.feed_region(Address::Region(region.name.clone()), Input::Policy(self.policy.clone()));
            for cluster in &region.clusters {
                self.feed_cluster(
                    Address::Cluster(region.name.clone(), cluster.name.clone()),
                    Input::Policy(self.policy.clone()),
                );
            }
        }
    }

    fn start(&mut self, address: Address, actor: Actor) {
        self.hosts.insert(address.clone(), Host { actor, wants_wake: None, scheduled_wake: None });
        self.deliver(Delivery::Tick(address));
    }

    fn drain(&mut self) {
        while let Some(delivery) = self.inbox.pop_front() {
            self.deliver(delivery);
        }
        for address in std::mem::take(&mut self.stirred) {
            let Some(host) = self.hosts.get_mut(&address) else { continue };
            let wanted = host.wants_wake.map(|time| agenda::on_the_second(time.max(self.now)));
            if let Some(time) =
                wanted.filter(|time| host.scheduled_wake.is_none_or(|scheduled| *time < scheduled))
            {
                host.scheduled_wake = Some(time);
                self.agenda.add(time, Happening::Wake(address));
            }
        }
    }

    fn wake(&mut self, address: Address) {
        let Some(host) = self.hosts.get_mut(&address).filter(|host| host.scheduled_wake == Some(self.now))
        else {
            return;
        };
        host.scheduled_wake = None;
        match host.wants_wake.is_some_and(|time| time <= self.now) {
            true => self.inbox.push_back(Delivery::Tick(address)),
            false => self.stirred.push(address),
        }
    }

    fn deliver(&mut self, delivery: Delivery) {
        match delivery {
            Delivery::Tick(to) => self.feed(to, None),
            Delivery::Message { to, .. } if self.mishaps.is_down(&to) => {}
            Delivery::Message { from, to, message } => {
                self.onlooker.see(self.now, Sighting::Delivered { from: &from, to: &to, message: &message });
                self.feed(to.clone(), Some((from, message)));
                self.onlooker.see(self.now, Sighting::Handled(&to));
            }
            Delivery::Region(name, event) => self.feed_region(Address::Region(name), Input::Event(event)),
            Delivery::Cluster(to, event) => self.feed_cluster(to, Input::Event(event)),
            Delivery::Node(to, attempt, news) => {
                self.feed_node(to, Input::Event(node::Event::Attempt(attempt, news)))
            }
        }
    }
}
