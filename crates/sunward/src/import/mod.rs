//! `sunward import`: converts a site's job history into a jobs file.

pub mod assess;
mod assumption_flags;

use std::path::{Path, PathBuf};

use anyhow::ensure;
use clap::Args;
use serde::Serialize;
use sunward_domain::RegionName;
use sunward_domain::demand::Tz;
use sunward_formats::import::{self, Assumed, Assumptions, Imported, RowCounts, Skipped};
use sunward_formats::jobs::jobs_file;

use self::assumption_flags::AssumptionFlags;
use crate::format::Format;
use crate::output;
use crate::terminal::plain;

#[derive(Args)]
pub struct Options {
    /// The output of `sacct --parsable2`, an SWF log or a CSV file of jobs. It may be gzipped
    file: PathBuf,
    /// The jobs file to write, for `simulate`, `reserve` and `region --history`
    #[arg(long, value_name = "JOBS.csv")]
    out: PathBuf,
    /// The jobs' home region [default: the region or cluster that the file names, or else `home`]
    #[arg(long, value_name = "NAME")]
    region: Option<RegionName>,
    /// The time zone of the machine that wrote the file. It applies to times that have no UTC
    /// offset
    #[arg(long, value_name = "TZ", default_value = "UTC", value_parser = sunward_domain::zone::parse)]
    timezone: Tz,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    assumption_flags: AssumptionFlags,
}

#[derive(Serialize)]
struct Summary {
    file: String,
    format: &'static str,
    jobs: usize,
    gpu_hours: f64,
    skipped: Vec<Entry<Skipped>>,
    assumed: Vec<Entry<Assumed>>,
}

#[derive(Serialize)]
struct Entry<Why> {
    #[serde(flatten)]
    why: Why,
    text: String,
    count: usize,
    first_line: u64,
}

fn entries<Why: Clone>(tally: &RowCounts<Why>, text: impl Fn(&Why) -> String) -> Vec<Entry<Why>> {
    let entries = tally.0.iter().map(|(why, count)| Entry {
        why: why.clone(),
        text: text(why),
        count: count.rows,
        first_line: count.first_line,
    });
    entries.collect()
}

impl Summary {
    fn text(&self) -> String {
        let Self { file, format, jobs, gpu_hours, .. } = self;
        let mut lines = vec![format!("{file} ({format}): {jobs} jobs, {gpu_hours:.1} GPU-hours")];
        lines.extend((!self.skipped.is_empty()).then(|| "Skipped".into()));
        lines.extend(
            self.skipped
                .iter()
                .map(|it| format!("{:>9}  {} (first on line {})", it.count, it.text, it.first_line)),
        );
        lines.extend((!self.assumed.is_empty()).then(|| "Assumed, and for how many jobs".into()));
        lines.extend(self.assumed.iter().map(|it| format!("{:>9}  {}", it.count, it.text)));
        lines.iter().map(|line| plain(line)).collect::<Vec<_>>().join("\n")
    }
}

/// Imports a file. If it has no usable job, the error lists why its rows were skipped.
fn read(
    file: &Path,
    region: Option<&RegionName>,
    zone: Tz,
    assumptions: &Assumptions,
) -> anyhow::Result<(Imported, Summary)> {
    let imported = import::read(file, region, zone, assumptions)?;
    let summary = Summary {
        file: file.display().to_string(),
        format: imported.format,
        jobs: imported.jobs.len(),
        gpu_hours: imported.gpu_hours(),
        skipped: entries(&imported.skipped, Skipped::to_string),
        assumed: entries(&imported.assumed, |what| assumption_flags::describe(*what, assumptions, zone)),
    };
    let lacks_gpus = imported.skipped.0.contains_key(&Skipped::NoGpus) && imported.format == "sacct";
    let hint = if lacks_gpus { "\nSlurm records GPUs only with AccountingStorageTRES=gres/gpu." } else { "" };
    ensure!(summary.jobs > 0, "there is no finished GPU job in {}{hint}", summary.text());
    Ok((imported, summary))
}

pub fn run(options: &Options) -> anyhow::Result<()> {
    output::check(&options.out, [&options.file])?;
    let assumptions = options.assumption_flags.assumptions();
    let (imported, summary) = read(&options.file, options.region.as_ref(), options.timezone, &assumptions)?;
    output::write(&options.out, jobs_file(&imported.jobs))?;
    options.format.print(&summary, |summary| {
        say!("{}\nWrote {}", summary.text(), plain(&options.out.display().to_string()));
    });
    Ok(())
}
