//! The node's GPUs and their health. Each GPU has a numbered slot, by which the scheduler refers to it.
//!
//! The slots are stored on disk. If a GPU vanished and the others were renumbered, two jobs could get the
//! same GPU.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use sunward_domain::Gpus;
use sunward_executor::{Gpu, GpuDriver};
use sunward_protocol::agent::{GpuFault, NodeSettings};
use sunward_scheduler::node::Event;
use tokio::sync::watch;

use super::folder::{self, NodeFolder};
use crate::Error;
use crate::driver::Mailbox;

const POLL_INTERVAL: Duration = Duration::from_secs(2);
/// How often utilisation is reported. The interval is long because each change is sent on to the region.
const UTILISATION_REPORT_INTERVAL: Duration = Duration::from_secs(30);

/// The CUDA name of the device in each slot.
#[derive(Clone)]
pub(super) struct Devices {
    slots: Arc<Mutex<Vec<String>>>,
    pub are_emulated: bool,
}

impl Devices {
    pub fn names(&self, gpus: &[u16]) -> Vec<String> {
        let slots = self.slots.lock().expect("a panic aborts");
        gpus.iter().filter_map(|gpu| slots.get(usize::from(*gpu)).cloned()).collect()
    }
}

pub(super) struct Inventory {
    folder: NodeFolder,
    devices: Devices,
    /// The only devices that may be used, if the operator restricted them.
    allowed: Option<Vec<String>>,
    settings: watch::Receiver<Arc<NodeSettings>>,
    /// The sum of the GPUs' utilisations at the last scan.
    busy: Option<Gpus>,
    /// The driver's error at the last scan, if any.
    driver_error: Option<String>,
}

#[derive(Clone, PartialEq)]
pub(super) struct Report {
    /// The number of occupied slots, including those whose GPU is faulty.
    pub gpus: u16,
    pub faults: Vec<GpuFault>,
}

/// The kernel's id for this boot. Quarantine files record it, so that a reboot ends a quarantine.
fn boot_id() -> String {
    fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default()
}

/// If `card` is in quarantine, returns the reason and the file whose deletion ends the quarantine.
pub(crate) fn quarantined(folder: &NodeFolder, card: &str) -> Option<(PathBuf, String)> {
    let file = folder.quarantine().join(card);
    let (boot, why): (String, String) = folder::read(&file).ok()?;
    (boot == boot_id()).then_some((file, why))
}

impl Inventory {
    pub fn open(
        folder: &NodeFolder,
        allowed: Option<Vec<String>>,
        are_emulated: bool,
        settings: watch::Receiver<Arc<NodeSettings>>,
    ) -> Result<Self, Error> {
        let file = folder.slots();
        let slots = if file.exists() && !are_emulated { folder::read(&file)? } else { Vec::new() };
        let devices = Devices { slots: Mutex::new(slots).into(), are_emulated };
        Ok(Self { folder: folder.clone(), devices, allowed, settings, busy: None, driver_error: None })
    }

    pub fn devices(&self) -> Devices {
        self.devices.clone()
    }

    pub fn first_scan(&mut self) -> Report {
        if !self.devices.are_emulated {
            return self.scan(GpuDriver::open().as_ref());
        }
        let count = self.settings.borrow().gpus;
        let names =
            self.allowed.clone().unwrap_or_else(|| (0..count).map(|index| index.to_string()).collect());
        let gpus = count.min(names.len() as u16);
        *self.devices.slots.lock().expect("a panic aborts") = names;
        Report { gpus, faults: Vec::new() }
    }

    /// Reports changes of the GPUs to the node machine. It runs on its own thread, because driver calls may
    /// block.
    pub fn monitor(mut self, node: Mailbox<Event>) {
        if self.devices.are_emulated {
            return;
        }
        std::thread::spawn(move || {
            let mut last_report = None;
            let mut utilisation_reported_at: Option<Instant> = None;
            loop {
                let driver = GpuDriver::open();
                let mut wait_for_xid = driver.as_ref().ok().map(GpuDriver::watch);
                loop {
                    let report = self.scan(driver.as_ref());
                    if last_report.replace(report.clone()).as_ref() != Some(&report) {
                        report.faults.iter().for_each(|fault| {
                            tracing::warn!("GPU {} gets no work: {}", fault.gpu, fault.why)
                        });
                        node.tell(Event::Devices { gpus: report.gpus, faults: report.faults });
                        // The Xid watch is renewed, so that it includes any card that has reappeared.
                        wait_for_xid = driver.as_ref().ok().map(GpuDriver::watch);
                    }
                    if let Some(busy) = self.busy
                        && utilisation_reported_at
                            .is_none_or(|at| at.elapsed() >= UTILISATION_REPORT_INTERVAL)
                    {
                        utilisation_reported_at = Some(Instant::now());
                        node.tell(Event::Busy(busy));
                    }
                    // After a driver error, the outer loop opens the driver again.
                    if self.driver_error.is_some() {
                        break;
                    }
                    let Some(wait) = &mut wait_for_xid else { break };
                    if let Some((card, why)) = wait(POLL_INTERVAL) {
                        self.quarantine(&card, &why);
                    }
                }
                std::thread::sleep(POLL_INTERVAL);
            }
        });
    }

