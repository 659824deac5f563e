//! Variations of a scenario: another fleet, more or less load, or other time limits.

use std::path::Path;

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use sunward_domain::validation::nearest;
use sunward_domain::{ClusterName, Duration};
use sunward_formats::document::{FileError, Malformed};
use sunward_formats::jobs::JobRow;

use super::{Scenario, load_topology};

const MAX_NODES: u32 = 100_000;

impl Scenario {
    /// Replaces the fleet with the topology at `path`. Market rows are dropped if their cluster is not rented
    /// there.
    pub fn on_topology(mut self, path: &Path) -> Result<Self, FileError> {
        (self.topology, self.carbon) = load_topology(path)?;
        let topology = &self.topology;
        if let Some(job) = self.jobs.iter().find(|job| topology.region(&job.region).is_none()) {
            let problem = format!(
                "lacks {}, where jobs are submitted; keep the region, if need be with no cluster",
                job.region
            );
            return Err(Malformed::new(None, problem).in_file(path));
        }
        self.market
            .retain(|row| topology.cluster(&row.cluster).is_some_and(|(_, spec)| spec.purchase.is_rented()));
        Ok(self)
    }

    pub fn with_nodes(mut self, name: &ClusterName, nodes: u32) -> Result<Self, String> {
        if nodes > MAX_NODES {
            return Err(format!("a cluster may have at most {MAX_NODES} nodes"));
        }
        let mut clusters = self.topology.regions.iter_mut().flat_map(|region| &mut region.clusters);
        let Some(cluster) = clusters.find(|cluster| cluster.name == *name) else {
            let near =
                nearest(name.as_str(), self.topology.clusters().map(|(_, cluster)| cluster.name.as_str()));
            return Err(format!(
                "there is no cluster {name}; the nearest name is {}",
                near.unwrap_or_default()
            ));
        };
        cluster.nodes = nodes;
        Ok(self)
    }

    /// Lowers each job's time limit to `times` its run time, if it is above that. Deadlines stay as they are.
    pub fn with_limits(mut self, times: f64) -> Self {
        for job in self.jobs.iter_mut().chain(&mut self.history) {
            job.time_limit = job.time_limit.min(job.runtime * times);
        }
        self
    }

    /// Scales the number of jobs by `load`. Below 1 a random share of the jobs is kept. Above 1 copies are
    /// added, each at the same time of day on a random day.
    pub fn with_load(mut self, load: f64, seed: u64) -> Self {
        let mut random = ChaCha8Rng::seed_from_u64(seed);
        let day = Duration::hours(24);
        for jobs in [&mut self.jobs, &mut self.history] {
            let Some((first, last)) =
                jobs.first().zip(jobs.last()).map(|(first, last)| (first.submit, last.submit))
            else {
                continue;
            };
            let mut scaled = Vec::new();
            for job in jobs.drain(..) {
                let copies = load as usize + usize::from(random.random::<f64>() < load.fract());
                let before = (job.submit - first).per(day) as i64;
                let after = (last - job.submit).per(day) as i64;
                for copy in 1..copies {
                    let shift = day * random.random_range(-before..=after) as f64;
                    let submit = job.submit + shift;
                    let deadline = job.deadline.map(|deadline| deadline + shift);
                    scaled.push(JobRow { id: format!("{}+{copy}", job.id), submit, deadline, ..job.clone() });
                }
                if copies > 0 {
                    scaled.push(job);
                }
            }
            scaled.sort_by_key(|job| job.submit);
            *jobs = scaled;
        }
        self
    }
}
