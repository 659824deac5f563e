//! Where and when one job would be cheapest, and whether that is clearly better than leaving it be.
//!
//! Paid-for GPUs cost nothing but the crowding that the forecast expects there, so work goes where the
//! night is. Spot comes next, and unless something cheaper is in sight is taken early: what it offers now
//! is gone in an hour. On-demand is for a job that is due, which its region would rent for by itself.

use sunward_domain::reason::{Booking, WhyMove};
use sunward_domain::topology::Cluster;
use sunward_domain::{Duration, Purchase, Urgency, Usd};
use sunward_protocol::agent::ClusterReport;

use super::offer::{Case, Offer};
use super::table::{Place, Site};

/// A running job leaves only when the squeeze is this near.
const SUNRISE_HOURS: usize = 2;
/// The share of its slack that a job spends waiting for a spot market that it need not move for.
const PATIENCE: f64 = 0.1;

pub(super) enum Choice {
    Go(Place, WhyMove),
    /// For the hour with that number.
    Wait(Place, usize, Booking),
    /// It would go there, if its datasets were there.
    Prefetch(Place),
}

impl Case<'_> {
    pub fn choose(&self) -> Option<Choice> {
        let now = self.start_now(&|site| self.has_its_data(site));
        if now.is_none()
            && !self.job.needs.datasets.is_empty()
            && !self.has_data_on_its_way()
            && let Some((offer, _)) = self.start_now(&|site| !self.has_its_data(site))
        {
            return Some(Choice::Prefetch(offer.place));
        }
        let go = |(offer, why): (Offer, WhyMove)| Choice::Go(offer.place, why);
        self.wait(now.as_ref().map(|(offer, _)| *offer)).or(now.map(go)).or_else(|| self.rent_off_peak())
    }

    fn has_data_on_its_way(&self) -> bool {
        self.table.places().any(|(site, (_, cluster))| {
            self.job.needs.datasets.iter().any(|name| site.report.fetching.contains(name))
                && self.may_use(site, cluster)
        })
    }

    fn start_now(&self, sites: &dyn Fn(&Site) -> bool) -> Option<(Offer, WhyMove)> {
        let Some(cluster) = &self.job.running_in else { return self.place_waiting(sites) };
        let index = self.holder.clusters.iter().position(|spec| spec.name == *cluster)?;
        match self.holder.clusters[index].purchase.is_rented() {
            true => self.leave_rented(index, sites),
            false => self.follow_the_sun(index, sites),
        }
    }

    fn is_here(&self, site: &Site) -> bool {
        site.spec.name == self.holder.spec.name
    }

    fn place_waiting(&self, sites: &dyn Fn(&Site) -> bool) -> Option<(Offer, WhyMove)> {
        let must_start = self.job.urgency == Some(Urgency::Critical) || !self.policy.planner.waits;
        // The holder has already said that its own paid-for clusters have no room.
        let best = self.best(self.job.urgency.unwrap_or(Urgency::Low), |site, purchase| match purchase {
            _ if !sites(site) => false,
            Purchase::Spot => true,
            Purchase::OnDemand => must_start,
            _ => !self.is_here(site),
        })?;
        let (cost, worth) = (Usd(best.outlay), Usd(self.worth()));
        let why =
            if best.displaces { WhyMove::Deadline { cost, worth } } else { WhyMove::Room { cost, worth } };
        let is_worthwhile = must_start || self.is_clear_gain(cost.0, worth.0);
        let is_left = self.policy.planner.waits && self.is_better_left_to_holder(best.place);
        (is_worthwhile && !is_left).then_some((best, why))
    }

    /// The holder knows best when the last moment for its on-demand nodes is. And slack costs nothing to
    /// use, while a spot market of its own that is as cheap may well come back before much of it is gone.
    fn is_better_left_to_holder(&self, (site, cluster): Place) -> bool {
        let (job, here, site) = (self.job, self.holder, &self.table.sites[site]);
        let price = site.report.clusters[cluster].usd_per_gpu_hour.now();
        let is_as_cheap = |(spec, market): (&&Cluster, &ClusterReport)| {
            spec.purchase == Purchase::Spot
                && market.usd_per_gpu_hour.now() <= price
                && job.needs.check_cluster(spec).is_ok()
        };
        match site.clusters[cluster].purchase {
            Purchase::OnDemand => self.is_here(site),
            Purchase::Spot if !self.is_here(site) && job.urgency == Some(Urgency::Low) => {
                job.slack.is_some_and(|slack| job.waited < slack * PATIENCE)
                    && here.clusters.iter().zip(&here.report.clusters).any(is_as_cheap)
            }
            _ => false,
        }
    }

    fn leave_rented(&self, cluster: usize, sites: &dyn Fn(&Site) -> bool) -> Option<(Offer, WhyMove)> {
        let (here, spec) = (self.holder, self.holder.clusters[cluster]);
        let rent = self.job.rented_gpus * self.horizon().as_hours() * self.rate(here, cluster, 0);
        let staying = rent + self.carbon(here, spec, 0);
        let urgency =
            self.job.urgency.filter(|_| spec.purchase == Purchase::OnDemand).unwrap_or(Urgency::Low);
        // A dearer kind of purchase is worth a look only once this one's price has passed its own.
        let is_overpriced = here.report.clusters[cluster].usd_per_gpu_hour.now() > self.table.worth;
        let best = self.best(urgency, |site, purchase| {
            sites(site) && (purchase != Purchase::OnDemand || is_overpriced)
        })?;
        let why = WhyMove::Cheaper { cost: Usd(best.outlay), staying: Usd(staying) };
        self.is_clear_gain(best.outlay, staying).then_some((best, why))
    }

    fn follow_the_sun(&self, cluster: usize, sites: &dyn Fn(&Site) -> bool) -> Option<(Offer, WhyMove)> {
        // While others wait for room, leaving early only adds restarts: it can still give way when it must.
        if self.job.urgency.is_some() && !self.table.waiting.is_empty() {
            return None;
        }
        let (here, gpus) = (self.holder, self.gpus());
        let sunrise = (0..SUNRISE_HOURS)
            .map(|hour| (hour, here.shortfall(hour, 0.0)))
            .find(|(_, short)| *short >= gpus / 2.0 && self.policy.planner.looks_ahead);
        let carbon = self.carbon(here, here.clusters[cluster], 0);
        if sunrise.is_none() && carbon == 0.0 {
            return None;
        }
        let best = self.best(Urgency::Low, |site, purchase| {
            sites(site) && !purchase.is_rented() && !self.is_here(site)
        })?;
        let (cost, staying) =
            (Usd(best.cost()), Usd(carbon + sunrise.map_or(0.0, |_| self.toll(here, -gpus))));
        let why = sunrise.map_or(WhyMove::Greener { cost, staying }, |(hour, short)| WhyMove::Sunrise {
            cost,
            staying,
            short_gpus: short.into(),
            within: Duration::hours(hour as i64 + 1),
        });
        self.is_clear_gain(cost.0, staying.0).then_some((best, why))
    }

    /// A toll only chooses among paid-for places. It is no reason to leave them idle and pay rent.
    fn best(&self, urgency: Urgency, is_of_interest: impl Fn(&Site, Purchase) -> bool) -> Option<Offer> {
        let cheapest = |are_rented: bool| {
            let places = self.table.places().filter(|(site, (_, cluster))| {
                let purchase = site.clusters[*cluster].purchase;
                purchase.is_rented() == are_rented && is_of_interest(site, purchase)
            });
            places
                .filter_map(|(site, place)| self.offer(site, place, urgency))
                .min_by(|a, b| a.cost().total_cmp(&b.cost()))
        };
        cheapest(false).into_iter().chain(cheapest(true)).min_by(|a, b| a.outlay.total_cmp(&b.outlay))
    }
}
