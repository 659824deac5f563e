//! Gets a job's container image onto the node, so that all ranks and attempts of the job run the same one.

use std::io;
use std::time::{Duration, Instant};

use backon::{ExponentialBuilder, Retryable};
use sunward_executor::{ContainerEngine, LocalImage, PullError};
use sunward_protocol::agent::RunOrder;

/// How long a pull is repeated while the registry is unreachable, or limits its rate.
const PULL_TIMEOUT: Duration = Duration::from_secs(600);
/// The same, if the node has another image under the job's tag.
const PULL_TIMEOUT_WITH_SUBSTITUTE: Duration = Duration::from_secs(30);
const BACKOFF: ExponentialBuilder = ExponentialBuilder::new().with_jitter().without_max_times();

/// An image that the node has.
pub(super) struct Image {
    /// The name by which to run it.
    pub name: String,
    pub by_digest: Option<String>,
}

/// Gets the image of `run`, whose job has named it `tag`. `tell_user` adds a line to the job's log.
pub(super) async fn fetch(
    engine: &ContainerEngine,
    tag: &str,
    run: &RunOrder,
    tell_user: impl Fn(&str),
) -> io::Result<Image> {
    let wanted = run.pinned_image.as_deref().unwrap_or(tag);
    if let Some(image) = look_up(engine, wanted).await {
        // The nodes of a gang may have pulled the tag at different times.
        let may_be_stale = run.shape.nodes > 1 && !wanted.contains('@') && image.by_digest.is_some();
        if !may_be_stale || pull(engine, wanted).await.is_err() {
            return Ok(image);
        }
    } else {
        let substitute = if wanted == tag { None } else { look_up(engine, tag).await };
        let timeout = if substitute.is_some() { PULL_TIMEOUT_WITH_SUBSTITUTE } else { PULL_TIMEOUT };
        let began = Instant::now();
        let pulled = (|| pull(engine, wanted))
            .retry(BACKOFF)
            .when(|error| !error.is_refusal && began.elapsed() < timeout)
            .notify(|error, _| tell_user(&format!("cannot pull {wanted} yet: {}", error.message)));
        if let Err(PullError { message, .. }) = pulled.await {
            let problem = format!("cannot pull {wanted}: {message}");
            return substitute
                .inspect(|_| {
                    tell_user(&format!("{problem}; this attempt runs the node's own {tag}, which may differ"))
                })
                .ok_or_else(|| io::Error::other(problem));
        }
    }
    Ok(look_up(engine, wanted).await.unwrap_or_else(|| Image { name: wanted.into(), by_digest: None }))
}

async fn look_up(engine: &ContainerEngine, name: &str) -> Option<Image> {
    let LocalImage { by_digest } = call(engine, name, ContainerEngine::local_image).await?;
    Some(Image { name: name.into(), by_digest })
}

async fn pull(engine: &ContainerEngine, name: &str) -> Result<(), PullError> {
    call(engine, name, ContainerEngine::pull).await
}

/// Calls one of the engine's blocking methods on another thread.
async fn call<T: Send + 'static>(
    engine: &ContainerEngine,
    name: &str,
    method: fn(&ContainerEngine, &str) -> T,
) -> T {
    let (engine, name) = (engine.clone(), name.to_owned());
    tokio::task::spawn_blocking(move || method(&engine, &name)).await.expect("a panic ends the process")
}
