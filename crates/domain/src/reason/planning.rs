//! The planner's reasons. Each gives the cost of the chosen option and of the alternative.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::policy::PlannerMode;
use crate::{ClusterName, DatasetName, Duration, RegionName, Usd, UserName};

/// Why a job moves to another cluster or region. `cost` is the estimated cost of running it there.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum WhyMove {
    Asked {
        by: UserName,
    },
    /// The holder has no cluster that can run the job, or lacks the job's data.
    CannotRunHere,
    /// A pending job moves to the cheapest free capacity in the fleet. `worth` is the cost of the same work
    /// if the job waits.
    Room {
        cost: Usd,
        worth: Usd,
    },
    /// A pending job with a deadline moves to where it can preempt jobs with more slack.
    Deadline {
        cost: Usd,
        worth: Usd,
    },
    /// A pending job that will have to rent does so now, because the price is lower than at its
    /// latest possible start.
    OffPeak {
        cost: Usd,
        later: Usd,
    },
    /// A job on rented nodes moves to capacity that is paid for or cheaper.
    Cheaper {
        cost: Usd,
        staying: Usd,
    },
    /// A running job moves because the forecast shows that its region will soon need the GPUs.
    Sunrise {
        cost: Usd,
        staying: Usd,
        short_gpus: f64,
        within: Duration,
    },
    /// A running job moves to a cleaner grid, because at the policy's carbon price that is cheaper.
    Greener {
        cost: Usd,
        staying: Usd,
    },
}

fn compare(f: &mut fmt::Formatter, cost: Usd, otherwise: Usd, alternative: impl fmt::Display) -> fmt::Result {
    write!(f, "; estimated cost {cost}, against {otherwise} {alternative}")?;
    if cost < otherwise { write!(f, ", which saves {}", Usd(otherwise.0 - cost.0)) } else { Ok(()) }
}

impl fmt::Display for WhyMove {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (why, cost, otherwise, alternative) = match self {
            Self::Asked { by } => return write!(f, "{by} requested the move"),
            Self::CannotRunHere => return write!(f, "no cluster here can run the job or has its data"),
            Self::Room { cost, worth } => {
                ("the fleet's cheapest free capacity is there", cost, worth, "if the job waits")
            }
            Self::Deadline { cost, worth } => ("jobs there have more slack", cost, worth, "if the job waits"),
            Self::OffPeak { cost, later } => {
                ("prices there are off-peak", cost, later, "at the job's last start")
            }
            Self::Cheaper { cost, staying } => ("capacity is cheaper there", cost, staying, "to stay"),
            Self::Greener { cost, staying } => ("the grid is cleaner there", cost, staying, "to stay"),
            Self::Sunrise { cost, staying, short_gpus, within } => {
                write!(
                    f,
                    "the forecast leaves this region {short_gpus:.1} GPUs short within {}",
                    within.rounded()
                )?;
                return compare(f, *cost, *staying, "to stay");
            }
        };
        f.write_str(why).and_then(|()| compare(f, *cost, *otherwise, alternative))
    }
}

/// A planned later start, for a job that could start on rented nodes now but will cost less if it
/// waits.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Booking {
    pub cluster: ClusterName,
    pub starts_in: Duration,
    pub cost: Usd,
    /// The cluster that could run the job now. `None` means on-demand nodes at the fleet's lowest
    /// price.
    pub instead_of: Option<ClusterName>,
    pub cost_now: Usd,
}

impl fmt::Display for Booking {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "waiting about {} for {}", self.starts_in.rounded(), self.cluster)?;
        match &self.instead_of {
            Some(cluster) => compare(f, self.cost, self.cost_now, format_args!("in {cluster} now")),
            None => compare(f, self.cost, self.cost_now, "on demand now"),
        }
    }
}

/// An event that is not about any one job.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum FleetNote {
    Priced { by: UserName, cluster: ClusterName, usd_per_gpu_hour: Usd, nodes: u32 },
    PlannerSet { by: UserName, mode: PlannerMode },
    Fetching { dataset: DatasetName, cost: Usd, time: Duration },
    Fetched { dataset: DatasetName },
    FetchFailed { dataset: DatasetName, message: String },
    DeclaredLost { by: UserName, region: RegionName },
    Rejoined { region: RegionName },
    Recovered { jobs: usize, adopted: usize },
}

impl fmt::Display for FleetNote {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Priced { by, cluster, usd_per_gpu_hour, nodes } => {
                write!(f, "{by} set {cluster} to {usd_per_gpu_hour} a GPU-hour, for up to {nodes} nodes")
            }
            Self::PlannerSet { by, mode } => write!(f, "{by} set the planner to {mode}"),
            Self::Fetching { dataset, cost, time } => {
                write!(f, "fetching the dataset {dataset}, for about {cost} and {}", time.rounded())
            }
            Self::DeclaredLost { by, region } => write!(f, "{by} declared {region} lost"),
            Self::Rejoined { region } => {
                write!(f, "{region} is back, and has given up the jobs that were taken from it")
            }
            Self::Recovered { jobs, adopted } => {
                write!(
                    f,
                    "recovered after a restore, with {jobs} jobs, of which {adopted} were found running"
                )
            }
            Self::Fetched { dataset } => write!(f, "the dataset {dataset} has been fetched"),
            Self::FetchFailed { dataset, message } => {
                write!(f, "the dataset {dataset} could not be fetched: {message}")
            }
        }
    }
}
