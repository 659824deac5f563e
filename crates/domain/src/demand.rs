//! The data that a region exchanges with its demand forecaster.

use std::fmt;

pub use chrono_tz::Tz;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Class, Duration, Gpus, TeamName, Timestamp};

/// The number of hours that forecasts and plans look ahead.
pub const HORIZON: usize = 72;

/// The fraction of each coming hour that a run of `hours` occupies, if it starts now. A run of 2.5 hours
/// gives 1, 1 and 0.5.
pub fn shares_of_hours(hours: f32) -> impl Iterator<Item = f32> {
    (0..HORIZON).map(move |hour| (hours - hour as f32).min(1.0)).take_while(|share| *share > 0.0)
}

keywords!(
    /// The time resolution of a forecast.
    Step, "a forecast's step", {
        Hour => "1h",
        FiveMinutes => "5m",
    }
);

impl Step {
    pub const fn per_hour(self) -> usize {
        match self {
            Self::Hour => 1,
            Self::FiveMinutes => 12,
        }
    }

    pub fn per_day(self) -> usize {
        24 * self.per_hour()
    }

    pub fn length(self) -> Duration {
        Duration::minutes(60 / self.per_hour() as i64)
    }

    /// The number of steps in one forecast.
    pub fn horizon(self) -> usize {
        match self {
            Self::Hour => HORIZON,
            Self::FiveMinutes => 10,
        }
    }
}

/// A forecast value, as its 10th, 50th and 90th percentiles.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Quantiles {
    pub p10: f32,
    pub p50: f32,
    pub p90: f32,
}

impl Quantiles {
    pub fn certain(value: f32) -> Self {
        Self { p10: value, p50: value, p90: value }
    }

    pub fn levels(self) -> [f32; 3] {
        [self.p10, self.p50, self.p90]
    }

    /// The expected value of `f`, by Swanson's three-point rule.
    pub fn expect(self, f: impl Fn(f32) -> f32) -> f32 {
        0.3 * f(self.p10) + 0.4 * f(self.p50) + 0.3 * f(self.p90)
    }
}

keywords!(
    /// One of the two parts into which demand is split for forecasting.
    Part, "a part of demand", {
        /// Jobs of the classes that must run in their home region.
        Urgent => "urgent",
        /// Jobs of the classes that may run in other regions.
        Flexible => "flexible",
    }
);

impl Part {
    pub const BOTH: [Self; 2] = [Self::Urgent, Self::Flexible];
}

/// One value for urgent jobs and one for flexible jobs. The two are forecast separately, because they arrive
/// at different hours and run for different lengths of time.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ByUrgency<T> {
    /// The value for the classes that must run in their home region.
    pub urgent: T,
    /// The value for the classes that may run in other regions.
    pub flexible: T,
}

impl<T> ByUrgency<T> {
    pub fn from_fn(mut f: impl FnMut(Part) -> T) -> Self {
        Self { urgent: f(Part::Urgent), flexible: f(Part::Flexible) }
    }

    pub fn part(&self, part: Part) -> &T {
        if part == Part::Urgent { &self.urgent } else { &self.flexible }
    }

    pub fn part_mut(&mut self, part: Part) -> &mut T {
        if part == Part::Urgent { &mut self.urgent } else { &mut self.flexible }
    }

    pub fn map<U>(&self, mut f: impl FnMut(&T) -> U) -> ByUrgency<U> {
        ByUrgency::from_fn(|part| f(self.part(part)))
    }
}

/// A request to forecast job arrivals for one horizon, starting with the step after the history ends.
#[derive(Debug, Clone, PartialEq)]
pub struct ForecastRequest {
    pub step: Step,
    /// The number, on the region's `DemandClock`, of the first step to forecast.
    pub first: i64,
    /// The calendar time at which that step begins.
    pub begins_at: Timestamp,
    /// The GPUs requested by the jobs that arrived in each complete past step, oldest first. A part that
    /// should not be forecast is empty.
    pub history: ByUrgency<Vec<f32>>,
}

impl ForecastRequest {
    pub fn answer(&self, arrivals: ByUrgency<Vec<Quantiles>>) -> Forecast {
        Forecast { step: self.step, first: self.first, arrivals, notices: Vec::new() }
    }
}

/// The forecaster's reply to a `ForecastRequest`.
#[derive(Debug, Clone, PartialEq)]
pub struct Forecast {
    pub step: Step,
    pub first: i64,
    /// The GPUs that arriving jobs are expected to request in each step, starting with step number `first`.
    pub arrivals: ByUrgency<Vec<Quantiles>>,
    pub notices: Vec<Notice>,
}

