//! A whole fleet in one thread: the production state machines, and a simulation of everything that they
//! touch.
//!
//! [`World`] routes events between these parts, each of which owns its data:
//!
//! | Part | Simulates |
//! |---|---|
//! | [`events`] | the clock, and the order in which things happen |
//! | [`hosts`], [`database`] | the state machines' disks and timers |
//! | [`network`] | message loss, delay and partitions |
//! | [`crashes`] | crashes, full disks and clock errors |
//! | [`programs`], [`gang`] | users' programs on the nodes |
//! | [`providers`] | rented nodes and their markets |
//! | [`stores`], [`transfer`] | the regions' stores, and copies between them |
//! | [`collectors`] | garbage collection of the stores |

mod collectors;
mod crashes;
mod database;
mod effects_hash;
mod events;
mod gang;
mod hosts;
mod network;
mod observer;
mod outputs;
mod programs;
mod providers;
mod stores;
mod transfer;

use std::convert::Infallible;
use std::fmt::Debug;
use std::sync::Arc;

use sunward_domain::carbon::Intensity;
use sunward_domain::demand::{Forecast, ForecastRequest, PastJob};
use sunward_domain::{
    AttemptId, ClusterName, Duration, Job, JobId, NodeName, Policy, RegionName, Timestamp, Topology,
};
use sunward_protocol::agent::{Address, Hardware, Market, Message};
use sunward_protocol::api::{ApiError, Caller, ErrorCode, SubmitRequest};
use sunward_scheduler::global::Global;
use sunward_scheduler::region::{self, KeptRequest, Request, Response};
use sunward_scheduler::{Effects, Envelope, Input, Machine, cluster, gc, node};

use self::collectors::Collectors;
use self::crashes::CrashInjector;
use self::database::Database;
use self::effects_hash::EffectsHash;
use self::events::{Delivery, Event, GcStep};
use self::hosts::{Actor, Hosts};
use self::network::Network;
use self::outputs::Outputs;
use self::programs::{NodeView, Programs};
use self::providers::Providers;
use self::stores::Stores;
use self::transfer::Transfer;
use crate::Ledger;

pub use self::crashes::Crash;
pub use self::database::Backup;
pub use self::gang::{OnSignal, Program};
pub use self::network::Faults;
pub use self::observer::{Observer, TraceEvent};
pub use self::providers::MarketView;
pub use self::stores::{PART_COLLECTED, STORE_FULL};

/// The most regions that one request visits: the first, the job's home, its holder, and one more if the job
/// is moving.
const MAX_REGIONS_ASKED: usize = 4;

/// A callback that answers a region's request for a forecast, or returns `None` if it has no forecast.
pub type Forecaster = Box<dyn FnMut(&RegionName, &ForecastRequest) -> Option<Forecast>>;

/// The driver of all state machines of a fleet, on virtual time.
pub struct World {
    topology: Arc<Topology>,
    policy: Arc<Policy>,
    out: Outputs,
    hosts: Hosts,
    network: Network,
    crashes: CrashInjector,
    programs: Programs,
    providers: Providers,
    stores: Stores,
    collectors: Collectors,
    forecaster: Forecaster,
    /// The finished jobs that a region keeps in memory. By default it keeps all, for [`Self::stored`] to show.
    finished_in_memory: usize,
    /// The hash of the machines' effects. It is off by default, because hashing takes longer than simulating.
    effects_hash: Option<EffectsHash>,
}

/// Running the fleet, as its users and operators do.
impl World {
    pub fn new(topology: Topology, policy: Policy, start: Timestamp, forecaster: Forecaster) -> Self {
        let mut world = Self {
            providers: Providers::new(&topology),
            topology: topology.into(),
            policy: policy.into(),
            out: Outputs::starting_at(start),
            hosts: Hosts::default(),
            network: Network::default(),
            crashes: CrashInjector::default(),
            programs: Programs::default(),
            stores: Stores::default(),
            collectors: Collectors::default(),
            forecaster,
            finished_in_memory: usize::MAX,
            effects_hash: None,
        };
        world.restart_global();
        for region in &world.topology.clone().regions {
            world.restart_region(&region.name);
            world.settle();
            for cluster in region.clusters.iter().filter(|cluster| !cluster.purchase.is_rented()) {
                for index in 0..cluster.nodes {
                    world.start_node(&cluster.name, cluster.name.node(index.into()));
                }
            }
        }
        world.settle();
        world
    }

