//! Where one job would be cheapest, and whether that is clearly better than leaving it be.
//!
//! Paid-for GPUs cost nothing but the crowding that the forecast expects there, so work goes where the
//! night is. Spot comes next, and is taken early: what it offers now is gone in an hour. On-demand is for
//! a job that is due, which its region would rent for by itself.

use sunward_domain::reason::WhyMove;
use sunward_domain::topology::Cluster;
use sunward_domain::wire::{ClusterReport, JobFigures};
use sunward_domain::{Duration, Haste, Policy, Purchase, RegionName, Topology, Usd};

use super::table::{Place, Site, Table};

/// Prices and room do not hold for longer, so no more work than this is costed.
const HORIZON: Duration = Duration::hours(24);
/// Over a whole day every region has its peak, so tolls are compared over about one night.
const LOOKAHEAD_HOURS: f32 = 8.0;
/// A running job leaves only when the squeeze is this near.
const SUNRISE_HOURS: usize = 2;
/// Work that is displaced must still be done. This share of it is expected to end up on rented nodes.
const DISPLACED_TO_RENT: f64 = 0.3;
/// The share of its slack that a job spends waiting for a spot market that it need not move for.
const PATIENCE: f64 = 0.1;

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
    /// Jobs there must make way.
    displaces: bool,
}

