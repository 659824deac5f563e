//! The report of a simulation: one self-contained HTML page with no script.

use maud::{Markup, PreEscaped, Render, html};
use sunward_domain::Duration;
use sunward_domain::text::{amount, plain};
use sunward_domain::topology::Region;
use sunward_simulator::{Figures, Scenario, Timeline};

use crate::chart::{Chart, Layer};
use crate::components::{bar, card, empty, figure_table, legend, table, tiles, user_text};
use crate::layout::{STYLE, brand, document};

pub struct Report<'a> {
    /// A description of the scenario that was replayed.
    pub title: String,
    /// The assumptions that a reader needs in order to interpret the figures.
    pub assumptions: &'a [String],
    pub scenario: &'a Scenario,
    /// The runs to show. The first is the subject of the report.
    pub runs: Vec<Run<'a>>,
    /// The index of the run that the first run is compared with.
    pub baseline: Option<usize>,
    /// A note that explains what the baseline represents.
    pub caveat: Option<&'a str>,
    /// The table of all figures. Each row has a name, followed by a figure for each run.
    pub figures: Vec<Vec<String>>,
    /// The table of reservation advice, headings first, or the reason why there is none.
    pub reservations: Result<Vec<Vec<String>>, String>,
}

pub struct Run<'a> {
    pub heading: &'a str,
    pub figures: &'a Figures,
    pub timeline: &'a Timeline,
}

/// Formats an amount from `Figures`, which is already rounded to whole dollars.
fn dollars(usd: f64) -> String {
    format!("${}", amount(usd))
}

fn hours(hours: f64) -> String {
    (Duration::minutes(1) * (hours * 60.0).round()).rounded().to_string()
}

