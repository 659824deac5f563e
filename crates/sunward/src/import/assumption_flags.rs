//! The assumptions that fill gaps in an imported history: their flags, and their descriptions.

use clap::Args;
use sunward_domain::Duration;
use sunward_domain::demand::Tz;
use sunward_formats::import::{Assumed, Assumptions};

#[derive(Args)]
#[command(next_help_heading = "Assumptions for data that the file lacks")]
pub struct AssumptionFlags {
    /// A job with one of these words in its partition, QOS or name is a development job, which must
    /// start immediately and is never moved
    #[arg(long, value_name = "WORDS", value_delimiter = ',', default_values_t = Assumptions::default().development)]
    development: Vec<String>,
    /// A job with one of these words in its partition or QOS is a batch job
    #[arg(long, value_name = "WORDS", value_delimiter = ',', default_values_t = Assumptions::default().batch)]
    batch: Vec<String>,
    /// The time limit of a job that has none. It is doubled until it covers the job's run time
    #[arg(long, value_name = "TIME", default_value_t = Assumptions::default().time_limit)]
    time_limit: Duration,
    /// How long a job may wait. Its deadline is its submit time, plus its time limit, plus this
    #[arg(long, value_name = "TIME", default_value_t = Assumptions::default().slack)]
    slack: Duration,
    /// How long a batch job may wait
    #[arg(long, value_name = "TIME", default_value_t = Assumptions::default().batch_slack)]
    batch_slack: Duration,
    /// The number of GPUs in a node
    #[arg(long, value_name = "N", default_value_t = Assumptions::default().gpus_per_node)]
    #[arg(value_parser = clap::value_parser!(u16).range(1..=64))]
    gpus_per_node: u16,
    /// The size of a checkpoint, per GPU
    #[arg(long, value_name = "GB", default_value_t = Assumptions::default().checkpoint_gb_per_gpu, value_parser = amount)]
    checkpoint_gb: f64,
    /// The data that must be copied before a job can run in another region
    #[arg(long, value_name = "GB", default_value_t = Assumptions::default().data_gb, value_parser = amount)]
    data_gb: f64,
}

pub fn amount(text: &str) -> Result<f64, &'static str> {
    text.trim()
        .parse()
        .ok()
        .filter(|amount| (0.0..=1e6).contains(amount))
        .ok_or("give a number from 0 to 1000000")
}

impl AssumptionFlags {
    pub fn assumptions(&self) -> Assumptions {
        Assumptions {
            development: self.development.clone(),
            batch: self.batch.clone(),
            time_limit: self.time_limit,
            slack: self.slack,
            batch_slack: self.batch_slack,
            gpus_per_node: self.gpus_per_node,
            checkpoint_gb_per_gpu: self.checkpoint_gb,
            data_gb: self.data_gb,
        }
    }
}

pub fn describe(what: Assumed, assumptions: &Assumptions, zone: Tz) -> String {
    let Assumptions { time_limit, slack, batch_slack, gpus_per_node, checkpoint_gb_per_gpu, data_gb, .. } =
        assumptions;
    match what {
        Assumed::TimeZone => format!("its times are in {zone}"),
        Assumed::Epoch => "the log begins on 2024-01-01, as it has no UnixStartTime".into(),
        Assumed::Seconds => "its run time is in seconds".into(),
        Assumed::ProcessorsAreGpus => "each processor is a GPU".into(),
        Assumed::Requeued => "it was requeued, and the work of all its runs counts".into(),
        Assumed::Nodes => format!("it ran on nodes of {gpus_per_node} GPUs (--gpus-per-node)"),
        Assumed::EvenNodes => "its GPUs are rounded up to the same number on each node".into(),
        Assumed::Limit => {
            format!("its time limit was {time_limit}, doubled until it was enough (--time-limit)")
        }
        Assumed::RaisedLimit => "its time limit was as long as it ran".into(),
        Assumed::Class => {
            "its class follows from its partition, QOS and name (--development, --batch)".into()
        }
        Assumed::Deadline => {
            format!("it may wait {slack}, or {batch_slack} if it is batch (--slack, --batch-slack)")
        }
        Assumed::Sizes => format!(
            "it has {data_gb} GB of data, and saves {checkpoint_gb_per_gpu} GB a GPU (--data-gb, --checkpoint-gb)"
        ),
    }
}
