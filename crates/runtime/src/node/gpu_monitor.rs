//! Reports changes of the GPUs to the node machine. It runs on its own thread, because driver calls may block.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use sunward_executor::GpuDriver;
use sunward_protocol::agent::GpuFault;
use sunward_scheduler::node::Event;
use tokio::sync::oneshot;

use super::inventory::{Inventory, Report};
use crate::driver::Mailbox;

const SCAN_INTERVAL: Duration = Duration::from_secs(2);
/// How long one wait for Xid errors lasts, and so how soon a request for a scan is seen.
const XID_WAIT: Duration = Duration::from_millis(100);
/// How long a request for a scan waits for a driver that may hang.
const SCAN_TIMEOUT: Duration = Duration::from_secs(5);
/// How often utilisation is reported. The interval is long because each change is sent on to the region.
const UTILISATION_REPORT_INTERVAL: Duration = Duration::from_secs(30);

/// A handle to the thread.
pub(super) struct GpuMonitor(mpsc::Sender<oneshot::Sender<()>>);

struct Scanner {
    inventory: Inventory,
    node: Mailbox<Event>,
    /// The requests for a scan, each with the channel on which to confirm it.
    requests: mpsc::Receiver<oneshot::Sender<()>>,
    last_reported: Option<(u16, Vec<GpuFault>)>,
    utilisation_reported_at: Option<Instant>,
}

impl GpuMonitor {
    /// Starts the thread, unless the GPUs are emulated.
    pub fn start(inventory: Inventory, node: Mailbox<Event>) -> Self {
        let (sender, requests) = mpsc::channel();
        if !inventory.devices().are_emulated {
            let mut scanner =
                Scanner { inventory, node, requests, last_reported: None, utilisation_reported_at: None };
            std::thread::spawn(move || {
                loop {
                    match GpuDriver::open() {
                        Ok(driver) => scanner.follow(&driver),
                        Err(problem) => _ = scanner.scan(Err(&problem)),
                    }
                    // Without a driver there is nothing new to report, so a request only ends the pause.
                    if let Err(RecvTimeoutError::Disconnected) = scanner.requests.recv_timeout(SCAN_INTERVAL)
                    {
                        return;
                    }
                }
            });
        }
        Self(sender)
    }

    /// Returns once the node machine has been sent the result of a scan that began after this call.
    pub async fn report(&self) {
        let (done, confirmation) = oneshot::channel();
        _ = self.0.send(done);
        _ = tokio::time::timeout(SCAN_TIMEOUT, confirmation).await;
    }
}

impl Scanner {
    /// Watches the GPUs until the driver stops answering, after which it must be opened again.
    fn follow(&mut self, driver: &GpuDriver) {
        let mut events = driver.watch();
        let mut cards = self.scan(Ok(driver));
        let mut scanned_at = Instant::now();
        while cards.is_some() {
            let requests: Vec<_> = self.requests.try_iter().collect();
            let errors = events.drain(if requests.is_empty() { XID_WAIT } else { Duration::ZERO });
            let quarantined =
                errors.into_iter().map(|xid| self.inventory.on_xid(xid)).filter(|is_new| *is_new).count();
            if quarantined == 0 && requests.is_empty() && scanned_at.elapsed() < SCAN_INTERVAL {
                continue;
            }
            scanned_at = Instant::now();
            let before = std::mem::replace(&mut cards, self.scan(Ok(driver)));
            requests.into_iter().for_each(|done| _ = done.send(()));
            // A card that has appeared needs a new subscription, which does not get the old one's errors.
            if before != cards {
                let old = std::mem::replace(&mut events, driver.watch());
                old.drain(Duration::ZERO).into_iter().for_each(|xid| _ = self.inventory.on_xid(xid));
            }
        }
    }

    /// Scans the GPUs and reports what has changed. Returns the cards that answer.
    fn scan(&mut self, driver: Result<&GpuDriver, &String>) -> Option<Vec<String>> {
        let Report { gpus, faults, busy, cards } = self.inventory.scan(driver);
        if self.last_reported.replace((gpus, faults.clone())) != self.last_reported {
            faults.iter().for_each(|fault| tracing::warn!("GPU {} gets no work: {}", fault.gpu, fault.why));
            self.node.tell(Event::Devices { gpus, faults });
        }
        if let Some(busy) = busy
            && self.utilisation_reported_at.is_none_or(|at| at.elapsed() >= UTILISATION_REPORT_INTERVAL)
        {
            self.utilisation_reported_at = Some(Instant::now());
            self.node.tell(Event::Busy(busy));
        }
        cards
    }
}