/// A message for operators about a region's demand or its forecaster.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Notice {
    UnusualDemand {
        part: Part,
        gpus: f32,
        forecast: Quantiles,
    },
    /// A newly trained model has replaced the old one. The losses are in GPUs, measured on recent days that
    /// the new model was not trained on.
    ModelReplaced {
        part: Part,
        step: Step,
        old_loss: f32,
        new_loss: f32,
    },
    /// The model's loss has drifted above that of the seasonal-naive baseline, so the baseline is used
    /// instead.
    Drifted {
        part: Part,
        step: Step,
        loss: f32,
        naive_loss: f32,
    },
    ModelFailed {
        part: Part,
        step: Step,
        problem: String,
    },
    FileUnusable {
        problem: String,
    },
    HolidaysUnknown {
        problem: String,
    },
    HistoryTooOld {
        ends_at: Timestamp,
    },
}

impl fmt::Display for Notice {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::UnusualDemand { part, gpus, forecast: Quantiles { p10, p90, .. } } => {
                let range = if p10.round() == p90.round() { String::new() } else { format!("{p10:.0} to ") };
                write!(
                    f,
                    "unusual demand: {part} jobs asked for {gpus:.0} GPUs in an hour, against a forecast of {range}{p90:.0}"
                )
            }
            Self::ModelReplaced { part, step, old_loss, new_loss } => write!(
                f,
                "the {step} forecast of {part} demand has a new model, with a loss of {new_loss:.2} GPUs against {old_loss:.2}"
            ),
            Self::Drifted { part, step, loss, naive_loss } => write!(
                f,
                "the {step} forecast of {part} demand has drifted, with a loss of {loss:.2} GPUs against {naive_loss:.2} \
                 for seasonal-naive, so seasonal-naive is used instead"
            ),
            Self::ModelFailed { part, step, problem } => {
                write!(f, "the {step} forecast of {part} demand falls back to seasonal-naive: {problem}")
            }
            Self::FileUnusable { problem } => {
                write!(f, "forecasting continues without a model file: {problem}")
            }
            Self::HistoryTooOld { ends_at } => {
                write!(f, "--history ends at {ends_at}, over four weeks ago, so only its run times are used")
            }
            Self::HolidaysUnknown { problem } => f.write_str(problem),
        }
    }
}

/// A job from an imported history, which ran before the region began to record jobs itself.
#[derive(Debug, Clone, PartialEq)]
pub struct PastJob {
    pub submitted_at: Timestamp,
    pub team: TeamName,
    pub class: Class,
    pub gpus: Gpus,
    pub ran: Duration,
    pub limit: Duration,
    /// The time from the job's submission to its deadline, if it had one.
    pub due_in: Option<Duration>,
}

/// The clock that numbers the hours and steps of demand.
#[derive(Debug, Clone, Copy)]
pub struct DemandClock {
    /// The real length of one demand hour. It is one hour, unless a demo runs the day faster.
    pub hour: Duration,
}

impl DemandClock {
    pub fn hour_at(self, time: Timestamp) -> i64 {
        self.step_at(Step::Hour, time)
    }

    pub fn start_of(self, hour: i64) -> Timestamp {
        self.start_of_step(Step::Hour, hour)
    }

    pub fn step_at(self, step: Step, time: Timestamp) -> i64 {
        (time.millis() * step.per_hour() as i64).div_euclid(self.hour.millis())
    }

    pub fn start_of_step(self, step: Step, number: i64) -> Timestamp {
        let per_hour = step.per_hour() as i64;
        Timestamp::from_millis((number * self.hour.millis() + per_hour - 1).div_euclid(per_hour))
    }

    /// The calendar time that the real instant `time` represents. The two are equal unless the clock runs
    /// fast.
    pub fn calendar(self, time: Timestamp) -> Timestamp {
        if self.hour == Duration::hours(1) {
            return time;
        }
        // A fast clock cycles through the eight weeks from this Monday, in which no major time zone changes
        // its UTC offset.
        const JANUARY_2024: Timestamp = Timestamp::from_millis(1_704_067_200_000);
        let into_cycle = time.millis().rem_euclid(8 * 168 * self.hour.millis());
        JANUARY_2024 + Duration::hours(1) * Duration::from_millis(into_cycle).per(self.hour)
    }
}
