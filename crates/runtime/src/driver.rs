//! Runs one state machine as an actor.
//!
//! ```text
//! NATS, timers, finished tasks → actor → writer thread (group commit) → NATS and tasks
//! ```
//! The actor does not wait for the disk. Its effects queue in order behind the writer, so no message is sent
//! and no task is started before the records that justify it are durable.

use std::cell::Cell;
use std::convert::Infallible;
use std::io;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::rc::Rc;
use std::sync::{Arc, mpsc};
use std::time::{Instant, SystemTime, UNIX_EPOCH};

use actix::{Actor, AsyncContext, Context, Handler, Recipient, SpawnHandle};
use futures::StreamExt;
use sunward_domain::{Duration, Policy, Timestamp};
use sunward_protocol::agent::Address;
use sunward_scheduler::{Effects, Input, Machine};
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio::sync::watch;

use crate::Error;
use crate::bus::{self, Bus};
use crate::leadership::Leadership;

/// The most effects that may wait for a stalled disk. When the queue is full, the whole agent blocks.
const WRITE_QUEUE_CAPACITY: usize = 4096;

pub fn wall_clock() -> Timestamp {
    Timestamp::from_millis(SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_millis() as i64)
}

/// A clock that never jumps: the wall time at start-up, plus the monotonic time since then.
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

/// Durable storage for a machine's records.
pub(crate) trait Disk<Record>: Send + 'static {
    /// Writes `records`, and returns once they are durable.
    fn write(&mut self, records: Vec<Record>) -> io::Result<()>;

    /// What the machine's effects wait for, besides their records.
    fn leadership(&self) -> Leadership {
        Leadership::default()
    }
}

pub(crate) struct NoDisk;

impl Disk<Infallible> for NoDisk {
    fn write(&mut self, _: Vec<Infallible>) -> io::Result<()> {
        Ok(())
    }
}

/// A machine that stores nothing, and acts only while its process leads.
impl Disk<Infallible> for Leadership {
    fn write(&mut self, _: Vec<Infallible>) -> io::Result<()> {
        Ok(())
    }

    fn leadership(&self) -> Leadership {
        self.clone()
    }
}

/// Ends the process after a failed write. Its memory is then ahead of the disk, and only a restart makes the two
/// agree.
pub(crate) fn stop(error: &io::Error) -> ! {
    tracing::error!("stopping, as the state cannot be written ({}): {error}", error.kind());
    std::process::exit(1)
}

/// Replaces the process with a new one that has the same arguments.
pub(crate) fn restart() -> ! {
    let mut arguments = std::env::args_os();
    let name = arguments.next().unwrap_or_default();
    let error =
        std::env::current_exe().map(|program| Command::new(program).arg0(name).args(arguments).exec());
    let (Ok(error) | Err(error)) = error;
    tracing::error!("stopping, as the process must restart and cannot do so by itself: {error}");
    std::process::exit(1)
}

struct MachineInput<Event>(Input<Event>);

impl<Event> actix::Message for MachineInput<Event> {
    type Result = ();
}

/// A handle for sending events to a running machine.
pub(crate) struct Mailbox<Event: Send + 'static>(Recipient<MachineInput<Event>>);

impl<Event: Send> Clone for Mailbox<Event> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<Event: Send> Mailbox<Event> {
    pub fn tell(&self, event: Event) {
        self.0.do_send(MachineInput(Input::Event(event)));
    }
}

struct Driver<M: Machine> {
    machine: M,
    clock: Clock,
    /// The queue to the writer thread.
    writer: mpsc::SyncSender<Effects<M::Record, M::Task>>,
    /// The queue of effects that are ready to be carried out, because their records are durable.
    written: UnboundedSender<Effects<M::Record, M::Task>>,
    /// The number of effects that have entered either queue and have not been carried out yet.
    unfinished: Rc<Cell<usize>>,
    /// Whether the most recent effects went to the writer thread.
    is_writing: bool,
    timer: Option<(Timestamp, SpawnHandle)>,
    step_seconds: metrics::Histogram,
}