/// What it takes to get a job to a place.
struct Trip {
    egress: f64,
    /// For how long the GPUs there stand idle, waiting for it.
    held: Duration,
    /// How much later it ends.
    delay: Duration,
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
            true => self.leave_rented(here, index),
            false => self.follow_the_sun(here),
        }
    }

    fn place_waiting(&self) -> Option<(Place, WhyMove)> {
        let is_due = self.job.haste == Some(Haste::Due);
        // The holder has already said that its own paid-for clusters have no room.
        let best = self.best(self.job.haste.unwrap_or(Haste::Easy), |site, purchase| match purchase {
            Purchase::Spot => true,
            Purchase::OnDemand => is_due,
            _ => site.spec.name != *self.holder,
        })?;
        let (cost, worth) = (Usd(best.outlay), Usd(self.gpu_hours(self.horizon()) * self.table.worth));
        let why =
            if best.displaces { WhyMove::Deadline { cost, worth } } else { WhyMove::Room { cost, worth } };
        let is_worthwhile = is_due || self.is_clear_gain(cost.0, worth.0);
        (is_worthwhile && !self.is_better_left_to_holder(best.place)).then_some((best.place, why))
    }

    /// The holder knows best when the last moment for its on-demand nodes is. And slack costs nothing to
    /// use, while a spot market of its own that is as cheap may well come back before much of it is gone.
    fn is_better_left_to_holder(&self, (site, cluster): Place) -> bool {
        let (job, site) = (self.job, &self.table.sites[site]);
        let (is_here, price) =
            (site.spec.name == *self.holder, site.report.clusters[cluster].usd_per_gpu_hour);
        let is_as_cheap = |(spec, now): (&&Cluster, &ClusterReport)| {
            spec.purchase == Purchase::Spot
                && now.usd_per_gpu_hour <= price
                && job.needs.check_cluster(spec).is_ok()
        };
        let has_own_market = |here: &Site| here.clusters.iter().zip(&here.report.clusters).any(is_as_cheap);
        match site.clusters[cluster].purchase {
            Purchase::OnDemand => is_here,
            Purchase::Spot if !is_here && job.haste == Some(Haste::Easy) => {
                job.slack.is_some_and(|slack| job.waited < slack * PATIENCE)
                    && self.table.site(self.holder).is_some_and(has_own_market)
            }
            _ => false,
        }
    }

    fn leave_rented(&self, here: &Site, cluster: usize) -> Option<(Place, WhyMove)> {
        let staying = self.job.rented_gpus * self.horizon().as_hours() * self.rate(here, cluster);
        let is_on_demand = here.clusters[cluster].purchase == Purchase::OnDemand;
        let haste = self.job.haste.filter(|_| is_on_demand).unwrap_or(Haste::Easy);
        let best = self.best(haste, |_, purchase| purchase != Purchase::OnDemand)?;
        let why = WhyMove::Cheaper { cost: Usd(best.outlay), staying: Usd(staying) };
        self.is_clear_gain(best.outlay, staying).then_some((best.place, why))
    }

    fn follow_the_sun(&self, here: &Site) -> Option<(Place, WhyMove)> {
        // While others wait for room, leaving early only adds restarts: it can still give way when it must.
        if self.job.haste.is_some() && !self.table.waiting.is_empty() {
            return None;
        }
        let gpus = self.gpus();
        let (hour, short) = (0..SUNRISE_HOURS)
            .map(|hour| (hour, here.shortfall(hour, 0.0)))
            .find(|(_, short)| *short >= gpus / 2.0)?;
        let best =
            self.best(Haste::Easy, |site, purchase| !purchase.is_rented() && site.spec.name != *self.holder)?;
        let staying = self.toll(here, -gpus);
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

    /// A toll only chooses among paid-for places. It is no reason to leave them idle and pay rent.
    fn best(&self, haste: Haste, is_of_interest: impl Fn(&Site, Purchase) -> bool) -> Option<Offer> {
        let cheapest = |are_rented: bool| {
            let sites = self.table.sites.iter().enumerate();
            let places = sites.flat_map(|(index, site)| {
                (0..site.clusters.len()).map(move |cluster| (site, (index, cluster)))
            });
            let places = places.filter(|(site, (_, cluster))| {
                let purchase = site.clusters[*cluster].purchase;
                purchase.is_rented() == are_rented && is_of_interest(site, purchase)
            });
            places
                .filter_map(|(site, place)| self.offer(site, place, haste))
                .min_by(|a, b| a.cost().total_cmp(&b.cost()))
        };
        cheapest(false).into_iter().chain(cheapest(true)).min_by(|a, b| a.outlay.total_cmp(&b.outlay))
    }

    /// What starting in `place` now would cost, if it has room and the job may and can get there in time.
    fn offer(&self, site: &Site, place: Place, haste: Haste) -> Option<Offer> {
        let (job, spec, jobs) = (self.job, site.clusters[place.1], &self.policy.jobs);
        if !site.has_room(place.1, job.needs.shape, haste) || job.running_in.as_ref() == Some(&spec.name) {
            return None;
        }
        job.needs
            .check_cluster(spec)
            .and_then(|()| job.needs.check_region(self.topology, &job.id.home, site.spec))
            .ok()?;
        let trip = self.trip(site, spec.boot());
        if job.slack.is_some_and(|slack| slack < trip.delay + self.at_risk(spec.purchase))
            && !self.has_nothing_to_lose()
        {
            return None;
        }
        let displaces = !site.has_room(place.1, job.needs.shape, Haste::Easy);
        let restarts = u8::from(job.running_in.is_some()) + u8::from(displaces);
        let mut wasted = (jobs.save + jobs.restore) * restarts.into();
        if displaces {
            wasted += trip.held + self.horizon() * DISPLACED_TO_RENT;
        }
        let (rent, toll) = match spec.purchase.is_rented() {
            true => (
                self.gpus_to_rent(site, place.1)
                    * (trip.held + self.horizon()).as_hours()
                    * self.rate(site, place.1),
                0.0,
            ),
            false => (0.0, self.toll(site, 0.0)),
        };
        Some(Offer {
            place,
            outlay: rent
                + trip.egress * self.policy.planner.egress_weight
                + self.gpu_hours(wasted) * self.table.worth,
            toll,
            displaces,
        })
    }

    fn trip(&self, site: &Site, boot: Duration) -> Trip {
        let (job, to, jobs) = (self.job, &site.spec.name, &self.policy.jobs);
        let input_bytes = if job.inputs_in.contains(to) { 0 } else { job.input_bytes };
        let inputs = self.topology.transfer(&job.id.home, to, input_bytes);
        let checkpoint = self.topology.transfer(self.holder, to, job.checkpoint_bytes);
        let (getting_ready, egress) = (boot.max(inputs.time), inputs.cost.0 + checkpoint.cost.0);
        match job.running_in {
            Some(_) => Trip {
                egress,
                held: getting_ready + checkpoint.time,
                delay: jobs.save + checkpoint.time + jobs.restore,
            },
            None => Trip {
                egress,
                held: getting_ready.max(checkpoint.time),
                delay: getting_ready.max(checkpoint.time),
            },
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
            && (self.job.slack == Some(Duration::ZERO) || (self.job.haste == Some(Haste::Due) && !can_rent()))
    }

    fn fits_at_holder(&self, is_of_interest: impl Fn(Purchase) -> bool) -> bool {
        let mut clusters = self.table.site(self.holder).into_iter().flat_map(|site| &site.clusters);
        clusters.any(|spec| is_of_interest(spec.purchase) && self.job.needs.check_cluster(spec).is_ok())
    }

    /// The price of a GPU-hour, with the work, boot and restore that reclaims are expected to waste.
    fn rate(&self, site: &Site, cluster: usize) -> f64 {
        let (report, jobs) = (&site.report.clusters[cluster], &self.policy.jobs);
        let lost = jobs.checkpoint_every * 0.5 + site.clusters[cluster].boot() + jobs.restore;
        report.usd_per_gpu_hour * (1.0 + report.reclaims_per_hour * lost.as_hours())
    }

    /// A job that opens a node pays for as much of it as waiting jobs would not fill, unless it has no
    /// gap on paid-for nodes and no deadline to wait for.
    fn gpus_to_rent(&self, site: &Site, cluster: usize) -> f64 {
        let (shape, node) = (self.job.needs.shape, f64::from(site.clusters[cluster].gpus_per_node));
        let has_a_choice = self.job.running_in.is_some()
            || (self.job.haste.is_some() && self.fits_at_holder(|purchase| !purchase.is_rented()));
        if shape.gpus.as_f64() >= node || !has_a_choice || site.has_gaps(cluster, shape) {
            return shape.total_gpus().as_f64();
        }
        let sharers = self.table.waiting.iter().filter(|(gpus, _)| *gpus < node);
        let filled: f64 = sharers.map(|(gpus, work)| gpus * work.per(self.horizon()).min(1.0)).sum::<f64>();
        shape.total_gpus().as_f64() * node / filled.max(shape.gpus.as_f64()).min(node).max(f64::MIN_POSITIVE)
    }

    fn horizon(&self) -> Duration {
        self.job.remaining.min(HORIZON)
    }

    /// Those who go without can rent, so the loss is the premium.
    fn toll(&self, site: &Site, extra: f32) -> f64 {
        let crowding = site.crowding(self.gpus(), self.lookahead().per(self.table.hour) as f32, extra);
        f64::from(crowding) * self.table.hour.as_hours() * self.table.worth * self.policy.renting.premium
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
