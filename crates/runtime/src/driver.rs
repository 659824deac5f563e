//! Runs one state machine as an actor.
//!
//! ```text
//! NATS, timers, finished tasks → actor → writer thread (group commit) → NATS and tasks
//! ```
//! The actor does not wait for the disk. Effects queue behind it in order, so nothing is said or done
//! before the records that justify it are durable.

use std::cell::Cell;
use std::convert::Infallible;
use std::io;
use std::rc::Rc;
use std::sync::{Arc, mpsc};
use std::time::{Instant, SystemTime, UNIX_EPOCH};

use actix::{Actor, AsyncContext, Context, Handler, Recipient, SpawnHandle};
use futures::StreamExt;
use sunward_domain::{Duration, Policy, Timestamp};
use sunward_protocol::agent::Address;
use sunward_protocol::subjects;
use sunward_scheduler::{Effects, Input, Machine};
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio::sync::watch;

use crate::Error;
use crate::bus::{self, Bus};

/// The effects that may queue behind a disk that has stalled. Then the whole process waits for it.
const UNWRITTEN: usize = 4096;

pub fn wall_clock() -> Timestamp {
    Timestamp::from_millis(SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_millis() as i64)
}

/// The wall clock as it stood at the start, moved on by the monotonic clock, so that it never jumps.
#[derive(Clone, Copy)]
pub(crate) struct Clock {
    started: Instant,
    started_at: Timestamp,
}

impl Clock {
    pub fn start() -> Self {
        Self { started: Instant::now(), started_at: wall_clock() }
    }

    pub fn now(self) -> Timestamp {
        self.started_at + Duration::from_millis(self.started.elapsed().as_millis() as i64)
    }
}

/// Where a machine's records go.
pub(crate) trait Disk<Record>: Send + 'static {
    /// Returns once they are durable.
    fn write(&mut self, records: Vec<Record>) -> io::Result<()>;
}

pub(crate) struct NoDisk;

impl Disk<Infallible> for NoDisk {
    fn write(&mut self, _: Vec<Infallible>) -> io::Result<()> {
        Ok(())
    }
}

struct Feed<Event>(Input<Event>);

impl<Event> actix::Message for Feed<Event> {
    type Result = ();
}

/// Brings events to a machine.
pub(crate) struct Mailbox<Event: Send + 'static>(Recipient<Feed<Event>>);

impl<Event: Send> Clone for Mailbox<Event> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<Event: Send> Mailbox<Event> {
    pub fn tell(&self, event: Event) {
        self.0.do_send(Feed(Input::Event(event)));
    }
}

struct Driver<M: Machine> {
    machine: M,
    clock: Clock,
    writer: mpsc::SyncSender<Effects<M::Record, M::Task>>,
    /// Where the writer puts them, once their records are durable.
    written: UnboundedSender<Effects<M::Record, M::Task>>,
    /// Effects that have been given to either, and are not carried out yet.
    unfinished: Rc<Cell<usize>>,
    /// The last of them went to the writer.
    is_writing: bool,
    timer: Option<(Timestamp, SpawnHandle)>,
    step_seconds: metrics::Histogram,
}

impl<M: Machine + Unpin + 'static> Driver<M> {
    fn step(&mut self, input: Input<M::Event>, context: &mut Context<Self>) {
        let began = Instant::now();
        let effects = self.machine.handle(self.clock.now(), input);
        self.step_seconds.record(began.elapsed());
        // A timer that is merely too early is left to fire: an extra tick does no harm.
        if let Some(wake_at) =
            effects.wake_at.filter(|wake_at| self.timer.is_none_or(|(set_for, _)| *wake_at < set_for))
        {
            let timer = context.run_later((wake_at - self.clock.now()).to_std(), |driver, context| {
                driver.timer = None;
                driver.step(Input::Tick, context);
            });
            if let Some((_, replaced)) = self.timer.replace((wake_at, timer)) {
                context.cancel_future(replaced);
            }
        }
        if !(effects.records.is_empty() && effects.messages.is_empty() && effects.tasks.is_empty()) {
            self.pass_on(effects);
        }
    }

    /// With nothing to store and nothing to wait behind, they spare the writer's thread a wake-up.
    fn pass_on(&mut self, effects: Effects<M::Record, M::Task>) {
        let ahead = self.unfinished.replace(self.unfinished.get() + 1);
        self.is_writing = !effects.records.is_empty() || (self.is_writing && ahead > 0);
        if self.is_writing {
            _ = self.writer.send(effects);
        } else {
            _ = self.written.send(effects);
        }
    }
}

