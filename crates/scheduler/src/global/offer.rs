//! What it would cost to start one job in one cluster.

use sunward_domain::topology::{Cluster, Transfer};
use sunward_domain::{Duration, Policy, Purchase, RegionName, Urgency};
use sunward_protocol::agent::JobFigures;

use super::table::{Place, Site, Table};

/// Prices and room do not hold for longer, so no more work than this is costed.
const HORIZON: Duration = Duration::hours(24);
/// Over a whole day every region has its peak, so tolls are compared over about one night.
const LOOKAHEAD_HOURS: f32 = 8.0;
/// Work that is displaced must still be done. This share of it is expected to end up on rented nodes.
const DISPLACED_TO_RENT: f64 = 0.1;
/// No spot zone counts as safer than this many reclaims for each node-hour.
const LEAST_SPOT_RISK: f64 = 0.01;

/// One job, and all that its costs depend on.
pub(super) struct Case<'a> {
    pub table: &'a Table<'a>,
    pub policy: &'a Policy,
    pub holder: &'a Site<'a>,
    pub job: &'a JobFigures,
}

#[derive(Clone, Copy)]
pub(super) struct Offer {
    pub place: Place,
    /// Money that leaves the fleet: rent and egress, the GPU time that a restart wastes, and carbon.
    pub outlay: f64,
    /// What others are expected to pay for the paid-for GPUs that the job takes.
    toll: f64,
    /// Jobs there must make way.
    pub displaces: bool,
}

/// What it takes to get a job to a place.
struct Trip {
    /// For how long the GPUs there stand idle, waiting for it.
    held: Duration,
    /// How much later it ends.
    delay: Duration,
}

impl Offer {
    pub fn cost(self) -> f64 {
        self.outlay + self.toll
    }
}

