//! The machine's GPUs, as NVIDIA's driver reports them. The NVML library is loaded when it is first needed.

use std::time::Duration;

use nvml_wrapper::bitmasks::event::EventTypes;
use nvml_wrapper::enum_wrappers::device::{EccCounter, MemoryError};
use nvml_wrapper::enums::event::XidError;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::{Device, EventSet, Nvml};

/// Xid errors that a program's own bug causes, such as a bad address. They do not indicate a faulty device.
const HARMLESS_XIDS: [u64; 6] = [13, 31, 43, 45, 68, 109];

/// A whole GPU, or a MIG slice.
#[derive(Debug, Clone)]
pub struct Gpu {
    pub uuid: String,
    /// The UUID of the physical GPU. For a MIG slice, that is the GPU which contains it.
    pub card: String,
    pub card_index: u32,
    pub model: String,
    /// The fraction of time spent computing, from 0 to 1. The driver reports none for MIG slices.
    pub utilisation: Option<f64>,
    /// The memory in use, in bytes.
    pub memory_used: Option<u64>,
    /// The number of uncorrected ECC errors since the driver was loaded.
    pub ecc_errors: u64,
}

pub struct GpuDriver(Nvml);

impl GpuDriver {
    pub fn open() -> Result<Self, String> {
        Nvml::init().map(Self).map_err(|error| match error {
            NvmlError::LibloadingError(_) => {
                "NVIDIA's driver is not installed: libnvidia-ml.so.1 cannot be loaded".into()
            }
            error => driver_error(error),
        })
    }

    /// The physical GPUs with their indexes, except any that has fallen off the bus.
    fn cards(&self) -> Result<impl Iterator<Item = (u32, Device<'_>)>, String> {
        let count = self.0.device_count().map_err(driver_error)?;
        Ok((0..count).filter_map(|index| Some((index, self.0.device_by_index(index).ok()?))))
    }

    /// Lists the MIG slices if `wants_slices` is set, and otherwise the GPUs that are not in MIG mode.
    pub fn list_gpus(&self, wants_slices: bool) -> Result<Vec<Gpu>, String> {
        let mut gpus = Vec::new();
        for (index, card) in self.cards()? {
            match devices_of(&card, index, wants_slices) {
                Err(NvmlError::GpuLost) => {}
                devices => gpus.extend(devices.map_err(driver_error)?),
            }
        }
        Ok(gpus)
    }

    /// Returns a function that waits, up to a timeout, for an Xid error that indicates a faulty card. That
    /// function returns the card's UUID and the error's name.
    pub fn watch(&self) -> impl FnMut(Duration) -> Option<(String, String)> {
        let mut cards: Vec<_> = self.cards().into_iter().flatten().map(|(_, card)| card).collect();
        let events = loop {
            match self.register(&cards) {
                Ok(events) => break Some(events),
                Err(Some(failed)) => _ = cards.remove(failed),
                Err(None) => break None,
            }
        };
        move |timeout| match events.as_ref().map(|events| events.wait(timeout.as_millis() as u32)) {
            Some(Ok(event)) => match event.event_data? {
                XidError::Value(xid) if HARMLESS_XIDS.contains(&xid) => None,
                XidError::Value(xid) => Some((event.device.uuid().ok()?, format!("Xid {xid}"))),
                XidError::Unknown => Some((event.device.uuid().ok()?, "an unknown Xid".into())),
            },
            Some(Err(NvmlError::Timeout)) => None,
            Some(Err(_)) | None => {
                std::thread::sleep(timeout);
                None
            }
        }
    }

    /// Registers `cards` for Xid events. If one card fails, NVML frees the whole set, and the error is that
    /// card's index.
    fn register<'a>(&'a self, cards: &[Device<'a>]) -> Result<EventSet<'a>, Option<usize>> {
        let empty = self.0.create_event_set().map_err(|_| None)?;
        cards.iter().enumerate().try_fold(empty, |events, (index, card)| {
            card.register_events(EventTypes::CRITICAL_XID_ERROR, events).map_err(|_| Some(index))
        })
    }
}

fn driver_error(error: NvmlError) -> String {
    format!("NVIDIA's driver does not answer: {error}")
}

/// Turns "not supported" into `None`, because some cards and drivers lack ECC or MIG.
fn if_supported<T>(answer: Result<T, NvmlError>) -> Result<Option<T>, NvmlError> {
    match answer {
        Err(NvmlError::NotSupported | NvmlError::NoPermission | NvmlError::FailedToLoadSymbol(_)) => Ok(None),
        answer => answer.map(Some),
    }
}

fn devices_of(card: &Device, card_index: u32, wants_slices: bool) -> Result<Vec<Gpu>, NvmlError> {
    let ecc_errors =
        if_supported(card.total_ecc_errors(MemoryError::Uncorrected, EccCounter::Volatile))?.unwrap_or(0);
    let describe = |device: &Device| {
        Ok(Gpu {
            uuid: device.uuid()?,
            card: card.uuid()?,
            card_index,
            model: device.name().unwrap_or_default(),
            utilisation: device.utilization_rates().ok().map(|rates| f64::from(rates.gpu) / 100.0),
            memory_used: device.memory_info().ok().map(|memory| memory.used),
            ecc_errors,
        })
    };
    match (wants_slices, if_supported(card.mig_mode())?.is_some_and(|mode| mode.current == 1)) {
        (false, false) => Ok(vec![describe(card)?]),
        (true, true) => {
            // The count is the number of slots for slices, and some slots are empty.
            let slots = (0..card.mig_device_count()?).map(|index| card.mig_device_by_index(index));
            let slices =
                slots.filter(|slice| !matches!(slice, Err(NvmlError::NotFound | NvmlError::NoPermission)));
            slices.map(|slice| describe(&slice?)).collect()
        }
        _ => Ok(Vec::new()),
    }
}
