//! Builds a large scenario by sampling the jobs of a small one. Each job keeps its time of day.

use std::collections::BTreeMap;
use std::fmt::Write;

use rand::SeedableRng;
use rand::seq::IndexedRandom;
use rand_chacha::ChaCha8Rng;
use sunward_domain::{Class, Duration, Topology};
use sunward_formats::document;
use sunward_formats::jobs::JobRow;
use sunward_simulator::Scenario;

const REGIONS: usize = 12;
const GPUS_PER_NODE: u32 = 8;
/// The GPU time that arrives, as a fraction of the fleet's capacity.
const OFFERED_LOAD: f64 = 0.95;
const DAY: Duration = Duration::hours(24);

pub fn scenario(small: &Scenario, gpus: u32, backlog: usize) -> anyhow::Result<Scenario> {
    let nodes = gpus.div_ceil(GPUS_PER_NODE * REGIONS as u32);
    let topology = topology(small, nodes)?;
    let mut random = ChaCha8Rng::seed_from_u64(1);
    let mut jobs = Vec::new();
    for (region, model) in topology.regions.iter().zip(small.topology.regions.iter().cycle()) {
        let models: Vec<_> = small.jobs.iter().filter(|job| job.region == model.name).collect();
        let mut draw = || {
            let model = *models.choose(&mut random).expect("each region has jobs");
            JobRow { region: region.name.clone(), ..model.clone() }
        };
        let mut gpu_days = f64::from(nodes * GPUS_PER_NODE) * OFFERED_LOAD;
        while gpu_days > 0.0 {
            let job = draw();
            gpu_days -= job.gpus().as_f64() * job.runtime.per(DAY);
            jobs.extend(on_every_day(&job, small));
        }
        let waiting =
            std::iter::repeat_with(draw).filter(|job| job.class != Class::Development).take(backlog);
        jobs.extend(waiting.map(|job| shifted(&job, small.start - job.submit)));
    }
    jobs.sort_by_key(|job| job.submit);
    Ok(Scenario {
        topology,
        end: small.start + DAY,
        jobs,
        history: Vec::new(),
        market: Vec::new(),
        carbon: BTreeMap::new(),
        ..small.clone()
    })
}

fn shifted(job: &JobRow, by: Duration) -> JobRow {
    JobRow { submit: job.submit + by, deadline: job.deadline.map(|deadline| deadline + by), ..job.clone() }
}

/// A copy of `job` on the first day, plus the unfinished remainder of its copy from each earlier day. The
/// remainders make the fleet start at its steady load.
fn on_every_day(job: &JobRow, small: &Scenario) -> Vec<JobRow> {
    let today = shifted(job, DAY * (small.start - job.submit).per(DAY).ceil());
    let earlier = (1..).map(|days| shifted(&today, DAY * -f64::from(days))).map_while(|job| {
        let done = small.start - job.submit;
        let runtime = job.runtime - done;
        let time_limit = job.time_limit - done;
        (runtime > Duration::ZERO).then_some(JobRow { submit: small.start, runtime, time_limit, ..job })
    });
    earlier.chain([today.clone()]).collect()
}

/// A topology with one owned cluster in each region, and a link between every pair of regions.
fn topology(small: &Scenario, nodes: u32) -> anyhow::Result<Topology> {
    let mut text = String::new();
    for (number, model) in small.topology.regions.iter().cycle().take(REGIONS).enumerate() {
        writeln!(
            text,
            "[[region]]\nname = 'r{number}'\ntimezone = '{}'\njurisdictions = {:?}
            [[region.cluster]]\nname = 'r{number}-a'\npurchase = 'owned'\ngpu_model = 'H100'
            gpus_per_node = {GPUS_PER_NODE}\nnodes = {nodes}",
            model.timezone, model.jurisdictions
        )?;
        for other in 0..number {
            writeln!(
                text,
                "[[link]]\nfrom = 'r{other}'\nto = 'r{number}'\nusd_per_gb = 0.05\ngbit_per_s = 40"
            )?;
        }
    }
    Ok(document::from_toml(&text)?)
}