    pub fn run_for(&mut self, time: Duration) {
        self.run_until(self.now() + time);
    }

    pub fn run_until(&mut self, end: Timestamp) {
        self.settle();
        while let Some(event) = self.out.events.advance_until(end) {
            self.handle(event);
            self.settle();
        }
    }

    /// Uploads a job's inputs to its home, and submits the job there. The job will run `program`.
    pub fn submit(
        &mut self,
        home: &RegionName,
        caller: &Caller,
        request: SubmitRequest,
        program: Program,
    ) -> Result<JobId, ApiError> {
        if let Caller::Member(owner) = caller
            && let Some(inputs) = request.job.inputs()
        {
            self.stores.put(home, &owner.team, inputs, &mut self.out);
        }
        // The program is registered first, because the region may store the job and crash before it answers.
        let next_id =
            JobId { home: home.clone(), serial: self.stored(home).counters.last_job + 1, task: None };
        self.programs.register(next_id, program);
        match self.request(home, caller, || Request::Submit(request.clone().into()))? {
            Response::Submitted(submitted) => Ok(submitted.id),
            other => unreachable!("a submit was answered with {other:?}"),
        }
    }

    /// Sends a request to `region`, and follows its referrals to other regions. The consequences of the
    /// request happen when the world next runs.
    pub fn request(
        &mut self,
        region: &RegionName,
        caller: &Caller,
        request: impl Fn() -> Request,
    ) -> Result<Response, ApiError> {
        let mut region = region.clone();
        for _ in 0..MAX_REGIONS_ASKED {
            let event = region::Event::Request { token: 0, caller: caller.clone(), request: request() };
            let reply = self.feed_region(&region, Input::Event(event));
            match reply.ok_or_else(|| ErrorCode::Unavailable.because("the region did not answer"))?? {
                Response::Ask(other) => region = other,
                response => return Ok(response),
            }
        }
        Ok(Response::Ask(region))
    }

    /// Changes the policy of the running planners, regions, collectors and clusters.
    pub fn set_policy(&mut self, policy: Policy) {
        self.policy = policy.into();
        let policy = self.policy.clone();
        self.feed_each_global(|_| Input::Policy(policy.clone()));
        for region in &self.topology.clone().regions {
            self.feed_region(&region.name, Input::Policy(self.policy.clone()));
            self.feed_collector(&region.name, Input::Policy(self.policy.clone()));
            for cluster in &region.clusters {
                let address = Address::Cluster(region.name.clone(), cluster.name.clone());
                self.feed_cluster(&address, Input::Policy(self.policy.clone()));
            }
        }
    }

    /// Starts garbage collection in every region. It is off until then, because it changes no scheduling
    /// decision.
    pub fn start_collecting_garbage(&mut self) {
        for region in &self.topology.clone().regions {
            self.start_collector(&region.name);
        }
    }

    /// Makes each region, from its next start, move all but this many finished jobs to disk.
    pub fn limit_finished_in_memory(&mut self, jobs: usize) {
        self.finished_in_memory = jobs;
    }

    /// Makes every job that ends from now on leave outputs of this size.
    pub fn set_output_bytes(&mut self, bytes: u64) {
        self.stores.output_bytes = bytes;
    }

    pub fn import_history(&mut self, region: &RegionName, jobs: Vec<PastJob>) {
        self.out.events.deliver_now(Delivery::Region(region.clone(), region::Event::History(jobs)));
    }

    pub fn set_carbon(&mut self, region: &RegionName, intensity: Intensity) {
        self.out.events.deliver_now(Delivery::Region(region.clone(), region::Event::Carbon(intensity)));
    }

    pub fn set_market_view(&mut self, view: MarketView) {
        self.providers.set_view(view, &mut self.out.events);
    }

    /// Schedules a change in a rented cluster's supply and price, which takes effect at `time`.
    pub fn schedule_market(&mut self, time: Timestamp, cluster: ClusterName, market: Market) {
        self.out.events.schedule(time.max(self.now()), Event::MarketChange(cluster, market));
    }

    /// Gives a node agent an event about its own machine, such as a GPU fault.
    pub fn tell_node(&mut self, node: Address, event: node::Event) {
        self.feed_node(&node, Input::Event(event));
    }
}

