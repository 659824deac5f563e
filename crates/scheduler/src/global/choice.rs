//! Where one job would be cheapest, and whether that is clearly better than leaving it be.
//!
//! Paid-for GPUs cost nothing but the crowding that the forecast expects there, so work goes where the
//! night is. Spot comes next. On-demand is never advised: a region rents it by itself, at the last
//! safe moment.

use sunward_domain::reason::WhyMove;
use sunward_domain::wire::JobFigures;
use sunward_domain::{Duration, Policy, Purchase, RegionName, Topology, Usd};

use super::table::{Place, Site, Table};

/// Over a whole day every region has its peak, so places are compared over about one night.
const LOOKAHEAD_HOURS: f32 = 8.0;
/// A running job leaves only when the squeeze is this near.
const SUNRISE_HOURS: usize = 2;

pub(super) struct Chooser<'a> {
    pub table: &'a Table<'a>,
    pub topology: &'a Topology,
    pub policy: &'a Policy,
    pub holder: &'a RegionName,
    pub job: &'a JobFigures,
}

#[derive(Clone, Copy)]
struct Offer {
    place: Place,
    /// Money that leaves the fleet: rent and egress, and the GPU time that a restart wastes.
    outlay: f64,
    /// What others are expected to pay for the paid-for GPUs that the job takes.
    toll: f64,
}

impl Offer {
    fn cost(self) -> f64 {
        self.outlay + self.toll
    }
}

impl Chooser<'_> {
    pub fn choose(&self) -> Option<(Place, WhyMove)> {
        let here = self.table.site(self.holder)?;
        let Some(cluster) = &self.job.running_in else { return self.place_waiting() };
        let index = here.clusters.iter().position(|spec| spec.name == *cluster)?;
        match here.clusters[index].purchase.is_rented() {
            true => self.leave_rented(here.report.clusters[index].usd_per_gpu_hour),
            false => self.follow_the_sun(here),
        }
    }

    fn place_waiting(&self) -> Option<(Place, WhyMove)> {
        let worth = self.gpu_hours(self.job.remaining) * self.table.worth;
        // The holder has already said that its own paid-for clusters have no room.
        let paid = self.cheapest(|site, purchase| !purchase.is_rented() && site.spec.name != *self.holder);
        let spot = self.cheapest(|_, purchase| purchase == Purchase::Spot);
        // A toll only chooses among paid-for places. It is no reason to leave them idle and pay rent.
        let best = paid.into_iter().chain(spot).min_by(|a, b| a.outlay.total_cmp(&b.outlay))?;
        self.is_clear_gain(best.outlay, worth)
            .then_some((best.place, WhyMove::Room { cost: Usd(best.outlay), worth: Usd(worth) }))
    }

    fn leave_rented(&self, usd_per_gpu_hour: f64) -> Option<(Place, WhyMove)> {
        let staying = self.gpu_hours(self.lookahead()) * usd_per_gpu_hour;
        let best = self.cheapest(|_, purchase| !purchase.is_rented())?;
        let why = WhyMove::Cheaper { cost: Usd(best.outlay), staying: Usd(staying) };
        self.is_clear_gain(best.outlay, staying).then_some((best.place, why))
    }

    fn follow_the_sun(&self, here: &Site) -> Option<(Place, WhyMove)> {
        let gpus = self.gpus();
        let (hour, short) = (0..SUNRISE_HOURS)
            .map(|hour| (hour, here.shortfall(hour, 0.0)))
            .find(|(_, short)| *short >= gpus / 2.0)?;
        let staying = self.toll(here, -gpus);
        let best = self.cheapest(|site, purchase| !purchase.is_rented() && site.spec.name != *self.holder)?;
        let why = WhyMove::Sunrise {
            cost: Usd(best.cost()),
            staying: Usd(staying),
            short_gpus: short.into(),
            within: Duration::hours(hour as i64 + 1),
        };
        self.is_clear_gain(best.cost(), staying).then_some((best.place, why))
    }

    /// Ties, and anything near one, stay put.
    fn is_clear_gain(&self, cost: f64, otherwise: f64) -> bool {
        cost < otherwise * (1.0 - self.policy.planner.min_gain)
    }

    fn cheapest(&self, is_of_interest: impl Fn(&Site, Purchase) -> bool) -> Option<Offer> {
        let sites = self.table.sites.iter().enumerate();
        let places = sites
            .flat_map(|(index, site)| (0..site.clusters.len()).map(move |cluster| (site, (index, cluster))));
        let places =
            places.filter(|(site, (_, cluster))| is_of_interest(site, site.clusters[*cluster].purchase));
        places
            .filter_map(|(site, place)| self.offer(site, place))
            .min_by(|a, b| a.cost().total_cmp(&b.cost()))
    }

    /// What starting in `place` now would cost, if it has room and the job may and can get there in time.
    fn offer(&self, site: &Site, place: Place) -> Option<Offer> {
        let (job, spec) = (self.job, site.clusters[place.1]);
        if !site.has_room(place.1, job.needs.shape) {
            return None;
        }
        job.needs
            .check_cluster(spec)
            .and_then(|()| job.needs.check_region(self.topology, &job.id.home, site.spec))
            .ok()?;
        let to = &site.spec.name;
        let inputs = self.topology.transfer(
            &job.id.home,
            to,
            if job.inputs_in.contains(to) { 0 } else { job.input_bytes },
        );
        let checkpoint = self.topology.transfer(self.holder, to, job.checkpoint_bytes);
        let jobs = &self.policy.jobs;
        let (wasted, delay) = match job.running_in {
            Some(_) => (jobs.save + jobs.restore, jobs.save + checkpoint.time + jobs.restore),
            None => (Duration::ZERO, spec.boot().max(inputs.time).max(checkpoint.time)),
        };
        let at_risk = if spec.purchase == Purchase::Spot {
            jobs.checkpoint_every + jobs.deadline_margin
        } else {
            Duration::ZERO
        };
        // A job that is late already loses nothing by starting wherever it can.
        let is_late = job.running_in.is_none() && job.slack == Some(Duration::ZERO);
        if !is_late && job.slack.is_some_and(|slack| slack < delay + at_risk) {
            return None;
        }
        let price = site.report.clusters[place.1].usd_per_gpu_hour;
        let rent = self.gpu_hours(delay + job.remaining) * price;
        let outlay = rent + inputs.cost.0 + checkpoint.cost.0 + self.gpu_hours(wasted) * self.table.worth;
        Some(Offer {
            place,
            outlay,
            toll: if spec.purchase.is_rented() { 0.0 } else { self.toll(site, 0.0) },
        })
    }

    fn toll(&self, site: &Site, extra: f32) -> f64 {
        let crowding = site.crowding(self.gpus(), self.lookahead().per(self.table.hour) as f32, extra);
        f64::from(crowding) * self.table.hour.as_hours() * self.table.worth
    }

    fn lookahead(&self) -> Duration {
        self.job.remaining.min(self.table.hour * LOOKAHEAD_HOURS.into())
    }

    fn gpus(&self) -> f32 {
        self.job.needs.shape.total_gpus().as_f64() as f32
    }

    fn gpu_hours(&self, time: Duration) -> f64 {
        self.job.needs.shape.total_gpus().as_f64() * time.as_hours()
    }
}
