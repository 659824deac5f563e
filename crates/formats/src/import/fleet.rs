//! A starting topology and scenario, generated from the histories of several sites.

use std::collections::BTreeSet;
use std::fmt::Write;

use sunward_domain::demand::Tz;
use sunward_domain::{Duration, RegionName, Timestamp};

use super::Imported;
use crate::jobs::JobRow;
use crate::jobs::MAX_SPAN;

/// The assumed utilisation of a site's GPUs, used to estimate its size if its history has no start times.
const ASSUMED_UTILISATION: f64 = 0.8;
const MAX_NODES: f64 = 100_000.0;

pub struct Site {
    pub region: RegionName,
    pub zone: Tz,
    pub history: Imported,
}

#[derive(Debug, Clone, Copy)]
pub struct Prices {
    pub usd_per_gpu_hour: f64,
    pub usd_per_gb: f64,
}

pub struct StartingFleet {
    /// The period that every site's history covers. Outside it, a site without data would seem idle.
    pub span: (Timestamp, Timestamp),
    pub jobs: Vec<JobRow>,
    /// The jobs that ended before `span` starts.
    pub history: Vec<JobRow>,
    pub gpus_per_node: u64,
    /// The estimated number of nodes at each site, in the order of the sites.
    pub nodes: Vec<u64>,
    /// The text of the topology file.
    pub topology: String,
}

impl StartingFleet {
    pub fn of(sites: &[Site], gpus_per_node: u16, prices: Prices) -> Result<Self, String> {
        let (start, end) = common_span(sites)?;
        let all = sites.iter().flat_map(|site| &site.history.jobs);
        let all = all.map(|job| JobRow { id: format!("{}.{}", job.region, job.id), ..job.clone() });
        let (mut jobs, mut history): (Vec<_>, Vec<_>) = all.partition(|job| job.submit >= start);
        jobs.retain(|job| job.submit <= end);
        history.retain(|job| job.submit + job.runtime <= start);
        JobRow::sort(&mut jobs);
        JobRow::sort(&mut history);

        let widest = jobs.iter().map(|job| job.gpus_per_node.devices() as u64).max();
        let gpus_per_node = widest.unwrap_or(0).max(gpus_per_node.into());
        let nodes: Vec<_> = sites.iter().map(|site| nodes_of(&site.history, gpus_per_node)).collect();
        let topology =
            topology(sites, &nodes, gpus_per_node, prices).expect("writing to a string cannot fail");
        Ok(Self { span: (start, end), jobs, history, gpus_per_node, nodes, topology })
    }

    /// The text of the scenario file. It refers to `topology.toml`, `jobs.csv` and `history.csv`.
    pub fn scenario(&self, assumptions: &[String]) -> String {
        let (start, end) = self.span;
        let assumptions: String =
            assumptions.iter().map(|text| format!("    {},\n", toml::Value::from(text.as_str()))).collect();
        format!(
            "topology = \"topology.toml\"\njobs = \"jobs.csv\"\nhistory = \"history.csv\"\n\
             start = {start}\nend = {end}\ndevelopment_wait = \"10m\"\n\n\
             # The report prints these, and nothing else reads them. Update them when you edit the files.\nassumptions = [\n{assumptions}]\n\n\
             [checkpoint]\nsave = \"1m\"\nrestore = \"2m\"\nevery = \"30m\"\n"
        )
    }
}

fn span_of(history: &Imported) -> (Timestamp, Timestamp) {
    let submit = |job: Option<&JobRow>| job.map(|job| job.submit).unwrap_or_default();
    (submit(history.jobs.first()), submit(history.jobs.last()))
}

fn common_span(sites: &[Site]) -> Result<(Timestamp, Timestamp), String> {
    let spans = || sites.iter().map(|site| (span_of(&site.history), &site.region));
    let (start, later) =
        spans().map(|((start, _), region)| (start, region)).max().ok_or("give at least one site")?;
    let (end, earlier) =
        spans().map(|((_, end), region)| (end, region)).min().ok_or("give at least one site")?;
    if start >= end {
        return Err(format!(
            "the jobs of {earlier} end at {end}, and those of {later} begin at {start}; export the same days at each site"
        ));
    }
    Ok((start.max(end - MAX_SPAN), end))
}

fn nodes_of(history: &Imported, gpus_per_node: u64) -> u64 {
    let (first, last) = span_of(history);
    let by_load =
        history.gpu_hours() / (last - first).max(Duration::hours(24)).as_hours() / ASSUMED_UTILISATION;
    let gpus = history.peak.map_or(by_load, |peak| peak.as_f64());
    let largest_job = history.jobs.iter().map(|job| job.nodes.into()).max().unwrap_or(1);
    ((gpus / gpus_per_node as f64).ceil().min(MAX_NODES) as u64).max(largest_job)
}

fn topology(
    sites: &[Site],
    nodes: &[u64],
    gpus_per_node: u64,
    prices: Prices,
) -> Result<String, std::fmt::Error> {
    let mut text = String::from(
        "# Estimated from each site's history. Replace the sizes, models and prices with your own.\n",
    );
    for (Site { region, zone, history }, nodes) in sites.iter().zip(nodes) {
        let jurisdictions: BTreeSet<_> =
            history.jobs.iter().filter_map(|job| job.residency.as_ref()).collect();
        let cluster = |purchase| {
            format!(
                "\n[[region.cluster]]\nname = \"{region}-{purchase}\"\npurchase = \"{purchase}\"\n\
                 gpu_model = \"GPU\"\ngpus_per_node = {gpus_per_node}\nnodes = {nodes}\n"
            )
        };
        writeln!(text, "\n[[region]]\nname = \"{region}\"\ntimezone = \"{zone}\"")?;
        write!(text, "jurisdictions = {:?}\n{}", Vec::from_iter(jurisdictions), cluster("owned"))?;
        writeln!(
            text,
            "{}usd_per_gpu_hour = {:?}\nboot = \"3m\"",
            cluster("on-demand"),
            prices.usd_per_gpu_hour
        )?;
    }
    for (from, to) in sites.iter().flat_map(|from| sites.iter().map(move |to| (&from.region, &to.region))) {
        if from != to {
            let usd = prices.usd_per_gb;
            writeln!(
                text,
                "\n[[link]]\nfrom = \"{from}\"\nto = \"{to}\"\nusd_per_gb = {usd:?}\ngbit_per_s = 10"
            )?;
        }
    }
    Ok(text)
}
