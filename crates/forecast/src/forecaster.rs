//! Manages a region's models. It answers forecast requests, retrains periodically, and falls back to
//! seasonal-naive when a model fails or drifts.
//!
//! It has no clock or thread of its own, so it gives the same forecasts in production and in the simulator.

use std::collections::BTreeMap;
use std::path::PathBuf;

use sunward_domain::demand::{ByUrgency, Forecast, ForecastRequest, Notice, Part, Quantiles, Step};

use crate::models::SeasonalNaive;
use crate::{Backtest, Calendar, Device, Error, Fitted, Kind, Model, Past, Series, Training};

const DAYS_BETWEEN_TRAININGS: i64 = 7;
/// The number of most recent days on which models are compared. A candidate model is not trained on these
/// days.
const EVALUATION_DAYS: usize = 3;
const EVALUATION_ORIGINS: usize = 10;
/// The ratio of a model's loss to seasonal-naive's loss above which the model has drifted.
const DRIFT_RATIO: f32 = 1.5;
/// A loss, in GPUs, that is too small to affect planning. A model never counts as drifted below it.
const NEGLIGIBLE_LOSS: f32 = 0.5;

pub struct Forecaster {
    calendar: Calendar,
    device: Device,
    seed: u64,
    /// The folder in which trained models are saved, so that they survive a restart.
    folder: Option<PathBuf>,
    models: BTreeMap<(Step, Part), ModelState>,
    calendar_warning: Option<String>,
}

/// The model for one part of demand at one step length, and the state of its daily review.
struct ModelState {
    model: Fitted,
    /// The last day on which the model was reviewed.
    reviewed_on: Option<i64>,
    /// The last day on which a possible replacement for the model was trained.
    retrained_on: Option<i64>,
    /// Whether the model has failed or drifted, so that seasonal-naive is used in its place.
    is_suspended: bool,
}

impl Forecaster {
    pub fn new(calendar: Calendar, device: Device, seed: u64, folder: Option<PathBuf>) -> Self {
        Self { calendar, device, seed, folder, models: BTreeMap::new(), calendar_warning: None }
    }

    pub fn forecast(&mut self, request: &ForecastRequest) -> Forecast {
        let mut notices = Vec::new();
        let reach = request.begins_at + Step::Hour.length() * Step::Hour.horizon() as f64;
        let warning = self.calendar.warning(reach);
        if std::mem::replace(&mut self.calendar_warning, warning.clone()) != warning {
            notices.extend(warning.map(|problem| Notice::HolidaysUnknown { problem }));
        }
        let arrivals = ByUrgency::from_fn(|part| self.forecast_part(request, part, &mut notices));
        Forecast { notices, ..request.answer(arrivals) }
    }

    fn forecast_part(
        &mut self,
        request: &ForecastRequest,
        part: Part,
        notices: &mut Vec<Notice>,
    ) -> Vec<Quantiles> {
        let step = request.step;
        let history = request.history.part(part);
        if history.is_empty() {
            return Vec::new();
        }
        let start = request.begins_at - step.length() * history.len() as f64;
        let series = Series::new(start, step, history.clone(), &self.calendar);
        let day = request.first.div_euclid(step.per_day() as i64);
        let forecast = self.run_model(part, series.past(), day, notices).unwrap_or_else(|error| {
            notices.push(Notice::ModelFailed { part, step, problem: error.to_string() });
            // Use seasonal-naive for the rest of the day, and the initial model from tomorrow. Switch to the
            // CPU, in case the GPU caused the failure.
            self.device = Device::CPU;
            if let Ok(model) = Fitted::initial(step, &self.device) {
                let state =
                    ModelState { model, reviewed_on: Some(day), retrained_on: None, is_suspended: true };
                self.models.insert((step, part), state);
            }
            None
        });
        forecast.or_else(|| SeasonalNaive.forecast(series.past()).ok()).unwrap_or_default()
    }

