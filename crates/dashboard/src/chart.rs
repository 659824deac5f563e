//! Time-series charts as SVG, for a page or a standalone file. The plot stretches to any width,
//! while its text keeps its size.

use std::fmt::Write;

use maud::{Markup, html};
use sunward_domain::demand::{Quantiles, Tz};
use sunward_domain::text::{amount, round_step};
use sunward_domain::{Duration, Timestamp, Usd};

use crate::axis::Axis;
use crate::components::legend;

/// The style of a standalone file. It has no CSS variables, which many SVG viewers do not support.
const FILE_STYLE: &str = include_str!("../assets/chart-file.css");
const MAX_LEVELS: f32 = 4.0;
const MAX_LABELS: usize = 6;
/// The size in pixels of the plot in a standalone file.
const FILE_PLOT_WIDTH: f32 = 810.0;
const FILE_PLOT_HEIGHT: f32 = 280.0;
/// The coordinates of a plot on a page, which the browser stretches to fit.
const PAGE_SCALE: Scale = Scale { step_width: 1.0, height: 1000.0 };

/// The coordinate system in which a plot's layers are drawn.
#[derive(Clone, Copy)]
struct Scale {
    step_width: f32,
    height: f32,
}

pub struct Chart {
    pub title: String,
    pub start: Timestamp,
    pub step: Duration,
    pub zone: Tz,
    pub is_money: bool,
    pub layers: Vec<Layer>,
    /// The step at which to draw the "now" marker.
    pub now: Option<usize>,
    /// The minimum top of the vertical axis, so that several charts can share a scale.
    pub min_top: f32,
}

/// One series of a chart, drawn as a line or as a filled area.
pub struct Layer {
    pub name: &'static str,
    /// The CSS class that sets the layer's colour.
    pub tone: &'static str,
    is_line: bool,
    /// The low and high value at each step, or `None` where there is no data.
    spans: Vec<Option<(f32, f32)>>,
    is_a_range: bool,
}

impl Layer {
    pub fn line(
        name: &'static str,
        tone: &'static str,
        values: impl IntoIterator<Item = Option<f32>>,
    ) -> Self {
        let spans = values.into_iter().map(|value| Some((0.0, value?))).collect();
        Self { name, tone, is_line: true, spans, is_a_range: false }
    }

    pub fn band(
        name: &'static str,
        tone: &'static str,
        spans: impl IntoIterator<Item = Option<(f32, f32)>>,
    ) -> Self {
        Self { name, tone, is_line: false, spans: spans.into_iter().collect(), is_a_range: true }
    }

    /// Returns the layers of a forecast: its range from p10 to p90, and its median.
    pub fn forecast(steps: Vec<Option<Quantiles>>) -> Vec<Self> {
        let range = steps.iter().map(|step| step.map(|step| (step.p10, step.p90)));
        vec![
            Self::band("Likely range, p10 to p90", "band", range),
            Self::line("Forecast", "forecast", steps.iter().map(|step| step.map(|step| step.p50))),
        ]
    }

    /// Returns the line of actual values to draw over a forecast.
    pub fn actual(values: &[f32]) -> Self {
        Self::line("Actual", "actual", values.iter().copied().map(Some))
    }

    /// Returns stacked areas, each drawn on top of the previous ones. A part is (name, tone,
    /// values).
    pub fn stack(parts: impl IntoIterator<Item = (&'static str, &'static str, Vec<f32>)>) -> Vec<Self> {
        let mut base = Vec::new();
        let layer = |(name, tone, values): (_, _, Vec<f32>)| {
            base.resize(values.len().max(base.len()), 0.0);
            let spans = base.iter_mut().zip(values).map(|(base, value)| {
                *base += value;
                Some((*base - value, *base))
            });
            Self { name, tone, is_line: false, spans: spans.collect(), is_a_range: false }
        };
        parts.into_iter().map(layer).collect()
    }

    /// Returns the layer's SVG path, with the value `top` at the top of the plot.
    fn outline(&self, top: f32, Scale { step_width: width, height }: Scale) -> String {
        let mut path = String::new();
        let mut is_joined = false;
        let y = |value: f32| (height * (1.0 - value / top)).round();
        for (step, span) in self.spans.iter().enumerate() {
            let x = step as f32 * width;
            _ = match *span {
                Some((_, high)) if self.is_line && is_joined => write!(path, "V{}h{width}", y(high)),
                Some((_, high)) if self.is_line => write!(path, "M{x} {}h{width}", y(high)),
                Some((low, high)) if high > low => {
                    write!(path, "M{x} {}h{width}V{}h-{width}z", y(high), y(low))
                }
                _ => Ok(()),
            };
            is_joined = span.is_some();
        }
        path
    }
}

impl Chart {
    pub fn hourly(title: impl Into<String>, start: Timestamp, zone: Tz, layers: Vec<Layer>) -> Self {
        Self {
            title: title.into(),
            start,
            step: Duration::hours(1),
            zone,
            is_money: false,
            layers,
            now: None,
            min_top: 1.0,
        }
    }

    pub fn peak(&self) -> f32 {
        self.layers
            .iter()
            .flat_map(|layer| layer.spans.iter().flatten())
            .map(|(_, high)| *high)
            .fold(0.0, f32::max)
    }

    fn steps(&self) -> usize {
        self.layers.iter().map(|layer| layer.spans.len()).max().unwrap_or(0).max(1)
    }

    fn axis(&self) -> Axis {
        Axis { start: self.start, step: self.step, zone: self.zone }
    }

