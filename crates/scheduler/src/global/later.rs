//! Starts in later hours: waiting out a peak, and buying before one.

use sunward_domain::reason::{Booking, WhyMove};
use sunward_domain::{Daily, Duration, Purchase, Urgency, Usd};

use super::choice::Choice;
use super::offer::{Case, Offer};
use super::table::{Place, Site};

/// Forecasts err, so a job spends no more than this share of its time to spare on a booking.
const SLACK_BOOKED: f64 = 0.5;

impl Case<'_> {
    /// For a waiting job at ease.
    fn slack(&self) -> Option<Duration> {
        let (job, planner) = (self.job, &self.policy.planner);
        let may_wait = job.running_in.is_none() && job.urgency == Some(Urgency::Low);
        job.slack.filter(|_| may_wait && planner.waits && planner.looks_ahead)
    }

    fn whole_hours(&self, time: Duration) -> usize {
        time.per(self.table.hour) as usize
    }

    fn places_with_its_data(&self) -> impl Iterator<Item = (&Site<'_>, Place)> {
        self.table.places().filter(|(site, _)| self.has_its_data(site))
    }

    /// The first hour up to `last` with paid-for room for the job, or the cheapest with rented room.
    fn best_hour(&self, site: &Site, cluster: usize, last: usize) -> Option<usize> {
        let price = &site.report.clusters[cluster].usd_per_gpu_hour;
        let hour = match (site.clusters[cluster].purchase.is_rented(), price) {
            (false, _) => site.first_room(self.gpus(), self.hours() as f32, last),
            (true, Daily::ByHour(_)) if site.has_room(cluster, self.job.needs.shape, Urgency::Low) => (1
                ..=last.min(24))
                .min_by(|a, b| price.mean(*a, self.hours()).total_cmp(&price.mean(*b, self.hours()))),
            (true, _) => None,
        };
        hour.filter(|_| self.may_use(site, cluster))
    }

    /// A booking that is clearly cheaper than renting `now`, or than on-demand nodes if nothing is on offer.
    pub fn wait(&self, now: Option<Offer>) -> Option<Choice> {
        let cluster_of = |(site, cluster): Place| self.table.sites[site].clusters[cluster];
        let slack =
            self.slack().filter(|_| now.is_none_or(|offer| cluster_of(offer.place).purchase.is_rented()))?;
        let last = self.whole_hours((slack + self.job.waited) * SLACK_BOOKED - self.job.waited);
        // On-demand nodes are not booked: the job takes them when it must, or in `rent_off_peak`.
        let places = self
            .places_with_its_data()
            .filter(|(_, place)| cluster_of(*place).purchase != Purchase::OnDemand);
        let starts = places.filter_map(|(site, place)| {
            let hour = self.best_hour(site, place.1, last)?;
            Some((self.outlay(site, place.1, hour, cluster_of(place).boot()), hour, place))
        });
        let (cost, hour, place) = starts.min_by(|a, b| a.0.total_cmp(&b.0).then(a.1.cmp(&b.1)))?;
        let cost_now = now.map_or(self.worth(), |offer| offer.outlay);
        let booking = Booking {
            cluster: cluster_of(place).name.clone(),
            starts_in: self.table.hour * hour as f64,
            cost: Usd(cost),
            instead_of: now.map(|offer| cluster_of(offer.place).name.clone()),
            cost_now: Usd(cost_now),
        };
        self.is_clear_gain(cost, cost_now).then_some(Choice::Wait(place, hour, booking))
    }

    /// A job that no paid-for GPUs will be free for buys on demand in the last cheap hour before it must.
    pub fn rent_off_peak(&self) -> Option<Choice> {
        let last = self.whole_hours(self.slack()?);
        let bargain = |(site, place): (&Site, Place)| {
            let price @ Daily::ByHour(_) = &site.report.clusters[place.1].usd_per_gpu_hour else {
                return None;
            };
            let is_last_chance =
                (1..=last.min(24)).all(|hour| price.mean(hour, self.hours()) > price.mean(0, self.hours()));
            self.offer(site, place, Urgency::Low).filter(|_| is_last_chance)
        };
        let of_kind = |is_wanted: fn(Purchase) -> bool| {
            self.places_with_its_data()
                .filter(move |(site, place)| is_wanted(site.clusters[place.1].purchase))
        };
        let on_demand = || of_kind(|purchase| purchase == Purchase::OnDemand);
        let best = on_demand().filter_map(bargain).min_by(|a, b| a.outlay.total_cmp(&b.outlay))?;
        let usable = on_demand().filter(|(site, place)| self.may_use(site, place.1));
        let later =
            usable.map(|(site, place)| self.outlay(site, place.1, last, Duration::ZERO)).reduce(f64::min)?;
        let will_be_free = of_kind(|purchase| !purchase.is_rented())
            .any(|(site, place)| self.best_hour(site, place.1, last).is_some());
        let why = WhyMove::OffPeak { cost: Usd(best.outlay), later: Usd(later) };
        (self.is_clear_gain(best.outlay, later) && !will_be_free).then_some(Choice::Go(best.place, why))
    }

    /// For a job that is left waiting: the hour in which it will start where it is, one way or another.
    pub fn hour_at_holder(&self) -> usize {
        let last = self.job.slack.map_or(0, |slack| self.whole_hours(slack));
        self.holder.first_room(self.gpus(), self.hours() as f32, last).unwrap_or(last)
    }
}
