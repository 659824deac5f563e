//! The node's GPUs and their health. Each GPU has a numbered slot, by which the scheduler refers to it.
//!
//! The slots are stored on disk. If a GPU vanished and the others were renumbered, two jobs could get the
//! same GPU.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard};

use sunward_domain::Gpus;
use sunward_executor::{FailedCard, Gpu, GpuDriver, GpuGrant, Survey, Xid};
use sunward_protocol::agent::{GpuFault, NodeSettings};
use tokio::sync::watch;
use uuid::Uuid;

use super::folder::{self, NodeFolder};
use crate::Error;

/// The device in each slot, as of the last scan. Clones share it.
#[derive(Clone)]
pub(super) struct Devices {
    slots: Arc<Mutex<Slots>>,
    pub are_emulated: bool,
}

#[derive(Clone, Default)]
struct Slots {
    /// The UUID of each slot's device, or the name of an emulated one.
    names: Vec<String>,
    /// What the driver last said of each device, by UUID.
    known: BTreeMap<String, Gpu>,
    /// Whether CUDA numbers the GPUs as NVML does, which it need not while a card is sliced, faulty or missing.
    are_indices_reliable: bool,
    /// The slots of the real GPUs that have no fault.
    sound: Vec<u16>,
}

impl Devices {
    fn slots(&self) -> MutexGuard<'_, Slots> {
        self.slots.lock().expect("a panic aborts")
    }

    /// Describes the devices in these slots for a rank that is given them.
    pub fn grant(&self, gpus: &[u16]) -> GpuGrant {
        let slots = self.slots();
        let names: Vec<_> =
            gpus.iter().filter_map(|gpu| slots.names.get(usize::from(*gpu)).cloned()).collect();
        let known = || names.iter().map(|name| slots.known.get(name));
        let indices = known().map(|gpu| Some(gpu?.card_index)).collect::<Option<_>>();
        let card_files = known().map(|gpu| gpu?.card_file.clone()).collect::<Option<_>>();
        GpuGrant {
            indices: indices.filter(|_| slots.are_indices_reliable),
            card_files: card_files.filter(|_| slots.known.values().any(|gpu| gpu.card_file.is_some())),
            names,
        }
    }

    /// The slots of the real GPUs that have no fault.
    pub fn sound(&self) -> Vec<u16> {
        self.slots().sound.clone()
    }
}

pub(super) struct Inventory {
    folder: NodeFolder,
    devices: Devices,
    /// The only devices that may be used, if the operator restricted them.
    allowed: Option<Vec<String>>,
    settings: watch::Receiver<Arc<NodeSettings>>,
    /// The driver's error at the last scan, if any.
    driver_error: Option<String>,
}

