//! Computes demand forecasts on a thread of their own, because training a model takes seconds.

use std::collections::BTreeMap;
use std::sync::mpsc;

use sunward_domain::demand::{ForecastRequest, Notice};
use sunward_forecast::Forecaster;
use sunward_scheduler::region::Event;

use crate::driver::Mailbox;

pub(crate) struct ForecastThread {
    requests: mpsc::Sender<ForecastRequest>,
}

impl ForecastThread {
    pub fn spawn(forecaster: Forecaster, region: Mailbox<Event>) -> Self {
        let (requests, queue) = mpsc::channel();
        std::thread::spawn(move || serve(forecaster, &queue, &region));
        Self { requests }
    }

    pub fn request(&self, request: ForecastRequest) {
        // The thread ends only by a panic, which ends the process.
        _ = self.requests.send(request);
    }
}

/// Answers requests until the queue closes. Of the queued requests with the same step, only the newest is answered.
fn serve(mut forecaster: Forecaster, queue: &mpsc::Receiver<ForecastRequest>, region: &Mailbox<Event>) {
    while let Ok(first) = queue.recv() {
        let queued = std::iter::once(first).chain(queue.try_iter());
        let newest: BTreeMap<_, _> = queued.map(|request| (request.step, request)).collect();
        for request in newest.values() {
            region.tell(Event::Forecast(forecaster.forecast(request)));
        }
    }
}

/// Logs and counts a notice from the forecaster to the operator.
pub(super) fn log_notice(notice: &Notice) {
    metrics::counter!("sunward_forecast_notices_total").increment(1);
    match notice {
        Notice::ModelReplaced { .. } => tracing::info!("{notice}"),
        _ => tracing::warn!("{notice}"),
    }
}
