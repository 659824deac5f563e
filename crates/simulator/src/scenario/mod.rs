//! A scenario: a fleet with its jobs and markets over a period, either read from files or generated.

mod generated;
mod market;
mod past;
mod what_if;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use sunward_domain::carbon::Intensity;
use sunward_domain::demand::PastJob;
use sunward_domain::validation::{Document, Invalid, Version, ensure};
use sunward_domain::{ClusterName, Duration, RegionName, Timestamp, Topology};
use sunward_formats::carbon;
use sunward_formats::document::{self, FileError, Malformed};
use sunward_formats::jobs::{JobRow, MAX_SPAN, past_jobs, read_jobs, read_runnable_jobs};
use sunward_protocol::agent::Market;

use crate::world::MarketView;

#[derive(Debug, Clone)]
pub struct Scenario {
    pub topology: Topology,
    pub start: Timestamp,
    pub end: Timestamp,
    /// The longest wait for a development job that still counts as on time.
    pub development_wait: Duration,
    pub checkpoint: Checkpointing,
    /// The jobs to replay, in order of submission.
    pub jobs: Vec<JobRow>,
    /// Earlier jobs, which regions learn demand from but do not run.
    pub history: Vec<JobRow>,
    /// The changes of the markets, in order of time.
    pub market: Vec<MarketRow>,
    pub market_view: MarketView,
    pub carbon: BTreeMap<RegionName, Intensity>,
    /// The assumptions behind the scenario, which reports repeat.
    pub assumptions: Vec<String>,
}

/// How long every job takes to save and to restore a checkpoint, and how often it saves.
#[derive(Debug, Clone, Copy, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Checkpointing {
    pub save: Duration,
    pub restore: Duration,
    pub every: Duration,
}

impl Checkpointing {
    const TYPICAL: Self =
        Self { save: Duration::minutes(1), restore: Duration::minutes(2), every: Duration::minutes(30) };
}

#[derive(Debug, Clone, PartialEq)]
pub struct MarketRow {
    pub time: Timestamp,
    pub cluster: ClusterName,
    pub market: Market,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ScenarioFile {
    #[serde(default, rename = "version")]
    _version: Version,
    topology: PathBuf,
    jobs: PathBuf,
    history: Option<PathBuf>,
    market: Option<PathBuf>,
    start: toml::Value,
    end: toml::Value,
    development_wait: Duration,
    #[serde(default)]
    assumptions: Vec<String>,
    checkpoint: Checkpointing,
}

impl ScenarioFile {
    /// The start and the end. Each may be a TOML date-time or a quoted string.
    fn span(&self) -> Result<(Timestamp, Timestamp), Invalid> {
        let read = |field: &str, value: &toml::Value| {
            let text =
                value.as_datetime().map(ToString::to_string).or_else(|| value.as_str().map(str::to_owned));
            text.unwrap_or_default()
                .parse()
                .map_err(|error| Invalid { field: field.into(), problem: format!("is wrong: {error}") })
        };
        Ok((read("start", &self.start)?, read("end", &self.end)?))
    }
}

impl Document for ScenarioFile {
    fn check(&self) -> Result<(), Invalid> {
        let (start, end) = self.span()?;
        ensure(start < end && end - start <= MAX_SPAN, "end", "must be after `start`, by at most 400 days")?;
        ensure(self.checkpoint.every >= Duration::minutes(1), "checkpoint.every", "must be at least 1m")?;
        ensure(self.checkpoint.save <= Duration::hours(1), "checkpoint.save", "must be at most 1h")
    }
}

impl Scenario {
    pub fn load(path: &Path) -> Result<Self, FileError> {
        let file: ScenarioFile = document::load(path, document::from_toml)?;
        let (start, end) = file.span().map_err(|invalid| Malformed::new(None, invalid).in_file(path))?;
        let beside = |name: &Path| path.with_file_name("").join(name);
        let (topology, carbon) = load_topology(&beside(&file.topology))?;
        Ok(Self {
            jobs: read_runnable_jobs(&beside(&file.jobs), &topology, start..=end)?,
            history: file
                .history
                .map(|name| read_jobs(&beside(&name), &topology))
                .transpose()?
                .unwrap_or_default(),
            market: file
                .market
                .map(|name| market::read_market(&beside(&name), &topology))
                .transpose()?
                .unwrap_or_default(),
            market_view: MarketView::default(),
            topology,
            carbon,
            start,
            end,
            development_wait: file.development_wait,
            checkpoint: file.checkpoint,
            assumptions: file.assumptions,
        })
    }

    pub(crate) fn history_of(&self, region: &RegionName) -> Vec<PastJob> {
        past_jobs(&self.history, region)
    }
}

fn load_topology(path: &Path) -> Result<(Topology, BTreeMap<RegionName, Intensity>), FileError> {
    let topology: Topology = document::load(path, document::from_toml)?;
    check_links(&topology).map_err(|problem| problem.in_file(path))?;
    let files = topology.regions.iter().filter_map(|region| Some((&region.name, region.carbon.as_ref()?)));
    let carbon =
        files.map(|(region, file)| Ok((region.clone(), carbon::read(&path.with_file_name("").join(file))?)));
    let carbon = carbon.collect::<Result<_, FileError>>()?;
    Ok((topology, carbon))
}

/// Checks that the topology has a link between every two regions. A live fleet may rely on the default link,
/// but a scenario's figures must not.
fn check_links(topology: &Topology) -> Result<(), Malformed> {
    let names = || topology.regions.iter().map(|region| &region.name);
    let mut pairs = names().flat_map(|from| names().map(move |to| (from, to)));
    match pairs.find(|(from, to)| from != to && topology.link(from, to).is_none()) {
        Some((from, to)) => {
            Err(Malformed::new(None, format!("a scenario needs every link; add one from {from} to {to}")))
        }
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use sunward_domain::demand::Tz;
    use sunward_formats::import::{self, Assumptions};
    use sunward_formats::jobs::jobs_file;

    use super::*;

    #[test]
    fn a_jobs_file_comes_back_as_it_was() {
        let jobs = Scenario::generated(1).jobs;
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, jobs_file(&jobs)).unwrap();

        let imported = import::read(file.path(), None, Tz::Asia__Tokyo, &Assumptions::default()).unwrap();

        assert_eq!(imported.jobs, jobs);
    }
}
