//! A chart as an SVG file.

use std::path::Path;

use sunward_domain::demand::Quantiles;

use super::chart::Chart;

const WIDTH: f32 = 900.0;
const HEIGHT: f32 = 380.0;
const LEFT: f32 = 70.0;
const RIGHT: f32 = WIDTH - 20.0;
const TOP: f32 = 44.0;
const BOTTOM: f32 = HEIGHT - 56.0;
const ACTUAL: &str = "#1f2933";
const FORECAST: &str = "#d9730d";

impl Chart<'_> {
    pub fn write_svg(&self, path: &Path) -> anyhow::Result<()> {
        crate::output::write(path, self.svg())
    }

    fn svg(&self) -> String {
        let marks = self.marks();
        let x = |index: usize| LEFT + (RIGHT - LEFT) * index as f32 / (self.steps() - 1).max(1) as f32;
        let y = |gpus: f32| BOTTOM - (BOTTOM - TOP) * (gpus - marks[0]) / (marks[marks.len() - 1] - marks[0]);
        let point = |(gpus, index): (f32, usize)| format!("{:.1},{:.1} ", x(index), y(gpus));
        let level = |of: fn(&Quantiles) -> f32| {
            self.forecast.iter().map(of).zip(self.origin..self.steps()).map(point)
        };
        let band: String = level(|step| step.p90).chain(level(|step| step.p10).rev()).collect();
        let median: String = level(|step| step.p50).collect();
        let actual: String = self.actual.iter().copied().zip(0..).map(point).collect();
        let levels = marks.iter().map(|gpus| {
            let (y, x) = (y(*gpus), LEFT - 8.0);
            format!(
                r##"<path d="M{LEFT} {y:.1}H{RIGHT}" stroke="#e4e7eb"/><text x="{x}" y="{y:.1}" dy="4" text-anchor="end">{gpus}</text>"##
            )
        });
        let days = self.labels().into_iter().map(|(index, label)| {
            let (x, y) = (x(index), BOTTOM + 18.0);
            format!(
                r##"<path d="M{x:.1} {TOP}V{BOTTOM}" stroke="#e4e7eb"/><text x="{x:.1}" y="{y}" text-anchor="middle">{label}</text>"##
            )
        });
        let grid = levels.chain(days).collect::<Vec<_>>().join("\n");
        let (title, zone, legend) =
            (self.title.replace('&', "&amp;").replace('<', "&lt;"), self.zone, HEIGHT - 12.0);
        format!(
            r##"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {HEIGHT}" role="img" font-family="sans-serif" font-size="12" fill="#52606d">
<title>{title}</title>
<rect width="{WIDTH}" height="{HEIGHT}" fill="white"/>
<text x="{LEFT}" y="24" font-size="15" fill="{ACTUAL}">{title}</text>
{grid}
<polygon points="{band}" fill="{FORECAST}" opacity="0.2"/>
<polyline points="{median}" fill="none" stroke="{FORECAST}" stroke-width="2"/>
<polyline points="{actual}" fill="none" stroke="{ACTUAL}" stroke-width="1.5"/>
<text x="{LEFT}" y="{legend}"><tspan fill="{ACTUAL}">— actual</tspan><tspan dx="16" fill="{FORECAST}">— p50, shaded from p10 to p90</tspan><tspan dx="16">times in {zone}</tspan></text>
</svg>
"##
        )
    }
}