/// Methods that let a test or a replay observe the fleet.
impl World {
    pub fn now(&self) -> Timestamp {
        self.out.now()
    }

    pub fn observe(&mut self, observer: Observer) {
        self.out.set_observer(observer);
    }

    pub fn start_hashing_effects(&mut self) {
        self.effects_hash = Some(EffectsHash::default());
    }

    /// A hash of every machine's effects since [`Self::start_hashing_effects`].
    pub fn effects_hash(&self) -> Option<u64> {
        self.effects_hash.as_ref().map(EffectsHash::value)
    }

    pub fn ledger(&self) -> &Ledger {
        &self.out.ledger
    }

    pub(crate) fn into_ledger(self) -> Ledger {
        self.out.ledger
    }

    /// Checks that the parts of each region agree with each other, which takes time in proportion to the
    /// jobs.
    ///
    /// # Panics
    /// If they do not.
    pub fn check_invariants(&self) {
        for region in &self.topology.regions {
            if let Some(Actor::Region(machine, _)) = self.hosts.get(&Address::Region(region.name.clone())) {
                machine.check_invariants();
            }
        }
    }

    /// What the region would start with.
    pub fn stored(&self, region: &RegionName) -> &region::Stored {
        &self.database(region).stored
    }

    /// A job as its home has stored it.
    pub fn stored_job(&self, id: &JobId) -> Option<Job> {
        self.database(&id.home).job(id)
    }

    fn database(&self, region: &RegionName) -> &Database {
        match self.hosts.get(&Address::Region(region.clone())) {
            Some(Actor::Region(_, database)) => database,
            _ => panic!("the topology has no region {region}"),
        }
    }

    /// The number of programs that have run to their end.
    pub fn completed(&self) -> usize {
        self.programs.completed()
    }

    /// The number of times that a node agent has asked a program for a checkpoint. Simulated programs ignore
    /// the request, and save on their own schedule.
    pub fn checkpoints_wanted(&self) -> usize {
        self.programs.checkpoints_wanted()
    }

    /// The number of ranks that are alive in the whole fleet.
    pub fn live_ranks(&self) -> usize {
        self.programs.live_ranks()
    }

    /// The GPUs that live ranks use in the whole fleet, in thousandths.
    pub fn milli_gpus_in_use(&self) -> u64 {
        self.programs.milli_gpus_in_use()
    }

    pub fn leased_nodes(&self) -> usize {
        self.providers.leased_nodes()
    }
}

/// Methods that inject faults.
impl World {
    pub fn set_faults(&mut self, faults: Faults) {
        self.network.set_faults(faults);
    }

    /// Ends all network faults, planned crashes, full disks and full stores, and restarts every process that is down.
    pub fn heal(&mut self) {
        self.network.heal();
        self.stores.make_room_in_all();
        for process in self.crashes.heal() {
            self.restart_if_down(&process);
        }
    }

    pub fn record_messages(&mut self) {
        self.network.start_recording();
    }

    /// Stops recording, and returns every message since [`Self::record_messages`] with its sender.
    pub fn take_recording(&mut self) -> Vec<(Address, Envelope)> {
        self.network.take_recording()
    }

    /// Sends the messages again, in order.
    pub fn repeat_messages(&mut self, recording: Vec<(Address, Envelope)>) {
        for (from, envelope) in recording {
            self.network.send(&from, envelope, &mut self.out.events);
            self.settle();
        }
    }

    pub fn crash_soon(&mut self, process: Address, crash: Crash) {
        self.crashes.plan_crash(process, crash);
    }

    /// Fills a process's disk for `time`. Meanwhile the process exits at each write, and is restarted.
    pub fn fill_disk(&mut self, process: Address, time: Duration) {
        self.crashes.fill_disk(process, self.now() + time);
    }

    /// Makes a region's store refuse every upload for `time`.
    pub fn fill_store(&mut self, region: &RegionName, time: Duration) {
        self.stores.fill(region, self.now() + time);
    }

    /// Sets a process's clock ahead of true time by `skew`, from the process's next start.
    pub fn set_clock(&mut self, process: Address, skew: Duration) {
        self.crashes.set_next_skew(process, skew);
    }