    fn quarantine(&self, card: &str, why: &str) {
        let folder = self.folder.quarantine();
        let file = folder.join(card);
        let written = fs::create_dir_all(folder).and_then(|()| folder::write(&file, (boot_id(), why)));
        _ = written.inspect_err(|error| {
            tracing::error!("{card} has failed with {why}, and its quarantine cannot be recorded: {error}")
        });
    }

    fn scan(&mut self, driver: Result<&GpuDriver, &String>) -> Report {
        let settings = self.settings.borrow().clone();
        let listing = driver.map_err(String::clone).and_then(|driver| driver.list_gpus(settings.mig));
        let driver_error = listing.as_ref().err().cloned();
        if let Some(problem) = &driver_error
            && driver_error != self.driver_error
            && settings.gpus > 0
        {
            tracing::error!("{problem}; without real GPUs, use --emulate");
        }
        self.driver_error = driver_error;
        let mut slots = self.devices.slots.lock().expect("a panic aborts").clone();
        if let Ok(found) = &listing {
            slots = self.assign_slots(slots, found, settings.gpus.into(), &self.folder.slots());
            self.devices.slots.lock().expect("a panic aborts").clone_from(&slots);
            self.busy = measure(found.iter().filter(|gpu| slots.contains(&gpu.uuid)));
        }
        let fault = |(uuid, gpu): (&String, u16)| {
            let (why, is_fatal) =
                match listing.as_ref().map(|found| found.iter().find(|device| device.uuid == *uuid)) {
                    // This happens after an upgrade of the driver's files. Running jobs are unaffected.
                    Err(problem) => (problem.chars().take(200).collect(), false),
                    Ok(None) => ("it has gone".into(), true),
                    Ok(Some(device)) if device.ecc_errors > 0 => {
                        ("it has had an uncorrected ECC error".into(), true)
                    }
                    Ok(Some(device)) => (quarantined(&self.folder, &device.card)?.1, true),
                };
            Some(GpuFault { gpu, why, is_fatal })
        };
        Report {
            gpus: settings.gpus.min(slots.len() as u16),
            faults: slots.iter().zip(0..settings.gpus).filter_map(fault).collect(),
        }
    }

    /// Assigns slots to newly found devices, and stores the result in `file`. If that write fails, nothing
    /// changes.
    ///
    /// A new device takes the slot of one that has vanished only while the node is idle, since a job may
    /// still hold that slot. Otherwise it takes an unused slot, if there is one.
    fn assign_slots(&self, before: Vec<String>, found: &[Gpu], max_slots: usize, file: &Path) -> Vec<String> {
        let is_allowed = |gpu: &&Gpu| {
            let names = [&gpu.uuid, &gpu.card, &gpu.card_index.to_string()];
            self.allowed.as_ref().is_none_or(|allowed| names.iter().any(|name| allowed.contains(name)))
        };
        let mut slots = before.clone();
        for gpu in found.iter().filter(is_allowed).filter(|gpu| !before.contains(&gpu.uuid)) {
            let is_full = slots.len() >= max_slots;
            match slots
                .iter_mut()
                .find(|uuid| found.iter().all(|gpu| gpu.uuid != **uuid) && self.folder.is_idle())
            {
                Some(vacated) => vacated.clone_from(&gpu.uuid),
                None if is_full => {}
                None => slots.push(gpu.uuid.clone()),
            }
        }
        if slots == before || folder::write(file, &slots).is_ok() { slots } else { before }
    }
}

/// Sets the GPU metrics, and returns the sum of the GPUs' utilisations, rounded to a tenth of a GPU.
fn measure<'a>(gpus: impl Iterator<Item = &'a Gpu>) -> Option<Gpus> {
    let utilisations = gpus.filter_map(|gpu| {
        gpu.memory_used.inspect(|bytes| {
            metrics::gauge!("sunward_gpu_memory_bytes", "gpu" => gpu.uuid.clone()).set(*bytes as f64)
        });
        gpu.utilisation.inspect(|share| {
            metrics::gauge!("sunward_gpu_utilisation", "gpu" => gpu.uuid.clone()).set(*share)
        })
    });
    utilisations
        .reduce(|sum, share| sum + share)
        .map(|sum| Gpus::from_milli((sum * 10.0).round() as u64 * 100))
}
