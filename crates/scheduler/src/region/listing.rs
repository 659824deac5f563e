//! A home's jobs, a page at a time.

use std::ops::{Bound, RangeBounds};

use sunward_domain::{Job, JobId};
use sunward_protocol::api::{ApiError, Caller, JobPage, ListRequest};

use super::Region;

/// Keeps a page under the NATS payload limit, and the work for one page small.
const JOBS_PER_PAGE: usize = 250;
const JOBS_SEARCHED_PER_PAGE: usize = 10_000;

impl Region {
    pub(super) fn list(&self, caller: &Caller, request: &ListRequest) -> Result<JobPage, ApiError> {
        let last = request.cursor.as_deref().map(str::parse::<JobId>).transpose();
        let (mut from, mut to) = match &request.array {
            Some(array) => {
                (Bound::Excluded(array.with_task(None)), Bound::Included(array.with_task(Some(u32::MAX))))
            }
            None => (Bound::Unbounded, Bound::Unbounded),
        };
        if let Some(last) = last.map_err(|_| ApiError::bad_cursor())? {
            (from.clone(), to.clone()).contains(&last).then_some(()).ok_or_else(ApiError::bad_cursor)?;
            *if request.newest_first { &mut to } else { &mut from } = Bound::Excluded(last);
        }
        let mut records: Box<dyn Iterator<Item = _>> = match request.newest_first {
            true => Box::new(self.jobs.range((from, to)).rev()),
            false => Box::new(self.jobs.range((from, to))),
        };
        let most = request.limit.map_or(JOBS_PER_PAGE, |limit| limit.get().min(JOBS_PER_PAGE));
        let mut page = JobPage { jobs: Vec::new(), cursor: None };
        for (searched, (id, record)) in records.by_ref().enumerate() {
            if self.is_listed(caller, request, &record.job) {
                page.jobs.push(self.summary(id));
            }
            if page.jobs.len() == most || searched + 1 == JOBS_SEARCHED_PER_PAGE {
                page.cursor = Some(id.to_string());
                break;
            }
        }
        page.cursor.take_if(|_| records.next().is_none());
        Ok(page)
    }

    fn is_listed(&self, caller: &Caller, request: &ListRequest, job: &Job) -> bool {
        (job.id.home == self.name || self.is_lost(&job.id.home))
            && caller.may_see(&job.owner)
            && request
                .state
                .map_or(request.all || job.progress.ending.is_none(), |state| self.state_of(job) == state)
    }
}