    /// Kills one of Sunward's processes, which restarts after `down_for`. The jobs on a node outlive its
    /// agent.
    pub fn kill_process(&mut self, process: &Address, down_for: Duration) {
        self.out.trace(TraceEvent::Crashed(process));
        self.crashes.mark_down(process.clone());
        self.out.events.schedule_in(down_for, Event::Restart(process.clone()));
    }

    /// Cuts a node's power. Its agent and its jobs die, and its disk survives.
    pub fn cut_power(&mut self, node: &Address, down_for: Duration) {
        self.kill_process(node, down_for);
        if let Some(Actor::Node(_, disk, _)) = self.hosts.get(node) {
            self.programs.lose_ranks(node, disk, &mut self.out);
        }
    }

    /// Removes a node for good, with its jobs and its disk.
    pub fn destroy_node(&mut self, node: &Address) {
        self.out.events.cancel_work(node, |_| true);
        if let Some(Actor::Node(_, disk, _)) = self.hosts.remove(node) {
            self.programs.lose_ranks(node, &disk, &mut self.out);
            for attempt in disk.runs.keys() {
                self.programs.remove(node, attempt, &mut self.out.events);
            }
        }
    }

    pub fn back_up(&self, region: &RegionName) -> Backup {
        let taken_at = self.clock_of(&Address::Region(region.clone()));
        Backup { region: region.clone(), database: self.database(region).clone(), taken_at }
    }

    /// Replaces a region's state database with a backup, and restarts the region. Its store is unaffected.
    pub fn restore(&mut self, Backup { region, mut database, taken_at }: Backup) {
        let address = Address::Region(region.clone());
        let now = self.prepare_start(&address);
        database.stored.bump_incarnation(&region, taken_at, now);
        self.out.trace(TraceEvent::Restored(&region, &database.with_finished_jobs()));
        if let Some(Actor::Region(_, disk)) = self.hosts.get_mut(&address) {
            **disk = database;
        }
        self.restart_region(&region);
    }

    /// Replaces a region's machine with an empty one, which has heard of no earlier region by the time it starts.
    pub fn replace_unawares(&mut self, region: &RegionName) {
        let earlier = self.back_up(region);
        if let Some(Actor::Region(_, disk)) = self.hosts.get_mut(&Address::Region(region.clone())) {
            **disk = Database::in_place_of(earlier);
        }
        self.restart_region(region);
    }

    /// Starts one more planner beside those that are running.
    pub fn add_global(&mut self) {
        if let Some(Actor::Global(globals)) = self.hosts.get_mut(&Address::Global) {
            globals.push(Global::new(self.topology.clone(), self.policy.clone()));
        }
    }
}

/// Methods that start and restart the simulated processes.
impl World {
    pub fn restart_global(&mut self) {
        self.prepare_start(&Address::Global);
        let global = Global::new(self.topology.clone(), self.policy.clone());
        self.start(Address::Global, Actor::Global(vec![global]));
    }

    /// Kills the region's process, with the clusters that it hosts, and starts it again from its disk.
    pub fn restart_region(&mut self, name: &RegionName) {
        let address = Address::Region(name.clone());
        let now = self.prepare_start(&address);
        let mut database = match self.hosts.remove(&address) {
            Some(Actor::Region(_, database)) => database,
            _ => Box::default(),
        };
        database.restore_if_mistaken(name, now);
        let topology = self.topology.clone();
        let (stored, finished) = (database.stored.clone(), database.reader(self.finished_in_memory));
        let region =
            region::Region::new(name.clone(), topology.clone(), self.policy.clone(), stored, finished, now);
        let session = region.session();
        self.start(address, Actor::Region(region.into(), database));
        for spec in topology.region(name).into_iter().flat_map(|region| &region.clusters) {
            let cluster = cluster::Cluster::new(name.clone(), spec.clone(), &self.policy, session, now);
            self.start(Address::Cluster(name.clone(), spec.name.clone()), Actor::Cluster(cluster.into()));
            if let Some(provider) = self.providers.find(&spec.name) {
                provider.announce_market(&mut self.out.events);
            }
        }
        if self.collectors.has(name) {
            self.start_collector(name);
        }
    }

    /// Starts or restarts a node agent. The jobs on the node keep running.
    pub fn start_node(&mut self, cluster: &ClusterName, name: NodeName) {
        self.start_node_with(cluster, name, |_| {});
    }