impl<M: Machine + Unpin + 'static> Driver<M> {
    fn step(&mut self, input: Input<M::Event>, context: &mut Context<Self>) {
        let began = Instant::now();
        let effects = self.machine.handle(self.clock.now(), input);
        self.step_seconds.record(began.elapsed());
        // The timer is only ever moved earlier. One that fires too soon causes a harmless extra tick.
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
            self.enqueue(effects);
        }
    }

    /// Queues effects. Those that have no records, and no write to wait behind, bypass the writer thread to
    /// save it a wake-up.
    fn enqueue(&mut self, effects: Effects<M::Record, M::Task>) {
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

impl<M: Machine + Unpin + 'static> Handler<MachineInput<M::Event>> for Driver<M> {
    type Result = ();

    fn handle(&mut self, MachineInput(input): MachineInput<M::Event>, context: &mut Context<Self>) {
        self.step(input, context);
    }
}

/// An actor's connections to the rest of the system.
pub(crate) struct Wiring<'a> {
    pub address: Address,
    /// The subject patterns of the senders whose messages the actor receives.
    pub senders: Vec<String>,
    pub bus: &'a Bus,
    pub clock: Clock,
    pub policies: watch::Receiver<Arc<Policy>>,
}

impl Wiring<'_> {
    /// Starts the machine. `worker` receives the machine's mailbox, and returns the function that runs its
    /// tasks.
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
        let (writer, unwritten) = mpsc::sync_channel(WRITE_QUEUE_CAPACITY);
        let (written, mut durable) = unbounded_channel();
        let after_sync = written.clone();
        let unfinished = Rc::new(Cell::new(0));
        let leadership = disk.leadership();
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

        let mut policies = self.policies;
        let policy_recipient = actor.clone();
        actix::spawn(async move {
            while policies.changed().await.is_ok() {
                policy_recipient.do_send(MachineInput(Input::Policy(policies.borrow_and_update().clone())));
            }
        });
        let bus = self.bus.clone();
        let keys = bus.keys.clone();
        let mut work = worker(mailbox.clone());
        actix::spawn(async move {
            while let Some(Effects { messages, tasks, .. }) = durable.recv().await {
                leadership.held().await;
                messages.into_iter().for_each(|envelope| bus.send(&self.address, envelope));
                tasks.into_iter().for_each(&mut work);
                unfinished.update(|count| count - 1);
            }
        });
        actix::spawn(async move {
            while let Some(message) = messages.next().await {
                match bus::read(&keys, &message) {
                    // Waiting until each message is handled keeps the actor's mailbox bounded.
                    Some((from, message)) => {
                        _ = actor.send(MachineInput(Input::Message(from, message))).await
                    }
                    None => {
                        tracing::warn!("ignored an unreadable message on {}", message.subject.escape_debug())
                    }
                }
            }
        });
        Ok(mailbox)
    }
}

/// The writer thread's loop. All the records that were queued during one sync are written in the next.
fn commit_in_groups<R, T>(
    mut disk: impl Disk<R>,
    unwritten: &mpsc::Receiver<Effects<R, T>>,
    written: &UnboundedSender<Effects<R, T>>,
) {
    while let Ok(first) = unwritten.recv() {
        let mut group: Vec<_> =
            [first].into_iter().chain(unwritten.try_iter().take(WRITE_QUEUE_CAPACITY)).collect();
        let records: Vec<_> = group.iter_mut().flat_map(|effects| effects.records.drain(..)).collect();
        if !records.is_empty() {
            let began = Instant::now();
            metrics::counter!("sunward_records_written_total").increment(records.len() as u64);
            disk.write(records).unwrap_or_else(|error| stop(&error));
            metrics::histogram!("sunward_commit_seconds").record(began.elapsed());
        }
        group.into_iter().for_each(|effects| _ = written.send(effects));
    }
}
