//! Keeps a region's models: answers its requests, retrains, and falls back when a model goes wrong.
//!
//! It has no clock or thread of its own, so production and the simulator get the same forecasts from it.

use std::collections::BTreeMap;
use std::path::PathBuf;

use sunward_domain::demand::{ByUrgency, Forecast, ForecastRequest, Notice, Part, Quantiles, Step};

use crate::models::SeasonalNaive;
use crate::{Backtest, Calendar, Device, Error, Fitted, Kind, Model, Past, Series, Training};

const DAYS_BETWEEN_TRAININGS: i64 = 7;
/// Models are judged on this many of the latest days, which a challenger has not seen.
const DAYS_OF_TRIAL: usize = 3;
const ORIGINS_OF_TRIAL: usize = 10;
/// A model has drifted when its loss is this many times that of seasonal-naive.
const DRIFT: f32 = 1.5;
/// A loss of fewer GPUs than this troubles no plan.
const NEGLIGIBLE_LOSS: f32 = 0.5;

pub struct Forecaster {
    calendar: Calendar,
    device: Device,
    seed: u64,
    /// Where models outlive a restart.
    folder: Option<PathBuf>,
    streams: BTreeMap<(Step, Part), Stream>,
    calendar_warning: Option<String>,
}

/// The model for one part of demand at one length of step.
struct Stream {
    model: Fitted,
    /// The days on which it was last judged and last challenged.
    reviewed_on: Option<i64>,
    challenged_on: Option<i64>,
    is_set_aside: bool,
}

impl Forecaster {
    pub fn new(calendar: Calendar, device: Device, seed: u64, folder: Option<PathBuf>) -> Self {
        Self { calendar, device, seed, folder, streams: BTreeMap::new(), calendar_warning: None }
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
        let (step, history) = (request.step, request.history.part(part));
        if history.is_empty() {
            return Vec::new();
        }
        let start = request.begins_at - step.length() * history.len() as f64;
        let series = Series::new(start, step, history.clone(), &self.calendar);
        let day = request.first.div_euclid(step.per_day() as i64);
        let forecast = self.ask_model(part, series.past(), day, notices).unwrap_or_else(|error| {
            notices.push(Notice::ModelFailed { part, step, problem: error.to_string() });
            // Tomorrow the first model gets the stream back, on a device that cannot be lost.
            self.device = Device::CPU;
            if let Ok(model) = Fitted::first(step, &self.device) {
                let stream =
                    Stream { model, reviewed_on: Some(day), challenged_on: None, is_set_aside: true };
                self.streams.insert((step, part), stream);
            }
            None
        });
        forecast.or_else(|| SeasonalNaive.forecast(series.past()).ok()).unwrap_or_default()
    }

    /// `None` while the model is set aside.
    fn ask_model(
        &mut self,
        part: Part,
        past: Past,
        day: i64,
        notices: &mut Vec<Notice>,
    ) -> Result<Option<Vec<Quantiles>>, Error> {
        let mut stream = match self.streams.remove(&(past.step, part)) {
            Some(stream) => stream,
            None => self.open(past.step, part, notices)?,
        };
        if stream.reviewed_on.replace(day) != Some(day) {
            self.review(&mut stream, part, past, day, notices)?;
        }
        let forecast = (!stream.is_set_aside).then(|| stream.model.forecast(past)).transpose()?;
        self.streams.insert((past.step, part), stream);
        Ok(forecast)
    }

    fn path(&self, step: Step, part: Part) -> Option<PathBuf> {
        Some(self.folder.as_ref()?.join(format!("{part}-{step}.safetensors")))
    }

    fn open(&self, step: Step, part: Part, notices: &mut Vec<Notice>) -> Result<Stream, Error> {
        let stored = self.path(step, part).filter(|path| path.exists()).and_then(|path| {
            let loaded = Fitted::load(&path, &self.device);
            loaded.inspect_err(|error| notices.push(unusable(error))).ok()
        });
        let model = stored.map_or_else(|| Fitted::first(step, &self.device), Ok)?;
        Ok(Stream { model, reviewed_on: None, challenged_on: None, is_set_aside: false })
    }

    /// Tries the model on the last days against seasonal-naive and, when one is due, against a new model.
    fn review(
        &self,
        stream: &mut Stream,
        part: Part,
        past: Past,
        day: i64,
        notices: &mut Vec<Notice>,
    ) -> Result<(), Error> {
        let (step, trial) = (past.step, DAYS_OF_TRIAL * past.step.per_day());
        let Some(trial_from) = past.len().checked_sub(trial).filter(|before| *before >= trial) else {
            stream.is_set_aside = false;
            return Ok(());
        };
        let origins = (trial_from..past.len()).step_by(trial / ORIGINS_OF_TRIAL);
        let loss_of =
            |model: &dyn Model| Backtest::run(model, past, origins.clone()).map(|backtest| backtest.loss());
        let (mut loss, naive_loss) = (loss_of(&stream.model)?, loss_of(&SeasonalNaive)?);
        let has_drifted = |loss: f32| loss > (naive_loss * DRIFT).max(NEGLIGIBLE_LOSS);
        if has_drifted(loss)
            || stream.challenged_on.is_none_or(|last| (day - last).abs() >= DAYS_BETWEEN_TRAININGS)
        {
            stream.challenged_on = Some(day);
            let kind = if step == Step::Hour { Kind::Auto } else { Kind::Gru };
            let training = Training { device: &self.device, seed: self.seed, progress: &|_| {} };
            let challenger = Fitted::train(kind, past.until(trial_from), training);
            // A challenger that fails has lost, and no more.
            let tried = challenger.and_then(|challenger| Ok((loss_of(&challenger)?, challenger)));
            if let Some((new_loss, challenger)) = tried.ok().filter(|(new_loss, _)| *new_loss < loss) {
                notices.push(Notice::ModelReplaced { part, step, old_loss: loss, new_loss });
                notices.extend(
                    self.path(step, part)
                        .and_then(|path| challenger.save(&path).err())
                        .as_ref()
                        .map(unusable),
                );
                (stream.model, loss) = (challenger, new_loss);
            }
        }
        if has_drifted(loss) && !stream.is_set_aside {
            notices.push(Notice::Drifted { part, step, loss, naive_loss });
        }
        stream.is_set_aside = has_drifted(loss);
        Ok(())
    }
}

/// Any member may read a notice, so it names the file without the region's folder.
fn unusable(error: &sunward_formats::document::FileError) -> Notice {
    let file = error.path.file_name().unwrap_or_default().display();
    Notice::FileUnusable { problem: format!("{file} {}", error.problem) }
}
