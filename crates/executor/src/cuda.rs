//! A test of whether a job could use CUDA on a GPU.
//!
//! That NVML lists a GPU does not show it. CUDA also needs the module `nvidia-uvm`, device files that the job's user
//! may open, and on a machine with NVSwitch, a running Fabric Manager.

use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::{Command, Stdio};

use nix::unistd::Uid;
use serde::{Deserialize, Serialize};
use sunward_protocol::agent::NodeSettings;

use crate::environment::{gpu_variables, inherited_variables};
use crate::gpu_grant::GpuView;
use crate::{COMMAND, GpuGrant, User, namespace};

/// Loads `nvidia-uvm` and creates its device files, if this process is root.
///
/// CUDA does that itself through a set-uid program, which a job may not use.
pub fn create_uvm_device() {
    if Uid::effective().is_root() && !Path::new("/dev/nvidia-uvm").exists() {
        _ = Command::new("nvidia-modprobe").args(["-u", "-c", "0"]).stdin(Stdio::null()).output();
    }
}

/// A process that initialises CUDA as a job would: as an unprivileged user, and with the same view of the devices.
#[derive(Serialize, Deserialize)]
pub struct CudaProbe {
    user: Option<User>,
    gpus: GpuGrant,
    hides_other_gpus: bool,
}

impl CudaProbe {
    /// Returns the command that tests `gpus`. If it fails, the last line of its stderr says why.
    pub fn command(sunward: &Path, settings: &NodeSettings, gpus: GpuGrant, can_mount: bool) -> Command {
        let mut user = User::for_probe();
        // If every job runs as a real account, the operator may have put those accounts in the devices' group.
        if let Some(user) = user.as_mut().filter(|_| settings.accounts.covers_everyone()) {
            user.groups.extend(gpus.device_files().filter_map(|file| Some(file.metadata().ok()?.gid())));
        }
        let hides_other_gpus = can_mount && namespace::cards_to_show(&gpus).is_some();
        let view = if hides_other_gpus { GpuView::OwnCards } else { GpuView::Machine };
        let mut command = Command::new(sunward);
        command.env_clear().envs(inherited_variables(settings)).envs(&settings.env);
        command.envs(gpu_variables(&gpus, view));
        let probe =
            serde_json::to_string(&Self { user, gpus, hides_other_gpus }).expect("a probe is plain data");
        command.args([COMMAND, "cuda", &probe]);
        command
    }

    /// The part of the test that runs in the child process.
    pub(crate) fn run(self) -> io::Result<()> {
        if let Some(cards) = self.gpus.card_files.as_ref().filter(|_| self.hides_other_gpus) {
            namespace::unshare_mounts().and_then(|()| namespace::hide_other_gpus(cards))?;
        }
        self.user.iter().try_for_each(User::assume)?;
        // A change of user leaves /proc/self to root until the next exec, and CUDA writes there.
        nix::sys::prctl::set_dumpable(true)?;
        for file in self.gpus.device_files() {
            File::options().read(true).write(true).open(file).map_err(|error| {
                io::Error::other(format!("a job's user cannot open {}: {error}", file.display()))
            })?;
        }
        initialise().map_err(io::Error::other)
    }
}

fn initialise() -> Result<(), String> {
    // cudarc panics if it cannot load the library.
    std::panic::set_hook(Box::new(|_| {}));
    let result = std::panic::catch_unwind(cudarc::driver::result::init)
        .map_err(|_| "a job's user cannot load libcuda.so.1; install that part of NVIDIA's driver")?;
    result.map_err(|error| {
        let code = error.0 as u32;
        let mend = match code {
            802 => "start nvidia-fabricmanager",
            803 | 804 => "the driver's library and its kernel module do not match, so reboot",
            _ if !Path::new("/dev/nvidia-uvm").exists() => "run `nvidia-modprobe -u -c 0` as root",
            _ => "see `dmesg`",
        };
        format!("CUDA does not start (error {code}); {mend}")
    })
}