    /// The forecast of the model for `part`, or `None` while that model is suspended.
    fn run_model(
        &mut self,
        part: Part,
        past: Past,
        day: i64,
        notices: &mut Vec<Notice>,
    ) -> Result<Option<Vec<Quantiles>>, Error> {
        let mut state = match self.models.remove(&(past.step, part)) {
            Some(state) => state,
            None => self.open(past.step, part, notices)?,
        };
        if state.reviewed_on.replace(day) != Some(day) {
            self.review(&mut state, part, past, day, notices)?;
        }
        let forecast = if state.is_suspended { None } else { Some(state.model.forecast(past)?) };
        self.models.insert((past.step, part), state);
        Ok(forecast)
    }

    fn path(&self, step: Step, part: Part) -> Option<PathBuf> {
        Some(self.folder.as_ref()?.join(format!("{part}-{step}.safetensors")))
    }

    /// Loads the saved model, or uses the initial model if there is no usable file.
    fn open(&self, step: Step, part: Part, notices: &mut Vec<Notice>) -> Result<ModelState, Error> {
        let stored = self.path(step, part).filter(|path| path.exists()).and_then(|path| {
            let loaded = Fitted::load(&path, &self.device);
            loaded.inspect_err(|error| notices.push(unusable(error))).ok()
        });
        let model = stored.map_or_else(|| Fitted::initial(step, &self.device), Ok)?;
        Ok(ModelState { model, reviewed_on: None, retrained_on: None, is_suspended: false })
    }

    /// Backtests the model on the last few days, and suspends it if it has drifted. If retraining is due or
    /// the model has drifted, first trains a candidate, which replaces the model if its loss is lower.
    fn review(
        &self,
        state: &mut ModelState,
        part: Part,
        past: Past,
        day: i64,
        notices: &mut Vec<Notice>,
    ) -> Result<(), Error> {
        let step = past.step;
        let test_steps = EVALUATION_DAYS * step.per_day();
        let Some(test_from) = past.len().checked_sub(test_steps).filter(|before| *before >= test_steps)
        else {
            state.is_suspended = false;
            return Ok(());
        };
        let origins = (test_from..past.len()).step_by(test_steps / EVALUATION_ORIGINS);
        let loss_of =
            |model: &dyn Model| Backtest::run(model, past, origins.clone()).map(|backtest| backtest.loss());
        let mut loss = loss_of(&state.model)?;
        let naive_loss = loss_of(&SeasonalNaive)?;
        let has_drifted = |loss: f32| loss > (naive_loss * DRIFT_RATIO).max(NEGLIGIBLE_LOSS);
        if has_drifted(loss)
            || state.retrained_on.is_none_or(|last| (day - last).abs() >= DAYS_BETWEEN_TRAININGS)
        {
            state.retrained_on = Some(day);
            let kind = if step == Step::Hour { Kind::Auto } else { Kind::Gru };
            let training = Training { device: &self.device, seed: self.seed, progress: &|_| {} };
            let candidate = Fitted::train(kind, past.until(test_from), training);
            // A candidate that fails is discarded, without affecting the current model.
            let tested = candidate.and_then(|candidate| Ok((loss_of(&candidate)?, candidate)));
            if let Ok((new_loss, candidate)) = tested
                && new_loss < loss
            {
                notices.push(Notice::ModelReplaced { part, step, old_loss: loss, new_loss });
                if let Some(path) = self.path(step, part)
                    && let Err(error) = candidate.save(&path)
                {
                    notices.push(unusable(&error));
                }
                state.model = candidate;
                loss = new_loss;
            }
        }
        if has_drifted(loss) && !state.is_suspended {
            notices.push(Notice::Drifted { part, step, loss, naive_loss });
        }
        state.is_suspended = has_drifted(loss);
        Ok(())
    }
}

/// The notice for a model file that cannot be read or written. Any user may read notices, so it omits the
/// path of the region's folder.
fn unusable(error: &sunward_formats::document::FileError) -> Notice {
    let file = error.path.file_name().unwrap_or_default().display();
    Notice::FileUnusable { problem: format!("{file} {}", error.problem) }
}
