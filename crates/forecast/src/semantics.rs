//! Workload semantics: what kinds of job arrived in each step, as a few numbers that correct a forecast.
//!
//! A step's jobs are one document of words such as `team=vision`. TF-IDF and a truncated SVD turn it into
//! covariates, and a ridge regression says what those have meant for the model's errors.

use std::collections::BTreeMap;
use std::path::Path;

use nalgebra::{DMatrix, DVector};
use sunward_domain::demand::{Quantiles, Tz};
use sunward_domain::{Duration, Timestamp};
use sunward_formats::document::FileError;
use sunward_formats::table::{LocalTimes, Row, read_table};

use crate::backtest::bands;
use crate::numbers::{ridge, tidy};
use crate::{Backtest, Error, Model, Past, Series};

const COVARIATES: usize = 8;
const VOCABULARY: usize = 200;
/// Only what is known when a job is submitted. Its run time and its fate would give the future away.
const KINDS: [&str; 9] =
    ["team", "user", "class", "name", "region", "residency", "partition", "qos", "gpu_spec"];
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
/// The covariates at an origin are the mean of this many steps before it.
const RECENT_STEPS: usize = 6;
const STEPS_LEARNED_FROM: usize = 8 * 168;
const ORIGINS_APART: usize = 5;
/// As if this many more origins had shown no effect. Neighbouring origins share most of their errors.
const DOUBT: f64 = 500.0;

/// How often each word came in each step of a series.
pub struct Workload {
    documents: Vec<BTreeMap<String, u32>>,
}

impl Workload {
    /// `epoch` is the time from which a `creation_time` column counts its seconds.
    pub fn read(path: &Path, series: &Series, zone: Tz, epoch: Option<Timestamp>) -> Result<Self, FileError> {
        let (mut documents, mut times) =
            (vec![BTreeMap::new(); series.values().len()], LocalTimes::new(zone));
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
            if let Some(document) = documents.get_mut(step as usize).filter(|_| step >= 0.0) {
                words(row).for_each(|word| *document.entry(word).or_default() += 1);
            }
            Ok(())
        };
        let result = read_table(path, &[if epoch.is_some() { "creation_time" } else { "submit" }], &mut read);
        result.map_err(|mut error| {
            if error.problem.message.ends_with("columns: submit") {
                error.problem.message +=
                    "; for seconds in `creation_time`, say when they start with --jobs-epoch";
            }
            error
        })?;
        if documents.iter().all(BTreeMap::is_empty) {
            let (from, to, columns) =
                (series.time(0), series.time(documents.len()), [KINDS, SIZES].concat().join(", "));
            let problem =
                format!("has no job from {from} to {to}, which the series covers, with any of {columns}");
            return Err(sunward_formats::document::Malformed::new(None, problem).in_file(path));
        }
        Ok(Self { documents })
    }

    /// Every step's covariates. The vocabulary and the axes come from the first `known` steps alone.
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
            let (centre, spread) = (column.rows(0, known).mean(), column.rows(0, known).variance().sqrt());
            column.apply(|value| *value = (*value - centre) / spread.max(1e-6));
        }
        covariates
    }

    /// `model`, corrected by what the workload said of its errors within `past`.
    pub fn inform(&self, model: Box<dyn Model>, past: Past) -> Result<Box<dyn Model>, Error> {
        let mut informed = Informed { model, covariates: self.covariates(past.len()), effects: Vec::new() };
        let first = past.len().saturating_sub(STEPS_LEARNED_FROM).max(past.step.per_day());
        let backtest = Backtest::run(&*informed.model, past, (first..past.len()).step_by(ORIGINS_APART))?;
        let size = informed.covariates.ncols();
        for band in bands(past.step) {
            let (mut gram, mut moments) = (DMatrix::zeros(size, size), DVector::zeros(size));
            for outcome in backtest.outcomes().filter(|outcome| band.contains(&outcome.ahead)) {
                let recent = informed.recent(outcome.origin);
                // In widths of the forecast, and capped, so that one outage does not set the effect.
                let error =
                    ((outcome.actual - outcome.forecast.p50) / width(outcome.forecast)).clamp(-1.0, 1.0);
                gram += &recent * recent.transpose() / band.len() as f64;
                moments += recent * f64::from(error) / band.len() as f64;
            }
            let effect = ridge(gram, &moments, &DVector::repeat(size, DOUBT));
            informed.effects.extend(band.map(|_| effect.clone()));
        }
        Ok(Box::new(informed))
    }
}

fn width(forecast: Quantiles) -> f32 {
    (forecast.p90 - forecast.p10).max(1e-6)
}

fn words(row: &Row) -> impl Iterator<Item = String> {
    // Numbers in a name tell runs apart, not kinds of run.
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

struct Informed {
    model: Box<dyn Model>,
    covariates: DMatrix<f64>,
    /// For each step ahead.
    effects: Vec<DVector<f64>>,
}

impl Informed {
    fn recent(&self, origin: usize) -> DVector<f64> {
        let steps = RECENT_STEPS.min(origin);
        self.covariates.rows(origin - steps, steps).row_mean_tr()
    }
}

impl Model for Informed {
    fn forecast(&self, past: Past) -> Result<Vec<Quantiles>, Error> {
        let recent = self.recent(past.len());
        let shift = |(step, effect): (Quantiles, &DVector<f64>)| {
            tidy(step.levels().map(|gpus| gpus + effect.dot(&recent) as f32 * width(step)))
        };
        Ok(self.model.forecast(past)?.into_iter().zip(&self.effects).map(shift).collect())
    }
}