/// The result of a scan.
#[derive(Default)]
pub(super) struct Report {
    /// The number of occupied slots, including those whose GPU is faulty.
    pub gpus: u16,
    pub faults: Vec<GpuFault>,
    /// The sum of the GPUs' utilisations, if the driver measures them.
    pub busy: Option<Gpus>,
    /// The UUIDs of the cards that have answered, or `None` if the driver as a whole has not.
    pub cards: Option<Vec<String>>,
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
        let names = if file.exists() && !are_emulated { folder::read(&file)? } else { Vec::new() };
        let devices = Devices { slots: Mutex::new(Slots { names, ..Slots::default() }).into(), are_emulated };
        Ok(Self { folder: folder.clone(), devices, allowed, settings, driver_error: None })
    }

    pub fn devices(&self) -> Devices {
        self.devices.clone()
    }

    /// Scans the real GPUs, or names the emulated ones in the form that a job gets on a real node.
    pub fn first_scan(&mut self) -> Report {
        if !self.devices.are_emulated {
            return self.scan(GpuDriver::open().as_ref());
        }
        let NodeSettings { gpus: count, mig, .. } = **self.settings.borrow();
        let name = |index: u16| {
            if mig { format!("MIG-{}", Uuid::from_u128(index.into())) } else { index.to_string() }
        };
        let names = self.allowed.clone().unwrap_or_else(|| (0..count).map(name).collect());
        let gpus = count.min(names.len() as u16);
        self.devices.slots().names = names;
        Report { gpus, ..Report::default() }
    }

    /// Quarantines the card of an Xid error, unless the error is harmless. Returns whether it did.
    pub fn on_xid(&self, Xid { card, code }: Xid) -> bool {
        let why = code.map_or_else(|| "an unknown Xid".into(), |code| format!("Xid {code}"));
        if code.is_some_and(|code| !self.settings.borrow().xids.is_fault(code)) {
            tracing::info!("{card} has reported {why}, and stays in service");
            return false;
        }
        // The first error is kept, because the later ones are usually its consequences.
        if quarantined(&self.folder, &card).is_some() {
            return false;
        }
        let folder = self.folder.quarantine();
        let file = folder.join(&card);
        let written = fs::create_dir_all(folder).and_then(|()| folder::write(&file, (boot_id(), &why)));
        let log = |error: &_| {
            tracing::error!("{card} has failed with {why}, and its quarantine cannot be recorded: {error}")
        };
        written.inspect_err(log).is_ok()
    }

    pub fn scan(&mut self, driver: Result<&GpuDriver, &String>) -> Report {
        let settings = self.settings.borrow().clone();
        let survey = driver.map_err(String::clone).and_then(|driver| driver.survey(settings.mig));
        let driver_error = survey.as_ref().err().cloned();
        if let Some(problem) = &driver_error
            && driver_error != self.driver_error
            && settings.gpus > 0
        {
            tracing::error!("{problem}; without real GPUs, use --emulate");
        }
        self.driver_error = driver_error;
        let mut slots = self.devices.slots().clone();
        let mut report = Report::default();
        if let Ok(Survey { gpus: found, cards, .. }) = &survey {
            slots.names = self.assign_slots(slots.names, found, settings.gpus.into(), &self.folder.slots());
            slots.known.extend(found.iter().map(|gpu| (gpu.uuid.clone(), gpu.clone())));
            let is_found = |name: &String| found.iter().any(|gpu| gpu.uuid == *name);
            slots.are_indices_reliable =
                !settings.mig && found.len() == *cards as usize && slots.names.iter().all(is_found);
            report.busy = measure(found.iter().filter(|gpu| slots.names.contains(&gpu.uuid)));
            report.cards = Some(found.iter().map(|gpu| gpu.card.clone()).collect());
        }
        report.gpus = settings.gpus.min(slots.names.len() as u16);
        let fault =
            |(uuid, slot): (&String, u16)| self.fault_of(slot, uuid, slots.known.get(uuid), survey.as_ref());
        report.faults = slots.names.iter().zip(0..report.gpus).filter_map(fault).collect();
        slots.sound =
            (0..report.gpus).filter(|slot| report.faults.iter().all(|fault| fault.gpu != *slot)).collect();
        *self.devices.slots() = slots;
        report
    }

    /// The fault of the device `uuid`, if it has one. `known` is what the driver last said of it.
    fn fault_of(
        &self,
        slot: u16,
        uuid: &str,
        known: Option<&Gpu>,
        survey: Result<&Survey, &String>,
    ) -> Option<GpuFault> {
        let card = known.map_or(uuid, |gpu| &gpu.card);
        if let Some((_, why)) = quarantined(&self.folder, card) {
            return Some(GpuFault { is_quarantine: true, ..GpuFault::fatal(slot, why) });
        }
        let survey = match survey {
            Ok(survey) => survey,
            // This happens after an upgrade of the driver's files. Running jobs are unaffected.
            Err(problem) => return Some(GpuFault::for_new_work(slot, format!("{problem:.200}"))),
        };
        if let Some(gpu) = survey.gpus.iter().find(|gpu| gpu.uuid == uuid) {
            return (gpu.ecc_errors > 0)
                .then(|| GpuFault::fatal(slot, "it has had an uncorrected ECC error"));
        }
        // After a restart, the agent may be unable to tell which of the failed cards the device is on.
        let may_be_its_card = |failed: &&FailedCard| match (&failed.uuid, known) {
            (Some(failed), _) if known.is_some() || !uuid.starts_with("MIG-") => failed == card,
            (_, known) => known.is_none_or(|gpu| gpu.card_index == failed.index),
        };
        Some(match survey.failed.iter().filter(may_be_its_card).min_by_key(|failed| failed.is_fatal) {
            Some(failed) => {
                GpuFault { is_fatal: failed.is_fatal, ..GpuFault::for_new_work(slot, &failed.why) }
            }
            None => GpuFault::fatal(slot, "it has gone"),
        })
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