impl Case<'_> {
    /// What starting in `place` now would cost, if it has room and the job may and can get there in time.
    pub fn offer(&self, site: &Site, place: Place, urgency: Urgency) -> Option<Offer> {
        let (job, spec, jobs) = (self.job, site.clusters[place.1], &self.policy.jobs);
        let is_elsewhere = job.running_in.as_ref() != Some(&spec.name);
        (site.has_room(place.1, job.needs.shape, urgency) && is_elsewhere && self.may_use(site, place.1))
            .then_some(())?;
        let trip = self.trip(&site.spec.name, spec.boot());
        if job.slack.is_some_and(|slack| slack < trip.delay + self.at_risk(spec.purchase))
            && !self.has_nothing_to_lose()
        {
            return None;
        }
        if self.overfills_a_link(site) {
            return None;
        }
        let displaces = !site.has_room(place.1, job.needs.shape, Urgency::Low);
        let restarts = u8::from(job.running_in.is_some()) + u8::from(displaces);
        let mut wasted = (jobs.save + jobs.restore) * restarts.into();
        if displaces {
            wasted += trip.held + self.horizon() * DISPLACED_TO_RENT;
        }
        Some(Offer {
            place,
            outlay: self.outlay(site, place.1, 0, trip.held) + self.gpu_hours(wasted) * self.table.worth,
            toll: if spec.purchase.is_rented() { 0.0 } else { self.toll(site, 0.0) },
            displaces,
        })
    }

    pub fn has_its_data(&self, site: &Site) -> bool {
        site.lacks(&self.job.needs.datasets).next().is_none()
    }

    pub fn may_use(&self, site: &Site, cluster: usize) -> bool {
        let (job, spec) = (self.job, site.clusters[cluster]);
        let node_price =
            || site.report.clusters[cluster].usd_per_gpu_hour.now() * f64::from(spec.gpus_per_node);
        job.needs.check_cluster(spec).is_ok()
            && job.needs.check_region(self.table.topology, &job.id.home, site.spec).is_ok()
            && job.most_usd_per_node_hour.is_none_or(|most| node_price() <= most)
    }

    /// Rent, egress and carbon, for a start `from` hours ahead on nodes that are first `held` idle.
    pub fn outlay(&self, site: &Site, cluster: usize, from: usize, held: Duration) -> f64 {
        let rent = match site.clusters[cluster].purchase.is_rented() {
            true => {
                self.gpus_to_rent(site, cluster)
                    * (held + self.horizon()).as_hours()
                    * self.rate(site, cluster, from)
            }
            false => 0.0,
        };
        let [inputs, checkpoint] = self.transfers(&site.spec.name);
        let datasets = site.lacks(&self.job.needs.datasets).map(|name| self.table.share_of_fetch(site, name));
        let egress = inputs.cost.0 + checkpoint.cost.0 + datasets.sum::<f64>();
        rent + egress * self.policy.planner.egress_weight + self.carbon(site, site.clusters[cluster], from)
    }

    pub fn carbon(&self, site: &Site, cluster: &Cluster, from: usize) -> f64 {
        let grams =
            site.report.grams_per_kwh.as_ref().unwrap_or(&self.table.dirtiest).mean(from, self.hours());
        cluster.tonnes(grams) * self.gpu_hours(self.horizon()) * self.policy.planner.carbon_usd_per_tonne
    }

    /// What its work would cost on demand where it is.
    pub fn worth(&self) -> f64 {
        let carbon = self.holder.clusters.first().map_or(0.0, |cluster| self.carbon(self.holder, cluster, 0));
        self.gpu_hours(self.horizon()) * self.table.worth + carbon
    }

    fn transfers(&self, to: &RegionName) -> [Transfer; 2] {
        self.job
            .copies(&self.holder.spec.name, to)
            .map(|(from, bytes)| self.table.topology.transfer(from, to, bytes))
    }

    fn overfills_a_link(&self, site: &Site) -> bool {
        let is_full = |from| {
            let under_way = site.report.inbound.get(from).copied().unwrap_or_default();
            self.table.topology.transfer(from, &site.spec.name, under_way).time
                > self.policy.planner.link_budget
        };
        let copies = self.job.copies(&self.holder.spec.name, &site.spec.name);
        self.job.urgency != Some(Urgency::Critical)
            && copies.into_iter().any(|(from, bytes)| bytes > 0 && is_full(from))
    }

    fn trip(&self, to: &RegionName, boot: Duration) -> Trip {
        let ([inputs, checkpoint], jobs) = (self.transfers(to), &self.policy.jobs);
        let getting_ready = boot.max(inputs.time);
        match self.job.running_in {
            Some(_) => Trip {
                held: getting_ready + checkpoint.time,
                delay: jobs.save + checkpoint.time + jobs.restore,
            },
            None => {
                Trip { held: getting_ready.max(checkpoint.time), delay: getting_ready.max(checkpoint.time) }
            }
        }
    }

    /// The slack that a job must have left once it is there.
    fn at_risk(&self, purchase: Purchase) -> Duration {
        let jobs = &self.policy.jobs;
        match purchase {
            Purchase::Spot => jobs.checkpoint_every.min(self.job.remaining) + jobs.deadline_margin,
            // It is on time where it is, so it keeps enough for one more preemption.
            _ if self.job.running_in.is_some() => jobs.save + jobs.restore,
            _ => Duration::ZERO,
        }
    }

    /// A job that is late, or is due where nothing can be rented, had better start wherever it can.
    fn has_nothing_to_lose(&self) -> bool {
        let can_rent = || self.fits_at_holder(|purchase| purchase == Purchase::OnDemand);
        self.job.running_in.is_none()
            && (self.job.slack == Some(Duration::ZERO)
                || (self.job.urgency == Some(Urgency::Critical) && !can_rent()))
    }

    fn fits_at_holder(&self, is_of_interest: impl Fn(Purchase) -> bool) -> bool {
        self.holder
            .clusters
            .iter()
            .any(|spec| is_of_interest(spec.purchase) && self.job.needs.check_cluster(spec).is_ok())
    }

    /// The price of a GPU-hour, with the work, boot and restore that reclaims are expected to waste.
    /// A zone's last nodes on offer are the first to go, which spreads work over zones.
    pub fn rate(&self, site: &Site, cluster: usize, from: usize) -> f64 {
        let (report, spec, jobs) =
            (&site.report.clusters[cluster], site.clusters[cluster], &self.policy.jobs);
        let price = report.usd_per_gpu_hour.mean(from, self.hours());
        if spec.purchase != Purchase::Spot {
            return price;
        }
        let fullness = (f64::from(report.nodes_leased) / f64::from(report.nodes_offered.max(1))).min(1.0);
        let risk = report.reclaims_per_hour.mean(from, self.hours()).max(LEAST_SPOT_RISK) * (0.5 + fullness);
        price * (1.0 + risk * (jobs.checkpoint_every * 0.5 + spec.boot() + jobs.restore).as_hours())
    }

    /// A job that opens a node pays for as much of it as waiting jobs would not fill, unless it has no
    /// gap on paid-for nodes and no deadline to wait for.
    fn gpus_to_rent(&self, site: &Site, cluster: usize) -> f64 {
        let (shape, node) = (self.job.needs.shape, f64::from(site.clusters[cluster].gpus_per_node));
        let has_a_choice = self.job.running_in.is_some()
            || (self.job.urgency.is_some() && self.fits_at_holder(|purchase| !purchase.is_rented()));
        if shape.gpus.as_f64() >= node || !has_a_choice || site.has_gaps(cluster, shape) {
            return shape.total_gpus().as_f64();
        }
        let sharers = self.table.waiting.iter().filter(|(gpus, _)| *gpus < node);
        let filled: f64 = sharers.map(|(gpus, work)| gpus * work.per(self.horizon()).min(1.0)).sum::<f64>();
        shape.total_gpus().as_f64() * node / filled.max(shape.gpus.as_f64()).min(node).max(f64::MIN_POSITIVE)
    }

    pub fn horizon(&self) -> Duration {
        self.job.remaining.min(HORIZON)
    }

    /// Of the table's hours, which a demonstration may run fast.
    pub fn hours(&self) -> f64 {
        self.job.remaining.per(self.table.hour)
    }

    /// Those who go without can rent or move, so the loss is only a part of their work's worth.
    pub fn toll(&self, site: &Site, extra: f32) -> f64 {
        let hours =
            if self.policy.planner.looks_ahead { LOOKAHEAD_HOURS.min(self.hours() as f32) } else { 0.0 };
        let crowding = f64::from(site.crowding(self.gpus(), hours, extra));
        crowding * self.table.hour.as_hours() * self.table.worth * self.policy.planner.toll
    }

    pub fn gpus(&self) -> f32 {
        self.job.needs.shape.total_gpus().as_f64() as f32
    }

    fn gpu_hours(&self, time: Duration) -> f64 {
        self.job.needs.shape.total_gpus().as_f64() * time.as_hours()
    }

    /// Ties, and anything near one, stay put.
    pub fn is_clear_gain(&self, cost: f64, otherwise: f64) -> bool {
        cost < otherwise * (1.0 - self.policy.planner.min_gain)
    }
}
