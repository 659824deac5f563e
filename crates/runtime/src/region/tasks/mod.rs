//! Runs the tasks that the region's state machine starts, and sends their results back to it as events.

mod forecast;
mod notifier;
mod off_site;
mod prefetch;
mod transfers;

use std::rc::Rc;

use sunward_scheduler::region::Task;

pub(super) use self::forecast::ForecastThread;
pub(super) use self::notifier::Notifier;
pub(super) use self::off_site::OffSiteCopier;
pub(super) use self::prefetch::Prefetcher;
pub(super) use self::transfers::Transfers;
use super::handle::PendingReplies;
use crate::driver;

pub(super) struct TaskRunner {
    pub replies: PendingReplies,
    pub transfers: Transfers,
    pub off_site: Rc<OffSiteCopier>,
    pub prefetcher: Prefetcher,
    pub forecasts: ForecastThread,
    pub notifier: Notifier,
}

impl TaskRunner {
    /// Starts a task, and does not wait for it.
    pub fn start(&mut self, task: Task) {
        match task {
            Task::Reply { token, response } => self.replies.complete(token, response),
            Task::CommitFiles(commit) => self.transfers.start_commit(commit),
            Task::Copy(copy) => self.transfers.start_copy(copy),
            Task::DropCopies(job) => self.transfers.abort_copies(&job),
            Task::CopyOffSite(copy) => self.off_site.clone().start(copy),
            Task::Release(store, released) => self.off_site.clone().release(store, released),
            Task::Fetch(fetch) => self.prefetcher.start(fetch),
            Task::Forecast(request) => self.forecasts.request(request),
            Task::Announce(notice) => forecast::log_notice(&notice),
            Task::Notify(notification, webhooks) => self.notifier.send(&notification, webhooks),
            Task::Restart => driver::restart(),
        }
    }
}
