//! A quick estimate of what to reserve in each region by itself, as if no job could wait, move or use spot nodes.
//! It is usually too high, and the search for the whole fleet starts from it.

use anyhow::Context;
use serde::Serialize;
use sunward_domain::demand::Step;
use sunward_domain::topology::{Cluster, Region};
use sunward_domain::{ClusterName, Duration, Purchase, RegionName, Topology, Usd};
use sunward_forecast::{Calendar, Device, Fitted, Kind, Model, Reservation, Series, Terms, Training};
use sunward_formats::jobs::JobRow;
use sunward_simulator::add_run;

const MIN_HISTORY: Duration = Duration::hours(7 * 24);
/// The longest history that is used. Older demand is a poor guide to what to buy now.
const MAX_HISTORY: Duration = Duration::hours(8 * 7 * 24);

#[derive(Serialize)]
pub struct Advice {
    pub(super) hours_of_history: usize,
    pub(super) regions: Vec<RegionAdvice>,
    /// Regions that lack a priced reserved cluster, or an on-demand one of the same GPU model.
    pub(super) unpriced: Vec<RegionName>,
}

#[derive(Serialize)]
pub(super) struct RegionAdvice {
    pub(super) region: RegionName,
    pub(super) cluster: ClusterName,
    pub(super) gpus_now: u32,
    #[serde(flatten)]
    pub(super) reservation: Reservation,
    #[serde(skip)]
    terms: Terms,
    /// The GPUs that the region's jobs would have used in each past hour, had each started at once.
    #[serde(skip)]
    in_use: Vec<f32>,
}

impl RegionAdvice {
    /// Replaces the estimate with a size that has been found in another way.
    pub fn resize(&mut self, nodes: u32, saving_usd_per_month: f64) {
        let gpus = nodes * self.terms.gpus_per_node;
        let hours_short =
            self.in_use.iter().filter(|used| **used > self.terms.other_gpus + gpus as f32).count();
        let chance_of_shortfall = hours_short as f32 / self.in_use.len() as f32;
        self.reservation =
            Reservation { nodes, gpus, saving_usd_per_month, chance_of_shortfall, ..self.reservation };
    }
}

/// Computes the best reservation for each region. `jobs` must be sorted by submit time.
pub fn advise(topology: &Topology, jobs: &[&JobRow]) -> anyhow::Result<Advice> {
    let span = jobs.first().zip(jobs.last()).map(|(first, last)| (last.submit, last.submit - first.submit));
    let span = span.filter(|(_, span)| *span >= MIN_HISTORY);
    let (end, span) = span.context(
        "the history covers less than a week, which would miss busy or quiet days; give a longer one",
    )?;
    let mut advice = Advice {
        hours_of_history: span.min(MAX_HISTORY).as_hours() as usize,
        regions: Vec::new(),
        unpriced: Vec::new(),
    };
    let start = end - Duration::hours(advice.hours_of_history as i64);
    for region in &topology.regions {
        let Some((cluster, terms)) = terms_of(region) else {
            advice.unpriced.push(region.name.clone());
            continue;
        };
        let mut in_use = vec![0.0; advice.hours_of_history];
        // Count each job as if it had started when it was submitted.
        for job in jobs.iter().filter(|job| job.region == region.name) {
            let from = (job.submit - start).as_hours();
            add_run(&mut in_use, job.gpus().as_f64(), from..from + job.runtime.as_hours());
        }
        let series = Series::new(start, Step::Hour, in_use, &Calendar::of(region));
        let training = Training { device: &Device::CPU, seed: 1, progress: &|_| {} };
        let forecast = Fitted::train(Kind::Auto, series.past(), training)?.forecast(series.past())?;
        let reservation = Reservation::best(series.values(), &forecast, terms);
        let region = region.name.clone();
        let cluster = cluster.name.clone();
        advice.regions.push(RegionAdvice {
            region,
            cluster,
            gpus_now: terms.nodes_now * terms.gpus_per_node,
            reservation,
            terms,
            in_use: series.values().to_vec(),
        });
    }
    anyhow::ensure!(
        !advice.regions.is_empty(),
        "no region has both a reserved and an on-demand cluster of one GPU model, with prices; \
         add the reserved cluster that you could buy, with `nodes = 0`"
    );
    Ok(advice)
}

/// Finds the region's cheapest reserved cluster that has an on-demand alternative with the same GPU
/// model, and returns the prices of both.
fn terms_of(region: &Region) -> Option<(&Cluster, Terms)> {
    let of_kind = |purchase| region.clusters.iter().filter(move |cluster| cluster.purchase == purchase);
    let offers = of_kind(Purchase::Reserved)
        .filter(|cluster| cluster.gpus_per_node > 0 && !cluster.mig)
        .filter_map(|cluster| {
            let alike = of_kind(Purchase::OnDemand)
                .filter(|other| other.gpu_model.eq_ignore_ascii_case(&cluster.gpu_model));
            let mean_price = |other: &Cluster| {
                other.list_rent() * (0..24).map(|hour| other.tariff(hour)).sum::<f64>() / 24.0
            };
            let gpus_per_node = u32::from(cluster.gpus_per_node);
            let nodes_now = cluster.nodes;
            let terms = Terms {
                reserved_usd: cluster.usd_per_gpu_hour?,
                on_demand_usd: alike.map(mean_price).reduce(f64::min).filter(|usd| *usd > 0.0)?,
                other_gpus: region.paid_gpus().as_f64() as f32 - (gpus_per_node * nodes_now) as f32,
                gpus_per_node,
                nodes_now,
            };
            Some((cluster, terms))
        });
    offers.min_by(|(_, a), (_, b)| a.reserved_usd.total_cmp(&b.reserved_usd))
}

impl Advice {
    /// Returns a row of headings, followed by a row for each cluster.
    pub fn table(&self) -> Vec<Vec<String>> {
        let headings =
            ["Cluster", "GPUs now", "Reserve", "As nodes", "Saving a month", "Break-even", "Still short"];
        let rows = self.regions.iter().map(|RegionAdvice { cluster, gpus_now, reservation: it, .. }| {
            [
                cluster.to_string(),
                gpus_now.to_string(),
                it.gpus.to_string(),
                it.nodes.to_string(),
                Usd(it.saving_usd_per_month).to_string(),
                format!("{:.0}% busy", 100.0 * it.break_even_use),
                format!("{:.0}% of hours", 100.0 * it.chance_of_shortfall),
            ]
        });
        [headings.map(str::to_owned)].into_iter().chain(rows).map(Vec::from).collect()
    }
}
