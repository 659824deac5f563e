//! The shutdown signal for long-running commands.

use tokio::signal::unix::{self, SignalKind};

/// Returns a future that resolves on Ctrl-C or SIGTERM. After this call, those signals no longer
/// terminate the process.
pub fn signal() -> std::io::Result<impl Future<Output = ()>> {
    let mut interrupt = unix::signal(SignalKind::interrupt())?;
    let mut terminate = unix::signal(SignalKind::terminate())?;
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    })
}
