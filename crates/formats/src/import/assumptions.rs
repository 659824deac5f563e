//! Assumptions that fill in what a scenario needs and a history does not record.
//!
//! A job's actual run time affects them in only one way: a time limit that it would exceed is raised.

use std::str::FromStr;

use sunward_domain::{Class, Duration, Gpus, RegionName, Timestamp};

use super::{Assumed, Run, RunState, Skipped};
use crate::jobs::JobRow;
use crate::jobs::{MAX_GB, MAX_GPUS_PER_NODE, MAX_NODES, MAX_RUN_TIME};

#[derive(Debug, Clone)]
pub struct Assumptions {
    /// Words that mark a job as development work, if they appear in its partition, QOS or name.
    pub development: Vec<String>,
    /// Words that mark a job as batch work, if they appear in its partition or QOS.
    pub batch: Vec<String>,
    /// The time limit of a job that has none.
    pub time_limit: Duration,
    /// The slack of an assumed deadline: deadline = submit time + time limit + slack.
    pub slack: Duration,
    /// The slack for batch jobs.
    pub batch_slack: Duration,
    pub gpus_per_node: u16,
    pub checkpoint_gb_per_gpu: f64,
    pub data_gb: f64,
}

impl Default for Assumptions {
    fn default() -> Self {
        let words = |words: &str| words.split(' ').map(str::to_owned).collect();
        Self {
            development: words("interactive dev debug jupyter notebook"),
            batch: words("low scavenger preempt preemptible spot"),
            time_limit: Duration::hours(24),
            slack: Duration::hours(4),
            batch_slack: Duration::hours(24),
            gpus_per_node: 8,
            checkpoint_gb_per_gpu: 4.0,
            data_gb: 50.0,
        }
    }
}

impl Assumptions {
    /// Converts `run` to a job, or returns why it is skipped. Each assumption that is used is added to
    /// `run.assumed`.
    pub(super) fn complete(&self, run: &mut Run, region: Option<&RegionName>) -> Result<JobRow, Skipped> {
        match run {
            Run { state: RunState::Unfinished | RunState::Requeued, .. } => return Err(Skipped::Unfinished),
            Run { ran: Duration::ZERO, .. } => return Err(Skipped::NeverRan),
            Run { gpus, .. } if gpus.milli() == 0 => return Err(Skipped::NoGpus),
            _ => {}
        }
        let (nodes, gpus_per_node) = self.shape(run);
        if nodes > MAX_NODES.into()
            || gpus_per_node > Gpus::whole(MAX_GPUS_PER_NODE)
            || run.ran > MAX_RUN_TIME
        {
            return Err(Skipped::TooLarge);
        }
        let time_limit = self.time_limit(run);
        let class = run.class.unwrap_or_else(|| self.class(run));
        let deadline = run.deadline.unwrap_or_else(|| self.deadline(run, class, time_limit));
        let (checkpoint_bytes, data_bytes) = self.sizes(run, class);
        Ok(JobRow {
            id: sanitize(&run.id, 100, "-_+.#"),
            submit: run.submit,
            region: region.cloned().unwrap_or_else(|| as_name(run.cluster.as_deref().unwrap_or("home"))),
            team: as_name(run.team.as_deref().unwrap_or("default")),
            class,
            nodes: nodes as u16,
            gpus_per_node,
            runtime: run.ran,
            time_limit,
            deadline,
            residency: run.residency.as_deref().map(as_name),
            checkpoint_bytes,
            data_bytes,
        })
    }

    fn shape(&self, run: &mut Run) -> (u64, Gpus) {
        let milli = run.gpus.milli();
        let full_node = Gpus::whole(self.gpus_per_node.into()).milli();
        if run.nodes.is_none() && milli > full_node {
            run.assumed.push(Assumed::Nodes);
        }
        let nodes = run.nodes.map_or(milli.div_ceil(full_node), u64::from);
        let each = milli.div_ceil(nodes);
        let each = if nodes == 1 && each < 1000 { each } else { each.next_multiple_of(1000) };
        if each * nodes != milli {
            run.assumed.push(Assumed::EvenNodes);
        }
        (nodes, Gpus::from_milli(each))
    }

    fn time_limit(&self, run: &mut Run) -> Duration {
        let given = run.limit.unwrap_or(self.time_limit).max(Duration::seconds(1));
        if run.limit.is_none() {
            run.assumed.push(Assumed::Limit);
        }
        if run.limit.is_some() && run.ran > given {
            run.assumed.push(Assumed::RaisedLimit);
        }
        let mut limit = given;
        while limit < run.ran {
            // A job that was stopped at its own limit ran slightly past it, so raise a given limit only to
            // the run time. Double an assumed limit.
            limit = if run.limit.is_some() { run.ran } else { limit + limit };
        }
        limit.min(MAX_RUN_TIME)
    }

    fn class(&self, run: &mut Run) -> Class {
        run.assumed.push(Assumed::Class);
        let has = |text: &str, words: &[String]| {
            let mut own = text.split(|c: char| !c.is_alphanumeric()).filter(|own| !own.is_empty());
            own.any(|own| words.iter().any(|word| word.eq_ignore_ascii_case(own)))
        };
        if has(&run.queues, &self.development) || has(&run.name, &self.development) {
            Class::Development
        } else if has(&run.queues, &self.batch) {
            Class::Batch
        } else if run.is_task {
            Class::Tuning
        } else {
            Class::Training
        }
    }

    fn deadline(&self, run: &mut Run, class: Class, limit: Duration) -> Option<Timestamp> {
        let slack = match class {
            Class::Development | Class::Inference => return None,
            Class::Batch => self.batch_slack,
            Class::Training | Class::Tuning => self.slack,
        };
        run.assumed.push(Assumed::Deadline);
        Some(run.submit + limit + slack)
    }

    /// The sizes of the job's checkpoint and of its data, in bytes.
    fn sizes(&self, run: &mut Run, class: Class) -> (u64, u64) {
        let may_move = class != Class::Development;
        if may_move && run.checkpoint_bytes.and(run.data_bytes).is_none() {
            run.assumed.push(Assumed::Sizes);
        }
        let bytes = |gb: f64| if may_move { (gb.min(MAX_GB) * 1e9) as u64 } else { 0 };
        (
            run.checkpoint_bytes.unwrap_or(bytes(self.checkpoint_gb_per_gpu * run.gpus.as_f64())),
            run.data_bytes.unwrap_or(bytes(self.data_gb)),
        )
    }
}

/// Reduces `text` to at most `longest` ASCII letters, digits and `marks`. The result starts with a letter or
/// digit, so a spreadsheet cannot take it for a formula.
fn sanitize(text: &str, longest: usize, marks: &str) -> String {
    let lead = (!text.starts_with(|c: char| c.is_ascii_alphanumeric())).then_some('x');
    let plain = |c: char| match c {
        _ if c.is_ascii_alphanumeric() || marks.contains(c) => c.to_string(),
        _ if c.is_ascii() => "-".into(),
        // Use the code point, or all names in a non-Latin script would become the same.
        _ => format!("{:x}", u32::from(c)),
    };
    lead.into_iter()
        .chain(text.chars().flat_map(|c| plain(c).into_bytes()).map(char::from))
        .take(longest)
        .collect()
}

fn as_name<Name: FromStr<Err: std::fmt::Debug>>(text: &str) -> Name {
    sanitize(&text.to_lowercase(), 40, "-_").parse().expect("a sanitized name is valid")
}
