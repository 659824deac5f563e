//! Workload semantics: corrects a forecast according to the kinds of job that arrived recently.
//!
//! The jobs of each step form one document of words such as `team=vision`. TF-IDF and a truncated SVD reduce
//! the document to a few covariates, and a ridge regression predicts the model's error from them.

use std::collections::BTreeMap;
use std::path::Path;

use nalgebra::{DMatrix, DVector};
use sunward_domain::demand::{Quantiles, Tz};
use sunward_domain::{Duration, Timestamp};
use sunward_formats::document::FileError;
use sunward_formats::table::{LocalTimes, Row, read_table};

use crate::backtest::bands;
use crate::numbers::{map_quantiles, ridge, sort_and_clamp};
use crate::{Backtest, Error, Model, Past, Series};

const COVARIATES: usize = 8;
const VOCABULARY: usize = 200;
/// The categorical columns that become words. Only columns that are known at submission are used, because a
/// job's run time or outcome would leak the future.
const KINDS: [&str; 9] =
    ["team", "user", "class", "name", "region", "residency", "partition", "qos", "gpu_spec"];
/// The numeric columns that become words, each rounded to a power of two.
const SIZES: [&str; 9] = [
    "nodes",
    "gpus_per_node",
    "time_limit_s",
    "checkpoint_gb",
    "data_gb",
    "num_gpu",
    "gpu_milli",
    "cpu_milli",
    "memory_mib",
];
/// The number of steps before an origin over which the covariates are averaged.
const RECENT_STEPS: usize = 6;
const STEPS_LEARNED_FROM: usize = 8 * 168;
const ORIGINS_APART: usize = 5;
/// The ridge penalty, equivalent to this many extra origins that showed no effect. It is large because
/// neighbouring origins share most of their errors.
const RIDGE_PENALTY: f64 = 500.0;

/// The number of times that each word occurs in each step of a series.
pub struct Workload {
    documents: Vec<BTreeMap<String, u32>>,
}

impl Workload {
    /// Reads a table of jobs. With an `epoch`, submission times come from the column `creation_time`, in
    /// seconds since that time. Otherwise they come from the column `submit`.
    pub fn read(path: &Path, series: &Series, zone: Tz, epoch: Option<Timestamp>) -> Result<Self, FileError> {
        let mut documents = vec![BTreeMap::new(); series.values().len()];
        let mut times = LocalTimes::new(zone);
        let mut read = |row: &Row| {
            let time = match epoch {
                Some(epoch) => {
                    epoch
                        + Duration::seconds(1)
                            * row.require("creation_time", |row, column| row.number(column, 1e10))?
                }
                None => times.read(row, "submit")?,
            };
            let step = (time - series.time(0)).per(series.step().length());
            if step >= 0.0
                && let Some(document) = documents.get_mut(step as usize)
            {
                words(row).for_each(|word| *document.entry(word).or_default() += 1);
            }
            Ok(())
        };
        let result = read_table(path, &[if epoch.is_some() { "creation_time" } else { "submit" }], &mut read);
        result.map_err(|mut error| {
            if error.problem.message.ends_with("columns: submit") {
                error.problem.message +=
                    "; if `creation_time` holds seconds, give the time that they count from with --jobs-epoch";
            }
            error
        })?;
        if documents.iter().all(BTreeMap::is_empty) {
            let from = series.time(0);
            let to = series.time(documents.len());
            let columns = [KINDS, SIZES].concat().join(", ");
            let problem = format!(
                "has no job from {from} to {to} (the period of the series) with a value in any of {columns}"
            );
            return Err(sunward_formats::document::Malformed::new(None, problem).in_file(path));
        }
        Ok(Self { documents })
    }

