//! The GPUs that one rank is given, and the names by which its program finds them.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

/// The device files that every CUDA program opens, besides those of its cards.
const CONTROL_FILES: [&str; 3] = ["/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools"];

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct GpuGrant {
    /// The GPUs' UUIDs, or the names of emulated GPUs.
    pub names: Vec<String>,
    /// The GPUs' indices on the machine, or `None` if CUDA may number them differently.
    pub indices: Option<Vec<u32>>,
    /// The device files of the GPUs' cards, or `None` if the machine has no such files.
    pub card_files: Option<Vec<PathBuf>>,
}

/// Which of the machine's GPUs a rank can open.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum GpuView {
    Machine,
    OwnCards,
    /// Only its own GPUs or MIG slices, as in a container.
    OwnDevices,
}

impl GpuGrant {
    /// The value of `CUDA_VISIBLE_DEVICES`. It has numbers wherever they are unambiguous, because vLLM and
    /// DeepSpeed accept nothing else. CUDA numbers only the devices that a program can open.
    pub(crate) fn visible_devices(&self, view: GpuView) -> String {
        let has_slice = self.names.iter().any(|name| name.starts_with("MIG-"));
        let numbers = match view {
            GpuView::OwnCards if has_slice => None,
            GpuView::OwnCards | GpuView::OwnDevices => Some((0..self.names.len() as u32).collect()),
            GpuView::Machine => self.indices.clone(),
        };
        numbers.map_or(self.names.clone(), |numbers| numbers.iter().map(u32::to_string).collect()).join(",")
    }

    /// The device files that a program needs in order to use these GPUs, as far as they exist.
    pub(crate) fn device_files(&self) -> impl Iterator<Item = &Path> {
        let cards = self.card_files.iter().flatten().map(PathBuf::as_path);
        CONTROL_FILES.into_iter().map(Path::new).chain(cards).filter(|file| file.exists())
    }
}
