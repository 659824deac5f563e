//! What NVIDIA's driver says of the machine's GPUs. Its library is loaded when first needed.

use std::time::Duration;

use nvml_wrapper::bitmasks::event::EventTypes;
use nvml_wrapper::enum_wrappers::device::{EccCounter, MemoryError};
use nvml_wrapper::enums::event::XidError;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::{Device, EventSet, Nvml};

/// A program's own mistakes, such as a bad address. The device is none the worse for them.
const HARMLESS_XIDS: [u64; 6] = [13, 31, 43, 45, 68, 109];

/// A whole GPU, or a MIG slice.
#[derive(Debug, Clone)]
pub struct Gpu {
    pub uuid: String,
    /// The UUID of the whole GPU.
    pub card: String,
    pub card_index: u32,
    pub model: String,
    /// From 0 to 1. The driver has none for slices.
    pub utilisation: Option<f64>,
    pub memory_used: Option<u64>,
    /// Uncorrected, since the driver was loaded.
    pub ecc_errors: u64,
}

pub struct GpuDriver(Nvml);

impl GpuDriver {
    pub fn open() -> Result<Self, String> {
        Nvml::init().map(Self).map_err(|error| match error {
            NvmlError::LibloadingError(_) => {
                "NVIDIA's driver is not installed: libnvidia-ml.so.1 cannot be loaded".into()
            }
            error => unanswered(error),
        })
    }

    /// A GPU that has fallen off its bus is not among them.
    fn cards(&self) -> Result<impl Iterator<Item = (u32, Device<'_>)>, String> {
        let count = self.0.device_count().map_err(unanswered)?;
        Ok((0..count).filter_map(|index| Some((index, self.0.device_by_index(index).ok()?))))
    }

    /// The MIG slices, or else the GPUs that are not sliced.
    pub fn survey(&self, wants_slices: bool) -> Result<Vec<Gpu>, String> {
        let mut gpus = Vec::new();
        for (index, card) in self.cards()? {
            match devices_of(&card, index, wants_slices) {
                Err(NvmlError::GpuLost) => {}
                devices => gpus.extend(devices.map_err(unanswered)?),
            }
        }
        Ok(gpus)
    }

    /// Returns what waits, for as long as it is told, for an Xid that is the fault of a card.
    pub fn watch(&self) -> impl FnMut(Duration) -> Option<(String, String)> {
        let mut cards: Vec<_> = self.cards().into_iter().flatten().map(|(_, card)| card).collect();
        let events = loop {
            match self.register(&cards) {
                Ok(events) => break Some(events),
                Err(Some(refuser)) => _ = cards.remove(refuser),
                Err(None) => break None,
            }
        };
        move |patience| match events.as_ref().map(|events| events.wait(patience.as_millis() as u32)) {
            Some(Ok(event)) => match event.event_data? {
                XidError::Value(xid) if HARMLESS_XIDS.contains(&xid) => None,
                XidError::Value(xid) => Some((event.device.uuid().ok()?, format!("Xid {xid}"))),
                XidError::Unknown => Some((event.device.uuid().ok()?, "an unknown Xid".into())),
            },
            Some(Err(NvmlError::Timeout)) => None,
            Some(Err(_)) | None => {
                std::thread::sleep(patience);
                None
            }
        }
    }

    /// A card that refuses takes the whole set with it, and is named by its place.
    fn register<'a>(&'a self, cards: &[Device<'a>]) -> Result<EventSet<'a>, Option<usize>> {
        let empty = self.0.create_event_set().map_err(|_| None)?;
        cards.iter().enumerate().try_fold(empty, |events, (place, card)| {
            card.register_events(EventTypes::CRITICAL_XID_ERROR, events).map_err(|_| Some(place))
        })
    }
}

fn unanswered(error: NvmlError) -> String {
    format!("NVIDIA's driver does not answer: {error}")
}

/// Not every card has ECC or MIG, nor every driver.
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
            // The count is of places for slices, some of which are empty.
            let places = (0..card.mig_device_count()?).map(|place| card.mig_device_by_index(place));
            let slices =
                places.filter(|slice| !matches!(slice, Err(NvmlError::NotFound | NvmlError::NoPermission)));
            slices.map(|slice| describe(&slice?)).collect()
        }
        _ => Ok(Vec::new()),
    }
}
