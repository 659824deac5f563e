//! Cleans up the processes of an attempt whose supervisor has died, or is about to be killed.

use nix::sys::signal::{Signal, kill};
use sunward_protocol::agent::Exit;

use crate::attempt::MARK;
use crate::{AttemptFolder, Launch, PidLock, tree};

/// Returns how an attempt ended. Call it once the attempt's supervisor has exited.
///
/// If the supervisor left no result, this blocks until the attempt's processes and container are gone.
pub fn collect_exit(folder: &AttemptFolder) -> Exit {
    if let Some(exit) = folder.read_exit() {
        return exit;
    }
    kill_orphans(folder);
    if let Ok(Launch { container: Some(container), .. }) = Launch::read(folder) {
        container.remove_until_gone();
    }
    Exit::Vanished
}

/// Kills an attempt and its supervisor, and leaves no result, as a power cut would.
pub fn abort_attempt(folder: &AttemptFolder) {
    if let Some(supervisor) = PidLock::holder(&folder.lock()) {
        // The supervisor is frozen first, so that it cannot record the kill as the job's own exit.
        _ = kill(supervisor, Signal::SIGSTOP);
        tree::kill_all(|| tree::descendants(supervisor).iter().map(|process| process.pid).collect());
    }
    PidLock::kill_holder(&folder.lock());
    kill_orphans(folder);
}

/// Kills the processes that a dead supervisor left to init. They are found by their container, their cgroup
/// and the attempt's mark in their environment.
fn kill_orphans(folder: &AttemptFolder) {
    let Ok(Launch { program, confinement, container, .. }) = Launch::read(folder) else { return };
    if let Some(container) = container {
        container.remove();
    }
    if let Some(cgroup) = confinement.cgroup {
        cgroup.remove();
    }
    // A job that the first release started has no mark, but the paths in its variables are unique to its attempt.
    let mark = [MARK, "SUNWARD_CHECKPOINT_READY"].iter().find_map(|name| program.env.get_key_value(*name));
    if let Some((name, value)) = mark {
        tree::kill_all(|| tree::with_variable(format!("{name}={value}").as_ref()));
    }
}