impl<M: Machine + Unpin + 'static> Actor for Driver<M> {
    type Context = Context<Self>;

    fn started(&mut self, context: &mut Context<Self>) {
        self.step(Input::Tick, context);
    }
}

impl<M: Machine + Unpin + 'static> Handler<Feed<M::Event>> for Driver<M> {
    type Result = ();

    fn handle(&mut self, Feed(input): Feed<M::Event>, context: &mut Context<Self>) {
        self.step(input, context);
    }
}

/// What an actor is connected to.
pub(crate) struct Wiring<'a> {
    pub address: Address,
    /// Subject patterns for those whom it hears.
    pub senders: Vec<String>,
    pub bus: &'a Bus,
    pub clock: Clock,
    pub policies: watch::Receiver<Arc<Policy>>,
}

impl Wiring<'_> {
    /// Starts the machine. `worker` is given its mailbox, and returns what carries out its tasks.
    pub async fn start<M, W>(
        self,
        machine: M,
        disk: impl Disk<M::Record>,
        worker: impl FnOnce(Mailbox<M::Event>) -> W,
    ) -> Result<Mailbox<M::Event>, Error>
    where
        M: Machine<Event: Send, Record: Send, Task: Send> + Unpin + 'static,
        W: FnMut(M::Task) + 'static,
    {
        let mut messages = bus::subscribe(&self.bus.nats, &self.address, &self.senders).await?;
        let (writer, unwritten) = mpsc::sync_channel(UNWRITTEN);
        let (written, mut durable) = unbounded_channel();
        let (after_sync, unfinished) = (written.clone(), Rc::new(Cell::new(0)));
        std::thread::spawn(move || commit_in_groups(disk, &unwritten, &after_sync));
        let driver = Driver {
            machine,
            clock: self.clock,
            writer,
            written,
            unfinished: unfinished.clone(),
            is_writing: false,
            timer: None,
            step_seconds: metrics::histogram!("sunward_step_seconds", "actor" => self.address.to_string()),
        };
        let actor = driver.start().recipient();
        let mailbox = Mailbox(actor.clone());

        let (mut policies, follower) = (self.policies, actor.clone());
        actix::spawn(async move {
            while policies.changed().await.is_ok() {
                follower.do_send(Feed(Input::Policy(policies.borrow_and_update().clone())));
            }
        });
        let (bus, mut work) = (self.bus.clone(), worker(mailbox.clone()));
        actix::spawn(async move {
            while let Some(Effects { messages, tasks, .. }) = durable.recv().await {
                messages.into_iter().for_each(|envelope| bus.send(&self.address, envelope));
                tasks.into_iter().for_each(&mut work);
                unfinished.update(|count| count - 1);
            }
        });
        actix::spawn(async move {
            while let Some(message) = messages.next().await {
                match (subjects::sender(&message.subject), serde_json::from_slice(&message.payload)) {
                    // Waiting for each to be handled is what bounds the mailbox.
                    (Some(from), Ok(message)) => _ = actor.send(Feed(Input::Message(from, message))).await,
                    _ => {
                        tracing::warn!("ignored an unreadable message on {}", message.subject.escape_debug())
                    }
                }
            }
        });
        Ok(mailbox)
    }
}

/// Everything that queued up during one sync shares the next.
fn commit_in_groups<R, T>(
    mut disk: impl Disk<R>,
    unwritten: &mpsc::Receiver<Effects<R, T>>,
    written: &UnboundedSender<Effects<R, T>>,
) {
    while let Ok(first) = unwritten.recv() {
        let mut group: Vec<_> = [first].into_iter().chain(unwritten.try_iter().take(UNWRITTEN)).collect();
        let records: Vec<_> = group.iter_mut().flat_map(|effects| effects.records.drain(..)).collect();
        if !records.is_empty() {
            let began = Instant::now();
            metrics::counter!("sunward_records_written_total").increment(records.len() as u64);
            if let Err(error) = disk.write(records) {
                // The machine believes what the disk does not hold. Only a restart makes them agree.
                tracing::error!("stopping, as the state cannot be written ({}): {error}", error.kind());
                std::process::exit(1);
            }
            metrics::histogram!("sunward_commit_seconds").record(began.elapsed());
        }
        group.into_iter().for_each(|effects| _ = written.send(effects));
    }
}
