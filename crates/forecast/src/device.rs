//! The choice of device, CPU or GPU, on which the neural networks run.

use std::str::FromStr;

use crate::Error;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum DeviceChoice {
    /// Use a GPU if this build supports CUDA and the machine has one, and the CPU otherwise.
    #[default]
    Auto,
    Cpu,
    Cuda,
}

impl FromStr for DeviceChoice {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.to_ascii_lowercase().as_str() {
            "auto" => Ok(Self::Auto),
            "cpu" => Ok(Self::Cpu),
            "cuda" => Ok(Self::Cuda),
            _ => Err("use auto, cpu or cuda"),
        }
    }
}

#[derive(Debug, Clone)]
pub struct Device(pub(crate) candle_core::Device);

impl Device {
    pub const CPU: Self = Self(candle_core::Device::Cpu);

    pub fn open(choice: DeviceChoice) -> Result<Self, Error> {
        let gpu = || candle_core::Device::new_cuda(0).map(Self);
        match choice {
            DeviceChoice::Cpu => Ok(Self::CPU),
            DeviceChoice::Auto => Ok(gpu().unwrap_or(Self::CPU)),
            DeviceChoice::Cuda if cfg!(feature = "cuda") => gpu().map_err(Error::NoGpu),
            DeviceChoice::Cuda => Err(Error::NotBuiltForCuda),
        }
    }
}
