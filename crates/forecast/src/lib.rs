//! Forecasts of a region's arrivals, from a small network that the region trains on its own history.
//! Plain numbers go in and come out; no tensor leaves this crate.

mod features;
mod network;

use sunward_domain::demand::{ByUrgency, Forecast, ForecastRequest, HORIZON, Quantiles};

use self::features::Series;
use self::network::Network;

/// With less history than this there is no daily shape to learn.
const HOURS_TO_LEARN_FROM: usize = 48;
const HOURS_BETWEEN_TRAININGS: i64 = 24;
const FIRST_STEPS: usize = 300;
const LATER_STEPS: usize = 40;

#[derive(Debug, thiserror::Error)]
pub enum ForecastError {
    #[error("the network failed: {0}")]
    Network(#[from] candle_core::Error),
    #[error("the network gave a value that is not a number")]
    NotANumber,
}

/// One region's models. The same seed and requests give the same forecasts.
pub struct Forecaster {
    models: ByUrgency<Model>,
}

struct Model {
    seed: u64,
    /// The network, and the hour in which it was last trained.
    trained: Option<(Network, i64)>,
}

impl Forecaster {
    pub fn new(seed: u64) -> Self {
        let model = |seed| Model { seed, trained: None };
        Self { models: ByUrgency { urgent: model(seed), flexible: model(!seed) } }
    }

    /// Trains first if that is due, so call it off any thread that must stay responsive.
    pub fn forecast(&mut self, request: &ForecastRequest) -> Result<Forecast, ForecastError> {
        let urgent = self.models.urgent.forecast(request, &request.history.urgent)?;
        let flexible = self.models.flexible.forecast(request, &request.history.flexible)?;
        Ok(Forecast { hour: request.hour, arrivals: ByUrgency { urgent, flexible } })
    }
}

impl Model {
    fn forecast(
        &mut self,
        request: &ForecastRequest,
        history: &[f32],
    ) -> Result<Vec<Quantiles>, ForecastError> {
        let Some(series) = Series::new(history, request).filter(|_| history.len() >= HOURS_TO_LEARN_FROM)
        else {
            return Ok(vec![spread_of(history); HORIZON]);
        };
        // Taken out, so that a network that fails is started afresh next time.
        let (mut network, steps, trained_at) = match self.trained.take() {
            None => (Network::new(self.seed)?, FIRST_STEPS, request.hour),
            Some((network, at)) if request.hour - at >= HOURS_BETWEEN_TRAININGS => {
                (network, LATER_STEPS, request.hour)
            }
            Some((network, at)) => (network, 0, at),
        };
        network.train(&series, steps)?;
        let forecast = network.predict(&series)?;
        self.trained = Some((network, trained_at));
        Ok(forecast)
    }
}

/// The quantiles of all hours so far, whatever the time of day.
fn spread_of(history: &[f32]) -> Quantiles {
    let mut sorted = history.to_vec();
    sorted.sort_by(f32::total_cmp);
    let at = |share: f32| sorted.get((share * sorted.len() as f32) as usize).copied().unwrap_or(0.0);
    Quantiles { p10: at(0.1), p50: at(0.5), p90: at(0.9) }
}

#[cfg(test)]
mod tests {
    use chrono::{Datelike, Timelike};
    use sunward_domain::demand::Tz;
    use sunward_domain::{Duration, Timestamp};

    use super::*;

    /// 40 GPUs an hour from nine to five on weekdays, and 4 otherwise.
    fn office_hours(time: Timestamp, zone: Tz) -> f32 {
        let local = time.utc().with_timezone(&zone);
        if (9..17).contains(&local.hour()) && local.weekday().number_from_monday() <= 5 { 40.0 } else { 4.0 }
    }

    fn request(begins_at: &str, zone: Tz, hours: i64) -> ForecastRequest {
        let begins_at: Timestamp = begins_at.parse().unwrap();
        let urgent = (-hours..0).map(|hour| office_hours(begins_at + Duration::hours(hour), zone)).collect();
        let history = ByUrgency { urgent, flexible: vec![0.0; hours as usize] };
        ForecastRequest { hour: 1000, begins_at, timezone: zone, history }
    }

    #[test]
    fn it_learns_the_local_day_and_week_and_keeps_them_across_a_clock_change() {
        // From a Saturday. Berlin's clocks go forward that night.
        let request = request("2026-03-28T00:00:00Z", Tz::Europe__Berlin, 4 * 168);

        let forecast = Forecaster::new(1).forecast(&request).unwrap().arrivals;

        for (gpus, hour) in forecast.urgent.iter().zip(0..) {
            let truth = office_hours(request.begins_at + Duration::hours(hour), request.timezone);
            assert_eq!(gpus.p50 > 22.0, truth > 22.0, "hour {hour}: {gpus:?} for {truth}");
            assert!(0.0 <= gpus.p10 && gpus.p10 <= gpus.p50 && gpus.p50 <= gpus.p90);
        }
        assert_eq!(forecast.flexible, vec![Quantiles::default(); HORIZON]);
    }

    #[test]
    fn the_same_seed_gives_the_same_forecast() {
        let request = request("2026-06-01T00:00:00Z", Tz::Asia__Kolkata, 168);
        let forecast = |seed| Forecaster::new(seed).forecast(&request).unwrap();

        assert_eq!(forecast(7), forecast(7));
        assert_ne!(forecast(7), forecast(8));
    }

    #[test]
    fn a_region_on_its_first_day_gets_the_spread_of_what_it_has_seen() {
        let request = request("2026-06-02T00:00:00Z", Tz::UTC, 24);

        let forecast = Forecaster::new(1).forecast(&request).unwrap();

        assert_eq!(forecast.arrivals.urgent, vec![Quantiles { p10: 4.0, p50: 4.0, p90: 40.0 }; HORIZON]);
    }
}