impl Report<'_> {
    pub fn html(&self) -> String {
        let head = html! {
            meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'";
            style { (PreEscaped(STYLE)) }
        };
        let body = html! {
            header.top { (brand()) span.who { "Simulation report" } }
            main {
                h1 { (user_text(&self.verdict())) }
                p.lead { (user_text(&self.title)) ", from " (self.scenario.start.utc().format("%-d %B %Y")) ". " (self.caveat.unwrap_or_default()) }
                (self.headlines())
                (card("Spend on rent and egress", self.spend()))
                div.pair {
                    (card("Deadlines missed", self.bars("Missed", |it| it.missed_pct, |share| format!("{share}%"))))
                    (card("Wait, 95th percentile", self.bars("Wait", |it| it.p95_wait_h, hours)))
                }
                (card("GPUs in use, by region", self.use_by_region()))
                (card("Moves", self.moves()))
                (card("What to reserve", self.reservations()))
                (card("All figures", self.every_figure()))
                (card("How to read this", html! {
                    ul { @for assumption in self.assumptions { li { (user_text(assumption)) } } }
                }))
            }
        };
        document(&self.title, &head, &body).into_string()
    }

    fn compared(&self) -> (&Run<'_>, Option<&Run<'_>>) {
        (&self.runs[0], self.baseline.map(|index| &self.runs[index]))
    }

    fn verdict(&self) -> String {
        let (run, baseline) = self.compared();
        let name = run.heading;
        let spend = run.figures.spend_usd;
        let Some(Run { heading: other, figures: Figures { spend_usd: theirs, .. }, .. }) = baseline else {
            return format!("{name} would have spent {} on rent and egress", dollars(spend));
        };
        let other = other.replacen("A queue", "a queue", 1);
        let (amount, word) = match theirs - spend {
            saving if saving > 0.0 => (format!("{:.0}% less", (100.0 * saving / theirs).floor()), "than"),
            saving if saving < 0.0 => (format!("{} more", dollars(-saving)), "than"),
            _ => ("the same".into(), "as"),
        };
        format!("{name} would have spent {amount} on rent and egress {word} {other}")
    }

    fn headlines(&self) -> Markup {
        let (run, baseline) = self.compared();
        let tile = |label, of: fn(&Figures) -> String| {
            (
                label,
                of(run.figures),
                baseline.map(|other| format!("against {}", of(other.figures))).unwrap_or_default(),
            )
        };
        tiles([
            tile("Rent and egress", |it| dollars(it.spend_usd)),
            tile("Deadlines missed", |it| format!("{}%", it.missed_pct)),
            tile("Mean time to finish", |it| hours(it.mean_completion_h)),
            tile("Paid-for GPUs useful", |it| {
                it.fleet_useful_pct.map_or("-".into(), |share| format!("{share}%"))
            }),
        ])
    }

    fn most(&self, of: fn(&Figures) -> f64) -> f64 {
        self.runs.iter().map(|run| of(run.figures)).fold(0.0, f64::max)
    }

    fn spend(&self) -> Markup {
        let rows = self.runs.iter().map(|Run { heading, figures: it, .. }| {
            let parts =
                [("spot", it.spot_usd), ("on-demand", it.on_demand_usd), ("secondary", it.egress_usd)];
            [user_text(heading), html! { (dollars(it.spend_usd)) }, bar(&parts, self.most(|it| it.spend_usd))]
        });
        html! {
            div.bars { (table("Spend", &["Policy", "#Spend", "Compared"], rows)) }
            (legend([("spot", "Spot"), ("on-demand", "On demand"), ("secondary", "Egress")]))
        }
    }

    fn bars(&self, name: &str, of: fn(&Figures) -> f64, text: fn(f64) -> String) -> Markup {
        let rows = self.runs.iter().map(|run| {
            [
                user_text(run.heading),
                text(of(run.figures)).render(),
                bar(&[("paid", of(run.figures))], self.most(of)),
            ]
        });
        html! { div.bars { (table(name, &["Policy", &format!("#{name}"), "Compared"], rows)) } }
    }

    fn use_by_region(&self) -> Markup {
        let (run, baseline) = self.compared();
        html! {
            @for region in &self.scenario.topology.regions {
                @let charts: Vec<_> = [run].into_iter().chain(baseline).filter_map(|run| use_in(region, run)).collect();
                @let min_top = charts.iter().map(Chart::peak).fold(1.0, f32::max);
                h3 { (region.name) " " span.muted { "times in " (region.timezone) } }
                div.pair { @for chart in charts { (Chart { min_top, ..chart }.draw()) } }
            }
        }
    }

    fn moves(&self) -> Markup {
        let crossings = &self.runs[0].timeline.crossings;
        let most = crossings.values().map(|it| it.waiting + it.by_checkpoint).max().unwrap_or(0) as f64;
        let rows = crossings.iter().map(|((from, to), it)| {
            let waiting = it.waiting as f64;
            let running = it.by_checkpoint as f64;
            let both = bar(&[("secondary", waiting), ("paid", running)], most);
            [html! { (from) " → " (to) }, amount(waiting).render(), amount(running).render(), both]
        });
        html! {
            @if crossings.is_empty() {
                (empty("Every job ran where it was submitted."))
            } @else {
                div.bars { (table("Moves", &["Route", "#Before starting", "#After starting", "Compared"], rows)) }
                (legend([("secondary", "Before starting"), ("paid", "After starting, by checkpoint")]))
            }
        }
    }

    fn reservations(&self) -> Markup {
        match self.reservations.as_ref().map(|rows| rows.split_first()) {
            Ok(Some((headings, rows))) => html! {
                (figure_table("Reservations", 1, headings, rows))
                p.muted {
                    "These figures treat each region separately, and assume that no job waits and that extra GPUs are rented on demand. "
                    "You need fewer GPUs if jobs can wait, move or use spot nodes. " code { "sunward reserve" } " takes that into account."
                }
            },
            Ok(None) => Markup::default(),
            Err(why) => empty(html! { "There is no advice: " (user_text(why)) "." }),
        }
    }

    fn every_figure(&self) -> Markup {
        let headings: Vec<_> =
            ["Figure"].into_iter().chain(self.runs.iter().map(|run| run.heading)).map(plain).collect();
        figure_table("Figures", 1, &headings, &self.figures)
    }
}

fn use_in(region: &Region, run: &Run) -> Option<Chart> {
    let Timeline { start, step, .. } = run.timeline;
    let used = run.timeline.regions.get(&region.name)?.clone();
    let paid_for = vec![Some(region.paid_gpus().as_f64() as f32); used.own.len()];
    let mut layers = Layer::stack([
        ("Local jobs", "paid", used.own),
        ("From other regions", "secondary", used.from_other_regions),
        ("Spot", "spot", used.spot),
        ("On demand", "on-demand", used.on_demand),
    ]);
    layers.push(Layer::line("Paid for", "limit", paid_for));
    Some(Chart { step: *step, ..Chart::hourly(plain(run.heading), *start, region.timezone, layers) })
}
