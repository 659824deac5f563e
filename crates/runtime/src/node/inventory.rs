//! The node's GPUs, each in a numbered slot, and which of them are fit for work.
//!
//! Slots are on disk. Were a GPU to vanish and the others move up, running jobs would share theirs.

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

const LOOK_EVERY: Duration = Duration::from_secs(2);
/// Each change of utilisation goes all the way to the region.
const REPORT_USE_EVERY: Duration = Duration::from_secs(30);

/// What CUDA calls the device in each slot.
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
    allowed: Option<Vec<String>>,
    settings: watch::Receiver<Arc<NodeSettings>>,
    busy: Option<Gpus>,
    complaint: Option<String>,
}

type Report = (u16, Vec<GpuFault>);

/// A quarantine lasts until its file is deleted, or the machine starts again.
fn boot_id() -> String {
    fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default()
}

/// The file that keeps `card` out of use, and the reason.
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
        let slots = Some(folder.slots())
            .filter(|file| file.exists() && !are_emulated)
            .as_deref()
            .map(folder::read)
            .transpose()?;
        let devices = Devices { slots: Mutex::new(slots.unwrap_or_default()).into(), are_emulated };
        Ok(Self { folder: folder.clone(), devices, allowed, settings, busy: None, complaint: None })
    }

    pub fn devices(&self) -> Devices {
        self.devices.clone()
    }

    pub fn first_look(&mut self) -> Report {
        if !self.devices.are_emulated {
            return self.look(GpuDriver::open().as_ref());
        }
        let count = self.settings.borrow().gpus;
        let names =
            self.allowed.clone().unwrap_or_else(|| (0..count).map(|index| index.to_string()).collect());
        let gpus = count.min(names.len() as u16);
        *self.devices.slots.lock().expect("a panic aborts") = names;
        (gpus, Vec::new())
    }

    /// Calls to the driver may block, so they have a thread to themselves.
    pub fn keep_watch(mut self, node: Mailbox<Event>) {
        if self.devices.are_emulated {
            return;
        }
        std::thread::spawn(move || {
            let (mut told, mut told_use_at) = (None, None::<Instant>);
            loop {
                let driver = GpuDriver::open();
                let mut wait_for_xid = driver.as_ref().ok().map(GpuDriver::watch);
                loop {
                    let report = self.look(driver.as_ref());
                    if told.replace(report.clone()).as_ref() != Some(&report) {
                        report.1.iter().for_each(|fault| {
                            tracing::warn!("GPU {} gets no work: {}", fault.gpu, fault.why)
                        });
                        node.tell(Event::Devices { gpus: report.0, faults: report.1 });
                        // A card that has come back is not among those watched.
                        wait_for_xid = driver.as_ref().ok().map(GpuDriver::watch);
                    }
                    if let Some(busy) =
                        self.busy.filter(|_| told_use_at.is_none_or(|at| at.elapsed() >= REPORT_USE_EVERY))
                    {
                        told_use_at = Some(Instant::now());
                        node.tell(Event::Busy(busy));
                    }
                    let Some(wait) = wait_for_xid.as_mut().filter(|_| self.complaint.is_none()) else {
                        break;
                    };
                    wait(LOOK_EVERY).into_iter().for_each(|(card, why)| self.quarantine(&card, &why));
                }
                std::thread::sleep(LOOK_EVERY);
            }
        });
    }

    fn quarantine(&self, card: &str, why: &str) {
        let (folder, file) = (self.folder.quarantine(), self.folder.quarantine().join(card));
        let written = fs::create_dir_all(folder).and_then(|()| folder::write(&file, (boot_id(), why)));
        _ = written.inspect_err(|error| {
            tracing::error!("{card} has failed with {why}, and that cannot be kept: {error}")
        });
    }

    fn look(&mut self, driver: Result<&GpuDriver, &String>) -> Report {
        let settings = self.settings.borrow().clone();
        let survey = driver.map_err(String::clone).and_then(|driver| driver.list_gpus(settings.mig));
        let complaint = survey.as_ref().err().cloned();
        if std::mem::replace(&mut self.complaint, complaint.clone()) != complaint && settings.gpus > 0 {
            complaint.inspect(|problem| tracing::error!("{problem}; without real GPUs, use --emulate"));
        }
        let mut slots = self.devices.slots.lock().expect("a panic aborts").clone();
        if let Ok(found) = &survey {
            slots = self.seat(slots, found, settings.gpus.into(), &self.folder.slots());
            self.devices.slots.lock().expect("a panic aborts").clone_from(&slots);
            self.busy = measure(found.iter().filter(|gpu| slots.contains(&gpu.uuid)));
        }
        let fault = |(uuid, gpu): (&String, u16)| {
            let (why, is_fatal) =
                match survey.as_ref().map(|found| found.iter().find(|device| device.uuid == *uuid)) {
                    // As after an upgrade of the driver's files. What runs goes on running.
                    Err(problem) => (problem.chars().take(200).collect(), false),
                    Ok(None) => ("it has gone".into(), true),
                    Ok(Some(device)) if device.ecc_errors > 0 => {
                        ("it has had an uncorrected ECC error".into(), true)
                    }
                    Ok(Some(device)) => (quarantined(&self.folder, &device.card)?.1, true),
                };
            Some(GpuFault { gpu, why, is_fatal })
        };
        (
            settings.gpus.min(slots.len() as u16),
            slots.iter().zip(0..settings.gpus).filter_map(fault).collect(),
        )
    }

    /// A new device takes a free slot, or that of one which has gone, once nothing can still be running there.
    fn seat(&self, before: Vec<String>, found: &[Gpu], most: usize, file: &Path) -> Vec<String> {
        let is_allowed = |gpu: &&Gpu| {
            let names = [&gpu.uuid, &gpu.card, &gpu.card_index.to_string()];
            self.allowed.as_ref().is_none_or(|allowed| names.iter().any(|name| allowed.contains(name)))
        };
        let mut slots = before.clone();
        for gpu in found.iter().filter(is_allowed).filter(|gpu| !before.contains(&gpu.uuid)) {
            let is_full = slots.len() >= most;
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

/// Sets the gauges, and returns the sum of the utilisations.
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