    /// The covariates, with a row for each step. The vocabulary and the principal axes come only from the
    /// first `known` steps.
    fn covariates(&self, known: usize) -> DMatrix<f64> {
        let mut steps_with = BTreeMap::<&String, usize>::new();
        self.documents[..known]
            .iter()
            .flat_map(BTreeMap::keys)
            .for_each(|word| *steps_with.entry(word).or_default() += 1);
        let mut vocabulary: Vec<_> = steps_with.into_iter().collect();
        vocabulary.sort_by_key(|(_, steps)| std::cmp::Reverse(*steps));
        vocabulary.truncate(VOCABULARY);
        if vocabulary.is_empty() {
            return DMatrix::zeros(self.documents.len(), 1);
        }
        let mut weights = DMatrix::from_fn(self.documents.len(), vocabulary.len(), |step, word| {
            let (word, steps) = vocabulary[word];
            let rarity = 1.0 + ((1 + known) as f64 / (1 + steps) as f64).ln();
            self.documents[step].get(word).map_or(0.0, |count| f64::from(*count).ln_1p() * rarity)
        });
        weights.row_iter_mut().for_each(|mut row| _ = row.try_normalize_mut(0.0));
        let seen = weights.rows(0, known);
        let axes = seen.tr_mul(&seen).symmetric_eigen();
        let mut order: Vec<_> = (0..vocabulary.len()).collect();
        order.sort_by(|a, b| axes.eigenvalues[*b].total_cmp(&axes.eigenvalues[*a]));
        order.truncate(COVARIATES);
        let mut covariates = weights * axes.eigenvectors.select_columns(&order);
        for mut column in covariates.column_iter_mut() {
            let centre = column.rows(0, known).mean();
            let spread = column.rows(0, known).variance().sqrt();
            column.apply(|value| *value = (*value - centre) / spread.max(1e-6));
        }
        covariates
    }

    /// Wraps `model` in a correction, which is learned by regressing its errors within `past` on the
    /// workload.
    pub fn inform(&self, model: Box<dyn Model>, past: Past) -> Result<Box<dyn Model>, Error> {
        let mut corrected =
            WorkloadCorrected { model, covariates: self.covariates(past.len()), effects: Vec::new() };
        let first = past.len().saturating_sub(STEPS_LEARNED_FROM).max(past.step.per_day());
        let backtest = Backtest::run(&*corrected.model, past, (first..past.len()).step_by(ORIGINS_APART))?;
        let size = corrected.covariates.ncols();
        for band in bands(past.step) {
            let mut gram = DMatrix::zeros(size, size);
            let mut moments = DVector::zeros(size);
            for outcome in backtest.outcomes().filter(|outcome| band.contains(&outcome.ahead)) {
                let recent = corrected.recent(outcome.origin);
                // The error is in units of the forecast's width, and is clamped so that one outage cannot
                // dominate the fit.
                let error =
                    ((outcome.actual - outcome.forecast.p50) / width(outcome.forecast)).clamp(-1.0, 1.0);
                gram += &recent * recent.transpose() / band.len() as f64;
                moments += recent * f64::from(error) / band.len() as f64;
            }
            let effect = ridge(gram, &moments, &DVector::repeat(size, RIDGE_PENALTY));
            corrected.effects.extend(band.map(|_| effect.clone()));
        }
        Ok(Box::new(corrected))
    }
}

fn width(forecast: Quantiles) -> f32 {
    (forecast.p90 - forecast.p10).max(1e-6)
}

fn words(row: &Row) -> impl Iterator<Item = String> {
    // Digits are removed from job names, because they identify single runs and not kinds of job.
    let kinds = KINDS.iter().filter_map(|column| {
        let text = row.text(column)?.to_lowercase();
        let text = if *column == "name" { text.replace(char::is_numeric, "") } else { text };
        Some(format!("{column}={text:.64}"))
    });
    let sizes = SIZES.iter().filter_map(|column| {
        Some(format!("{column}=2^{}", row.number(column, f64::MAX).ok()??.log2().round()))
    });
    kinds.chain(sizes)
}

/// A model whose forecasts are shifted according to the recent workload.
struct WorkloadCorrected {
    model: Box<dyn Model>,
    covariates: DMatrix<f64>,
    /// The regression coefficients for each step ahead.
    effects: Vec<DVector<f64>>,
}

impl WorkloadCorrected {
    fn recent(&self, origin: usize) -> DVector<f64> {
        let steps = RECENT_STEPS.min(origin);
        self.covariates.rows(origin - steps, steps).row_mean_tr()
    }
}

impl Model for WorkloadCorrected {
    fn forecast(&self, past: Past) -> Result<Vec<Quantiles>, Error> {
        let recent = self.recent(past.len());
        let shift = |(step, effect): (Quantiles, &DVector<f64>)| {
            sort_and_clamp(map_quantiles(step, |gpus| gpus + effect.dot(&recent) as f32 * width(step)))
        };
        Ok(self.model.forecast(past)?.into_iter().zip(&self.effects).map(shift).collect())
    }
}