    /// Like [`Self::start_node`], on a machine whose hardware `adjust` makes different from its cluster's.
    pub fn start_node_with(
        &mut self,
        cluster: &ClusterName,
        name: NodeName,
        adjust: impl FnOnce(&mut Hardware),
    ) {
        let topology = self.topology.clone();
        let (region, spec) = topology.cluster(cluster).expect("a known cluster");
        let address = Address::Node(region.name.clone(), name.clone());
        let now = self.prepare_start(&address);
        let stored = match self.hosts.remove(&address) {
            Some(Actor::Node(_, stored, _)) => stored,
            _ => node::Stored::default(),
        };
        let rack = name.as_str().rsplit('-').next().and_then(|index| spec.rack_of(index.parse().ok()?));
        let mut hardware =
            Hardware { gpus: spec.gpus_per_node, address: name.to_string(), rack, ..Hardware::default() };
        adjust(&mut hardware);
        let parent = Address::Cluster(region.name.clone(), cluster.clone());
        let node = node::Node::new(
            parent,
            hardware,
            node::SelfTestResult::default(),
            &self.policy,
            stored.clone(),
            now,
        );
        self.start(address, Actor::Node(node.into(), stored, cluster.clone()));
    }

    fn start_collector(&mut self, region: &RegionName) {
        let now = self.clock_of(&Address::Region(region.clone()));
        let silent_since = self.stored(region).silent_since.clone();
        let collector = gc::Collector::new(region.clone(), &self.topology, &self.policy, silent_since, now);
        self.collectors.insert(region.clone(), collector);
        self.stores.forget_condemned(region);
        self.feed_collector(region, Input::Tick);
    }

    fn restart_if_down(&mut self, process: &Address) {
        if !self.crashes.mark_up(process) {
            return;
        }
        match (process, self.hosts.get(process)) {
            (Address::Global, _) => self.restart_global(),
            (Address::Region(region), _) => self.restart_region(region),
            (Address::Node(_, node), Some(Actor::Node(_, _, cluster))) => {
                self.start_node(&cluster.clone(), node.clone())
            }
            _ => {}
        }
    }

    /// Drops the tasks that the process's previous run had in progress, and returns the time by the new run's
    /// clock.
    fn prepare_start(&mut self, process: &Address) -> Timestamp {
        self.crashes.on_start(process);
        if self.hosts.get(process).is_some() {
            self.out.events.cancel_tasks_of(process);
        }
        self.clock_of(process)
    }

    fn start(&mut self, address: Address, actor: Actor) {
        self.hosts.insert(address.clone(), actor);
        self.feed(&address, None);
    }

    fn clock_of(&self, actor: &Address) -> Timestamp {
        self.now() + self.crashes.skew(actor)
    }
}

/// The event loop: events become inputs of machines, and the machines' effects go to the parts of the world.
impl World {
    fn handle(&mut self, event: Event) {
        match event {
            Event::Arrival(delivery) => self.out.events.deliver_now(*delivery),
            Event::Wake(address) => self.hosts.wake(address, &mut self.out.events),
            Event::Restart(process) => self.restart_if_down(&process),
            Event::Program(attempt, step) => self.programs.step(&attempt, step, &mut self.out),
            Event::RetryWork(node, attempt, work) => self.retry_work(&node, attempt, *work),
            Event::Copy(region, transfer) => self.step_copy(region, transfer),
            Event::OffSiteCopy(region, copy) => self.finish_off_site_copy(region, *copy),
            Event::Gc(region, step) => self.step_collector(&region, *step),
            Event::MarketChange(cluster, market) => self.change_market(&cluster, market),
            Event::CreateNode(cluster, node) => self.providers.of(&cluster).create(node, &mut self.out),
            Event::DeleteNode(cluster, node) => self.call_provider(&cluster, cluster::Task::Delete(node)),
            Event::NodeBooted(cluster, node) => {
                if self.providers.of(&cluster).has(&node) {
                    self.start_node(&cluster, node);
                }
            }
        }
    }

    /// Delivers every input of the current instant, and then schedules the machines' timers.
    fn settle(&mut self) {
        while let Some(delivery) = self.out.events.pop_immediate() {
            self.deliver(delivery);
        }
        self.hosts.schedule_wakes(&mut self.out.events);
    }

