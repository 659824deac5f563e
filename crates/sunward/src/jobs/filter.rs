//! The job filter that `list` and `cancel` share, so that `list` can preview what `cancel` would
//! do.

use clap::Args;
use sunward_domain::{Class, JobState, UserName};
use sunward_protocol::api::JobSummary;

#[derive(Args, Default, PartialEq)]
pub struct Filter {
    /// Only jobs with this name
    #[arg(long, short = 'J')]
    name: Option<String>,
    /// Only jobs in this state, such as pending or running
    #[arg(long)]
    pub state: Option<JobState>,
    /// Only jobs of this class
    #[arg(long)]
    class: Option<Class>,
    /// Only this user's jobs
    #[arg(long, short)]
    user: Option<UserName>,
}

impl Filter {
    pub fn wants_ended_jobs(&self) -> bool {
        self.state.is_some_and(|state| !matches!(state, JobState::Pending | JobState::Running))
    }

    /// Returns whether `job` passes every filter. An array never matches `--state`; its tasks are
    /// matched individually.
    pub fn matches(&self, job: &JobSummary) -> bool {
        self.name.as_ref().is_none_or(|name| job.name.as_ref() == Some(name))
            && self.state.is_none_or(|state| state == job.state && !job.is_array)
            && self.class.is_none_or(|class| class == job.class)
            && self.user.as_ref().is_none_or(|user| *user == job.user)
    }
}
