//! The error of a call to a provider.

use sunward_domain::NodeName;
use sunward_domain::reason::Refusal;
use sunward_scheduler::cluster::Event;

#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub(crate) struct ProviderError {
    pub kind: Refusal,
    /// The cause, for the region's log.
    pub message: String,
}

impl From<String> for ProviderError {
    fn from(message: String) -> Self {
        Self { kind: Refusal::Fault, message }
    }
}

impl ProviderError {
    /// Logs the error of the call that was to do `what`, and counts it. A market that is sold out is working as
    /// it should, so that is no failure.
    pub fn report(&self, what: &str) {
        let message = self.message.escape_debug();
        if self.kind == Refusal::SoldOut {
            metrics::counter!("sunward_provider_sold_out_total").increment(1);
            tracing::info!("the provider is sold out, and did not {what}: {message}");
        } else {
            metrics::counter!("sunward_provider_failures_total").increment(1);
            let cause = if self.kind == Refusal::Quota { "has reached a quota, and " } else { "" };
            tracing::warn!("the provider {cause}failed to {what}: {message}");
        }
    }
}

/// The event for the result of a call to create `node`. A failure is also reported.
pub(super) fn event_of_create(node: NodeName, result: Result<(), ProviderError>) -> Event {
    match result.inspect_err(|error| error.report(&format!("create {node}"))) {
        Ok(()) => Event::Created(node),
        Err(error) => Event::CreateFailed(node, error.kind),
    }
}