    fn deliver(&mut self, delivery: Delivery) {
        match delivery {
            Delivery::Tick(to) => self.feed(&to, None),
            Delivery::Message { to, .. } if self.crashes.is_down(&to) => {}
            Delivery::Message { from, to, message } => {
                self.out.trace(TraceEvent::Delivered { from: &from, to: &to, message: &message });
                self.feed(&to, Some((from, message)));
                self.out.trace(TraceEvent::Handled(&to));
            }
            Delivery::Region(name, event) => _ = self.feed_region(&name, Input::Event(event)),
            Delivery::Cluster(to, event) => self.feed_cluster(&to, Input::Event(event)),
            Delivery::Node(to, attempt, news) => {
                self.feed_node(&to, Input::Event(node::Event::Attempt(attempt, news)))
            }
        }
    }

    /// Gives any kind of machine a message, or a tick if `message` is `None`.
    fn feed(&mut self, to: &Address, message: Option<(Address, Message)>) {
        match to {
            Address::Global => self.feed_globals(message),
            Address::Region(name) => _ = self.feed_region(name, message_or_tick(message)),
            Address::Cluster(..) => self.feed_cluster(to, message_or_tick(message)),
            Address::Node(..) => self.feed_node(to, message_or_tick(message)),
        }
    }

    /// The actor at an address, with the time by its own clock. Returns `None` if its process is down.
    fn running(&mut self, address: &Address) -> Option<(&mut Actor, Timestamp)> {
        if self.crashes.is_down(address) {
            return None;
        }
        let now = self.clock_of(address);
        Some((self.hosts.get_mut(address)?, now))
    }

    /// Gives every planner a message or a tick. The extra planners may miss a message that the first one
    /// receives.
    fn feed_globals(&mut self, message: Option<(Address, Message)>) {
        let extras_miss_it = self.network.draw_loss();
        self.feed_each_global(|index| {
            message_or_tick(if index > 0 && extras_miss_it { None } else { message.clone() })
        });
    }

    /// Gives each planner the input that `input_for` makes from its index, and carries out their effects
    /// together.
    fn feed_each_global(&mut self, input_for: impl Fn(usize) -> Input<Infallible>) {
        let Some((Actor::Global(globals), now)) = self.running(&Address::Global) else { return };
        let mut effects = Effects::<Infallible, Infallible>::default();
        for (index, global) in globals.iter_mut().enumerate() {
            let own = global.handle(now, input_for(index));
            effects.messages.extend(own.messages);
            effects.wake_at = effects.wake_at.into_iter().chain(own.wake_at).min();
        }
        self.carry_out(&Address::Global, effects);
    }

    /// Gives a region an input, and returns the region's reply if the input is a request.
    fn feed_region(
        &mut self,
        name: &RegionName,
        input: Input<region::Event>,
    ) -> Option<Result<Response, ApiError>> {
        let address = Address::Region(name.clone());
        let Some((Actor::Region(machine, _), now)) = self.running(&address) else { return None };
        let mut effects = machine.handle(now, input);
        if let Some(hash) = &mut self.effects_hash {
            hash.add_json(&effects.records);
        }
        let crash = self.crashes.interrupt(&address, self.now(), &mut effects);
        if !effects.records.is_empty()
            && let Some(Actor::Region(_, disk)) = self.hosts.get_mut(&address)
        {
            for record in effects.records.drain(..) {
                self.out.trace(TraceEvent::Synced(name, &record));
                disk.apply(record);
            }
        }
        let mut reply = None;
        for task in self.carry_out(&address, effects) {
            match task {
                region::Task::Reply { response, .. } => reply = Some(response),
                region::Task::CommitFiles(commit) => self.stores.commit(name, commit, &mut self.out),
                region::Task::Copy(copy) => {
                    self.stores.start_copy(name, copy, &self.topology, &self.network, &mut self.out)
                }
                region::Task::DropCopies(job) => self.out.events.cancel_copies(name, &job),
                region::Task::CopyOffSite(copy) => {
                    stores::start_off_site_copy(name, copy, &self.topology, &mut self.out.events)
                }
                region::Task::Release(store, released) => {
                    if self.collectors.has(&store) && (store == *name || self.can_call(&address, &store)) {
                        let step = GcStep::Reply(gc::Event::Released(released));
                        self.out.events.schedule_in(Duration::ZERO, Event::Gc(store, step.into()));
                    }
                }
                region::Task::Fetch(fetch) => {
                    stores::fetch_dataset(name, fetch, &self.topology, &self.network, &mut self.out)
                }
                region::Task::Forecast(request) => self.forecast(name, &request),
                region::Task::Notify(notification, webhooks) => {
                    self.out.trace(TraceEvent::Notified(&notification, &webhooks))
                }
                region::Task::Announce(_) => {}
                region::Task::Restart => self.kill_process(&address, Duration::ZERO),
            }
        }
        if let Some(down_for) = crash {
            self.kill_process(&address, down_for);
        }
        reply
    }

