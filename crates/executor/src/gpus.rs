//! The machine's GPUs, as NVIDIA's driver reports them. The NVML library is loaded when it is first needed.

use std::path::PathBuf;
use std::time::Duration;

use nvml_wrapper::bitmasks::event::EventTypes;
use nvml_wrapper::enum_wrappers::device::{EccCounter, MemoryError};
use nvml_wrapper::enums::event::XidError;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::{Device, EventSet, Nvml};

/// A whole GPU, or a MIG slice.
#[derive(Debug, Clone)]
pub struct Gpu {
    pub uuid: String,
    /// The UUID of the physical GPU. For a MIG slice, that is the GPU which contains it.
    pub card: String,
    pub card_index: u32,
    /// The card's device file, such as /dev/nvidia0, or `None` if it has none.
    pub card_file: Option<PathBuf>,
    pub model: String,
    /// The fraction of time spent computing, from 0 to 1. The driver reports none for MIG slices.
    pub utilisation: Option<f64>,
    /// The memory in use, in bytes.
    pub memory_used: Option<u64>,
    /// The number of uncorrected ECC errors since the driver was loaded.
    pub ecc_errors: u64,
}

/// A physical GPU about which the driver has answered with an error.
#[derive(Debug, Clone)]
pub struct FailedCard {
    pub index: u32,
    /// The card's UUID, if the driver still tells it.
    pub uuid: Option<String>,
    pub why: String,
    /// Whether the card has stopped running programs.
    pub is_fatal: bool,
}

/// What the driver has said about each physical GPU.
#[derive(Debug, Clone, Default)]
pub struct Survey {
    pub gpus: Vec<Gpu>,
    pub failed: Vec<FailedCard>,
    /// The number of physical GPUs, including those that have failed or are not of the wanted kind.
    pub cards: u32,
}

/// An error that the driver has reported on a card.
pub struct Xid {
    pub card: String,
    /// The error's number, or `None` if the driver does not know it.
    pub code: Option<u64>,
}

pub struct GpuDriver(Nvml);

/// A queue of Xid errors. It gets only those that happen after it was created.
pub struct XidEvents<'a>(Option<EventSet<'a>>);

impl GpuDriver {
    pub fn open() -> Result<Self, String> {
        Nvml::init().map(Self).map_err(|error| match error {
            NvmlError::LibloadingError(_) => {
                "NVIDIA's driver is not installed: libnvidia-ml.so.1 cannot be loaded".into()
            }
            error => driver_error(&error),
        })
    }

    /// Lists the MIG slices if `wants_slices` is set, and otherwise the GPUs that are not in MIG mode.
    pub fn survey(&self, wants_slices: bool) -> Result<Survey, String> {
        let cards = self.0.device_count().map_err(|error| driver_error(&error))?;
        let mut survey = Survey { cards, ..Survey::default() };
        for index in 0..cards {
            let card = self.0.device_by_index(index);
            let uuid = card.as_ref().ok().and_then(|card| card.uuid().ok());
            match card.and_then(|card| devices_of(&card, index, wants_slices)) {
                Ok(gpus) => survey.gpus.extend(gpus),
                Err(error) => survey.failed.push(FailedCard::new(index, uuid, &error)),
            }
        }
        Ok(survey)
    }

    /// Subscribes to the Xid errors of every card that supports that.
    pub fn watch(&self) -> XidEvents<'_> {
        let indices = 0..self.0.device_count().unwrap_or(0);
        let mut cards: Vec<_> = indices.filter_map(|index| self.0.device_by_index(index).ok()).collect();
        loop {
            match self.register(&cards) {
                Ok(events) => return XidEvents(Some(events)),
                Err(Some(failed)) => _ = cards.remove(failed),
                Err(None) => return XidEvents(None),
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

impl XidEvents<'_> {
    /// The most errors that one call takes, so that a card which reports without end cannot block the caller.
    const MAX_AT_ONCE: usize = 1000;

    /// Waits up to `timeout` for an error, and returns it with all the others that are queued.
    pub fn drain(&self, timeout: Duration) -> Vec<Xid> {
        let mut errors = Vec::new();
        for timeout in std::iter::once(timeout).chain([Duration::ZERO; Self::MAX_AT_ONCE]) {
            match self.0.as_ref().map(|events| events.wait(timeout.as_millis() as u32)) {
                Some(Ok(event)) => {
                    let code =
                        if let Some(XidError::Value(code)) = event.event_data { Some(code) } else { None };
                    errors.extend(event.device.uuid().map(|card| Xid { card, code }));
                }
                Some(Err(NvmlError::Timeout)) => break,
                Some(Err(_)) | None => {
                    std::thread::sleep(timeout);
                    break;
                }
            }
        }
        errors
    }
}

impl FailedCard {
    fn new(index: u32, uuid: Option<String>, error: &NvmlError) -> Self {
        let (why, is_fatal) = match error {
            NvmlError::GpuLost => ("it has gone".into(), true),
            NvmlError::ResetRequired => ("it needs a reset".into(), true),
            error => (driver_error(error), false),
        };
        Self { index, uuid, why, is_fatal }
    }
}

fn driver_error(error: &NvmlError) -> String {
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
    let card_file =
        if_supported(card.minor_number())?.map(|minor| PathBuf::from(format!("/dev/nvidia{minor}")));
    let card_file = card_file.filter(|file| file.exists());
    let describe = |device: &Device| {
        Ok(Gpu {
            uuid: device.uuid()?,
            card: card.uuid()?,
            card_index,
            card_file: card_file.clone(),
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
