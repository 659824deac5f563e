//! How a command that runs until it is stopped hears of that.

use tokio::signal::unix::{self, SignalKind};

/// Resolves on Ctrl-C or SIGTERM, which from this call on no longer end the process by themselves.
pub fn signal() -> std::io::Result<impl Future<Output = ()>> {
    let (mut interrupt, mut terminate) =
        (unix::signal(SignalKind::interrupt())?, unix::signal(SignalKind::terminate())?);
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    })
}