    fn feed_cluster(&mut self, to: &Address, input: Input<cluster::Event>) {
        let Address::Cluster(_, name) = to else { return };
        let Some((Actor::Cluster(machine), now)) = self.running(to) else { return };
        let effects = machine.handle(now, input);
        for task in self.carry_out(to, effects) {
            self.call_provider(name, task);
        }
    }

    fn feed_node(&mut self, to: &Address, input: Input<node::Event>) {
        let Some((Actor::Node(machine, ..), now)) = self.running(to) else { return };
        let mut effects = machine.handle(now, input);
        if let Some(hash) = &mut self.effects_hash {
            hash.add_values(&effects.records);
        }
        let crash = self.crashes.interrupt(to, self.now(), &mut effects);
        if !effects.records.is_empty()
            && let Some(Actor::Node(_, disk, _)) = self.hosts.get_mut(to)
        {
            effects.records.drain(..).for_each(|record| disk.apply(record));
        }
        for (attempt, work) in self.carry_out(to, effects) {
            self.do_work(to, attempt, work);
        }
        if let Some(down_for) = crash {
            self.kill_process(to, down_for);
        }
    }

    /// Sets a machine's timer and sends its messages, and returns its tasks. The records must already be on
    /// disk.
    fn carry_out<R, T: Debug>(&mut self, from: &Address, effects: Effects<R, T>) -> Vec<T> {
        if let Some(hash) = &mut self.effects_hash {
            hash.add_effects(self.out.now(), from, &effects);
        }
        self.hosts.request_wake(from, effects.wake_at.map(|time| time - self.crashes.skew(from)));
        for envelope in effects.messages {
            self.network.send(from, envelope, &mut self.out.events);
        }
        effects.tasks
    }

    /// Whether a call from `caller` would reach the region, and the reply would come back.
    fn can_call(&self, caller: &Address, region: &RegionName) -> bool {
        let callee = Address::Region(region.clone());
        self.network.connects(caller, &callee)
            && !self.crashes.is_down(&callee)
            && !self.crashes.is_down(caller)
    }

    fn do_work(&mut self, address: &Address, attempt: AttemptId, work: node::Work) {
        let Address::Node(region, _) = address else { return };
        let is_refused = programs::writes_to_store(&work) && self.stores.is_full(region, self.now());
        if is_refused {
            let refusal = node::AttemptEvent::StoreRefusal(Some(STORE_FULL.into()));
            self.out.events.deliver_now(Delivery::Node(address.clone(), attempt.clone(), refusal));
        }
        if is_refused || (programs::needs_store(&work) && !self.can_call(address, region)) {
            let retry = Event::RetryWork(address.clone(), attempt, work.into());
            return self.out.events.schedule_in(stores::RETRY_INTERVAL, retry);
        }
        let Some(Actor::Node(_, disk, cluster)) = self.hosts.get(address) else { return };
        let clock_skew = self.crashes.skew(address);
        let node = NodeView { address, region, cluster, disk, clock_skew, kill_lag: self.network.kill_lag() };
        self.programs.do_work(&node, attempt, work, &mut self.stores, &mut self.out);
    }

    fn retry_work(&mut self, address: &Address, attempt: AttemptId, work: node::Work) {
        if matches!(address, Address::Node(region, _) if !self.stores.is_full(region, self.now())) {
            let no_refusal = node::AttemptEvent::StoreRefusal(None);
            self.out.events.deliver_now(Delivery::Node(address.clone(), attempt.clone(), no_refusal));
        }
        self.do_work(address, attempt, work);
    }

