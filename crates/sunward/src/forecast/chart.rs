//! A chart of a forecast and the actual values, drawn in the terminal or as SVG.

use std::path::Path;

use sunward_dashboard::axis::Axis;
use sunward_dashboard::chart::{self, Layer};
use sunward_domain::demand::{Quantiles, Step, Tz};
use sunward_domain::text::round_step;
use sunward_domain::{Duration, Timestamp};
use sunward_forecast::Series;

use crate::terminal;

const MIN_COLUMNS: usize = 24;
const MAX_COLUMNS: usize = 72;
const ROWS_PER_TICK: usize = 2;
const TICKS: f32 = 6.0;

pub struct Chart<'a> {
    pub title: String,
    /// The time at which the first step begins.
    pub start: Timestamp,
    pub step: Step,
    pub zone: Tz,
    /// The actual values, from the first step. In a backtest they continue past the origin.
    pub actual: &'a [f32],
    /// The index of the step at which the forecast begins.
    pub origin: usize,
    pub forecast: &'a [Quantiles],
}

impl<'a> Chart<'a> {
    /// Builds a chart that shows one horizon of the series before the forecast.
    pub fn of_series(
        title: String,
        series: &'a Series,
        origin: usize,
        forecast: &'a [Quantiles],
        zone: Tz,
    ) -> Self {
        let step = series.step();
        let values = series.values();
        let first = origin.saturating_sub(step.horizon());
        let actual = &values[first..values.len().min(origin + forecast.len())];
        Self { title, start: series.time(first), step, zone, actual, origin: origin - first, forecast }
    }

    pub fn write_svg(&self, path: &Path) -> anyhow::Result<()> {
        let forecast = std::iter::repeat_n(None, self.origin).chain(self.forecast.iter().copied().map(Some));
        let mut layers = Layer::forecast(forecast.collect());
        if !self.actual.is_empty() {
            layers.push(Layer::actual(self.actual));
        }
        let hourly = chart::Chart::hourly(&self.title, self.start, self.zone, layers);
        crate::output::write(path, chart::Chart { step: self.step.length(), ..hourly }.svg_file())
    }

    fn steps(&self) -> usize {
        self.origin + self.forecast.len()
    }

    /// Returns the ticks of the vertical axis: at least two evenly spaced round numbers that span
    /// all the values.
    fn ticks(&self) -> Vec<f32> {
        let all = || self.actual.iter().copied().chain(self.forecast.iter().flat_map(|step| step.levels()));
        let low = all().reduce(f32::min).unwrap_or(0.0);
        let high = all().fold(0.0, f32::max);
        let spacing = round_step(((high - low) / TICKS).max(high / 1000.0)).max(1.0);
        let first = (low / spacing) as u32;
        (first..=((high / spacing).ceil() as u32).max(first + 1)).map(|tick| tick as f32 * spacing).collect()
    }

    /// Returns the labels of the time axis with their steps: one for each local day, or for each
    /// half hour if steps are five minutes.
    fn labels(&self) -> Vec<(usize, String)> {
        let (period, form) = match self.step {
            Step::Hour => (Duration::hours(24), "%a %-d %b"),
            Step::FiveMinutes => (Duration::minutes(30), "%H:%M"),
        };
        let axis = Axis { start: self.start, step: self.step.length(), zone: self.zone };
        axis.beginnings(period, self.steps())
            .map(|step| (step, axis.local(step).format(form).to_string()))
            .collect()
    }

    pub fn for_terminal(&self) -> String {
        let ticks = self.ticks();
        let steps = self.steps();
        let rows = (ticks.len() - 1) * ROWS_PER_TICK + 1;
        let row_of =
            |gpus: f32| ((gpus - ticks[0]) / (ticks[1] - ticks[0]) * ROWS_PER_TICK as f32).round() as usize;
        let margin = ticks[ticks.len() - 1].to_string().len();
        let available = terminal::size().map_or(usize::MAX, |size| size.columns).saturating_sub(margin + 2);
        let width = available.clamp(MIN_COLUMNS, MAX_COLUMNS);
        let mut columns = vec![vec![' '; rows]; width];
        for (column, cells) in columns.iter_mut().enumerate() {
            // A column that spans several steps shows the highest value.
            let span = column * steps / width..((column + 1) * steps / width).max(column * steps / width + 1);
            let forecast =
                span.clone().filter_map(|index| self.forecast.get(index.checked_sub(self.origin)?));
            if let Some(step) = forecast.max_by(|a, b| a.p50.total_cmp(&b.p50)) {
                (row_of(step.p10)..=row_of(step.p90)).for_each(|row| cells[row] = '░');
                cells[row_of(step.p50)] = '█';
            }
            if let Some(gpus) = span.filter_map(|index| self.actual.get(index).copied()).reduce(f32::max) {
                cells[row_of(gpus)] = '•';
            }
        }
        let mut text = format!("{}\n", self.title);
        for row in (0..rows).rev() {
            let cells = columns.iter().map(|cells| cells[row]);
            let tick =
                if row % ROWS_PER_TICK == 0 { ticks[row / ROWS_PER_TICK].to_string() } else { String::new() };
            text += format!("{tick:>margin$} │{}", String::from_iter(cells)).trim_end();
            text += "\n";
        }
        let mut axis = String::new();
        for (index, label) in self.labels() {
            let column = (index * width).div_ceil(steps);
            if column >= axis.chars().count() && column + label.len() < available {
                let gap = column - axis.chars().count();
                axis += &format!("{:gap$}╵{label}", "");
            }
        }
        let actual = if self.actual.is_empty() { "" } else { "• actual   " };
        text + &format!(
            "{:margin$}  {axis}\n{:margin$}  {actual}█ p50   ░ p10 to p90   times in {}\n",
            "", "", self.zone
        )
    }
}