    /// Returns the labels of the time axis with their steps. They mark local days, or shorter
    /// periods in a short chart.
    fn labels(&self) -> Vec<(usize, String)> {
        let length = self.step * self.steps() as f64;
        let (period, form) = if length < Duration::hours(6) {
            (Duration::minutes(30), "%H:%M")
        } else if length < Duration::hours(48) {
            (Duration::hours(6), "%a %H:%M")
        } else {
            (Duration::hours(24), "%a %-d %b")
        };
        let starts: Vec<_> = self.axis().beginnings(period, self.steps()).collect();
        let shown = starts.iter().step_by(starts.len().div_ceil(MAX_LABELS).max(1));
        shown.map(|step| (*step, self.axis().local(*step).format(form).to_string())).collect()
    }

    fn amount(&self, value: f32) -> String {
        if self.is_money { Usd(value.into()).to_string() } else { amount(value.into()) }
    }

    fn tooltip(&self, step: usize) -> String {
        let figures = self.layers.iter().filter_map(|layer| {
            let (low, high) = (*layer.spans.get(step)?)?;
            Some(if layer.is_a_range {
                format!("\n{}: {} to {}", layer.name, self.amount(low), self.amount(high))
            } else {
                format!("\n{}: {}", layer.name, self.amount(high - low))
            })
        });
        self.axis().local(step).format("%a %-d %b %H:%M").to_string() + &figures.collect::<String>()
    }

    /// Draws the chart as part of an HTML page.
    pub(crate) fn draw(&self) -> Markup {
        html! {
            figure.chart {
                figcaption { (self.title) }
                svg.plot role="img" aria-label=(self.summary()) { (self.plot(PAGE_SCALE)) }
                (legend(self.layers.iter().map(|layer| (layer.tone, layer.name))))
            }
        }
    }

    /// Draws the chart as a standalone SVG file. Only the layers of a forecast have colours there.
    pub fn svg_file(&self) -> String {
        // Draw in pixels. A viewer without `non-scaling-stroke` would distort the lines of a stretched plot.
        let scale = Scale { step_width: FILE_PLOT_WIDTH / self.steps() as f32, height: FILE_PLOT_HEIGHT };
        let file = html! {
            svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 900 380" role="img" aria-label=(self.summary()) {
                title { (self.title) }
                style { (FILE_STYLE) }
                rect.backdrop width="100%" height="100%" {}
                text.caption x="70" y="24" { (self.title) }
                svg x="70" y="44" width=(FILE_PLOT_WIDTH) height=(FILE_PLOT_HEIGHT) { (self.plot(scale)) }
                text x="70" y="368" {
                    @for layer in &self.layers {
                        tspan class=(layer.tone) { "■\u{a0}" } (layer.name) "\u{2003}"
                    }
                    "Times in " (self.zone)
                }
            }
        };
        file.into_string()
    }

    fn summary(&self) -> String {
        format!("{}, over time. The maximum is {}.", self.title, self.amount(self.peak()))
    }

    /// Draws the grid, the axes and the layers, to fill the enclosing `svg` element.
    fn plot(&self, scale: Scale) -> Markup {
        let steps = self.steps();
        let peak = self.peak().max(self.min_top);
        let spacing = round_step(peak / MAX_LEVELS);
        let levels = (peak / spacing).ceil() as usize;
        let across = |step: usize| format!("{:.2}%", 100.0 * step as f32 / steps as f32);
        let down = |level: usize| format!("{:.2}%", 100.0 - 100.0 * level as f32 / levels as f32);
        html! {
            @for level in 0..=levels {
                line.grid x2="100%" y1=(down(level)) y2=(down(level)) {}
                text x="-8" y=(down(level)) dy="4" text-anchor="end" { (self.amount(spacing * level as f32)) }
            }
            @for (index, (step, label)) in self.labels().iter().enumerate() {
                line.grid x1=(across(*step)) x2=(across(*step)) y2="100%" {}
                @if step * 10 < steps * 9 {
                    text.spare[index % 2 == 1] x=(across(*step)) y="100%" dy="18" { (label) }
                }
            }
            svg viewBox={ "0 0 " (steps as f32 * scale.step_width) " " (scale.height) } preserveAspectRatio="none" {
                @for layer in &self.layers {
                    path class={ (layer.tone) @if layer.is_line { " line" } } d=(layer.outline(spacing * levels as f32, scale)) {}
                }
                @for step in 0..steps {
                    rect.step x=(step as f32 * scale.step_width) width=(scale.step_width) height=(scale.height) { title { (self.tooltip(step)) } }
                }
            }
            @if let Some(now) = self.now {
                line.now x1=(across(now)) x2=(across(now)) y2="100%" {}
                text x=(across(now)) y="-5" text-anchor="middle" { "now" }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_breaks_where_it_has_no_value_and_a_stack_rests_on_what_is_below() {
        let line = Layer::line("", "", [Some(1.0), Some(2.0), None, Some(4.0)]);
        let stack = Layer::stack([("", "", vec![1.0, 0.0]), ("", "", vec![1.0, 2.0])]);

        assert_eq!(line.outline(4.0, PAGE_SCALE), "M0 750h1V500h1M3 0h1");
        assert_eq!(stack[1].outline(4.0, PAGE_SCALE), "M0 500h1V750h-1zM1 500h1V1000h-1z");
    }

    #[test]
    fn days_begin_at_local_midnight_also_where_that_is_not_on_the_hour() {
        let layers = vec![Layer::line("", "", [None; 60])];
        let chart = Chart::hourly("", "2027-01-04T00:00:00Z".parse().unwrap(), Tz::Asia__Kolkata, layers);

        assert_eq!(chart.labels(), [(19, "Tue 5 Jan".into()), (43, "Wed 6 Jan".into())]);
    }
}