    fn finish_off_site_copy(&mut self, region: RegionName, copy: region::OffSiteCopy) {
        let is_reachable =
            |part: &region::CopyPart| self.can_call(&Address::Region(part.from.clone()), &part.to);
        let reachable = copy.parts.iter().map(is_reachable).collect();
        let end = self.stores.finish_off_site_copy(copy, reachable, &self.topology, &mut self.out);
        self.out.events.deliver_now(Delivery::Region(region, end));
    }

    fn step_copy(&mut self, to: RegionName, transfer: Box<Transfer>) {
        if self.can_call(&Address::Region(to.clone()), &transfer.task().from) {
            self.stores.advance_copy(to, transfer, &mut self.out);
        } else {
            stores::retry_copy(to, transfer, &mut self.out.events);
        }
    }

    fn feed_collector(&mut self, region: &RegionName, input: Input<gc::Event>) {
        let skew = self.crashes.skew(&Address::Region(region.clone()));
        let records = self.collectors.feed(
            region,
            skew,
            input,
            &mut self.stores,
            &mut self.network,
            &mut self.out.events,
        );
        if let Some(Actor::Region(_, database)) = self.hosts.get_mut(&Address::Region(region.clone())) {
            records.into_iter().for_each(|record| database.apply(record));
        }
    }

    fn step_collector(&mut self, region: &RegionName, step: GcStep) {
        let address = Address::Region(region.clone());
        if self.crashes.is_down(&address) {
            return;
        }
        match step {
            GcStep::Tick => self.feed_collector(region, Input::Tick),
            GcStep::Call(callee, request) => {
                let reply = self.list_kept(region, &callee, request);
                let delay = self.network.draw_delay(&Address::Region(callee), &address);
                self.out.events.schedule_in(delay, Event::Gc(region.clone(), GcStep::Reply(reply).into()));
            }
            GcStep::Reply(reply) => self.feed_collector(region, Input::Event(reply)),
            GcStep::Delete(released, marks) => {
                self.stores.delete_released(region, &released, &marks, &mut self.out);
                self.feed_collector(region, Input::Event(gc::Event::SweepEnded));
            }
            GcStep::Sweep(marks) => {
                self.stores.sweep(region, &marks, &mut self.out);
                self.feed_collector(region, Input::Event(gc::Event::SweepEnded));
            }
        }
    }

    /// Asks `callee` what it needs from the store of `region`. Only a call to another region uses the
    /// network.
    fn list_kept(&mut self, region: &RegionName, callee: &RegionName, request: KeptRequest) -> gc::Event {
        if callee != region
            && (!self.can_call(&Address::Region(region.clone()), callee) || self.network.draw_loss())
        {
            return gc::Event::RegionUnavailable;
        }
        let collector = Caller::Operator("collector".parse().expect("a valid name"));
        match self.request(callee, &collector, || Request::Kept(request.clone())) {
            Ok(Response::Kept(page)) => gc::Event::Kept(page),
            Ok(other) => unreachable!("a request for the kept files was answered with {other:?}"),
            Err(_) => gc::Event::RegionUnavailable,
        }
    }

    fn forecast(&mut self, region: &RegionName, request: &ForecastRequest) {
        if let Some(forecast) = (self.forecaster)(region, request) {
            self.out.events.deliver_now(Delivery::Region(region.clone(), region::Event::Forecast(forecast)));
        }
    }

    fn change_market(&mut self, cluster: &ClusterName, market: Market) {
        let Some(provider) = self.providers.find(cluster) else { return };
        for node in provider.change_market(market, &mut self.out.events) {
            self.delete_rented_node(cluster, node);
        }
    }

    fn call_provider(&mut self, cluster: &ClusterName, task: cluster::Task) {
        if let Some(node) = self.providers.of(cluster).call(task, &mut self.network, &mut self.out) {
            self.delete_rented_node(cluster, node);
        }
    }

    fn delete_rented_node(&mut self, cluster: &ClusterName, node: NodeName) {
        if let Some(address) = self.providers.of(cluster).end_lease(&node, &mut self.out) {
            self.destroy_node(&address);
        }
        self.providers.of(cluster).announce_deletion(node, &mut self.out.events);
    }
}

fn message_or_tick<E>(message: Option<(Address, Message)>) -> Input<E> {
    message.map_or(Input::Tick, |(from, message)| Input::Message(from, message))
}
