//! A fuzzing harness that puts every parser behind one function.
//!
//! No input may make a parser panic or hang. Any value that a parser accepts must also be unchanged by a
//! round trip through JSON, because that is how it is stored and sent.

use std::cell::RefCell;
use std::fmt::{Debug, Display};
use std::path::{Path, PathBuf};
use std::str::FromStr;

use bytes::Bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;
use sunward_domain::demand::{Step, Tz};
use sunward_domain::validation::Document;
use sunward_domain::{
    Array, Class, Cpus, Deadline, Dependency, Digest, Duration, FileSet, GpuRequest, Gpus, Job, JobId,
    JobSpec, NodeName, NodeRange, Owner, Policy, Timestamp, Topology,
};
use sunward_files::{Conflicts, Error, Store, digest};
use sunward_forecast::{Calendar, Series, Workload};
use sunward_formats::jobs::jobs_file;
use sunward_formats::{carbon, document, import};
use sunward_protocol::agent::{Address, Message};
use sunward_protocol::api;
use sunward_simulator::Scenario;
use tempfile::TempDir;

const NOW: Timestamp = Timestamp::from_millis(1_780_272_000_000);
const SAMPLES: [(&str, &[u8]); 5] = [
    ("scenario.toml", include_bytes!("../samples/scenario/plain")),
    ("topology.toml", include_bytes!("../samples/topology/plain")),
    ("jobs.csv", include_bytes!("../samples/jobs/plain")),
    ("market.csv", include_bytes!("../samples/market/plain")),
    ("carbon.csv", include_bytes!("../samples/carbon/plain")),
];

/// A temporary folder with a valid scenario, in which one file at a time is replaced with the input.
pub struct Harness(TempDir);

impl Default for Harness {
    fn default() -> Self {
        let harness = Self(TempDir::new().expect("a temporary folder"));
        SAMPLES.iter().for_each(|(name, content)| _ = harness.write(name, content));
        harness
    }
}

impl Harness {
    /// Runs one parser on `input`, and returns whether it accepted the input. `parser` is the name of a
    /// folder in `samples`.
    pub fn read(&self, parser: &str, input: &[u8]) -> bool {
        let text = String::from_utf8_lossy(input);
        match parser {
            "words" => text.lines().filter(|word| read_word(word)).count() > 0,
            "job" => document::from_yaml(&text).map(admit).is_ok(),
            "request" => read_request(input),
            "message" => serde_json::from_slice::<Message>(input).is_ok(),
            "policy" => self.read_policy(&text),
            "manifest" => read_manifest(input),
            "series" => read_series(&self.write("input", input)).is_some(),
            "workload" => {
                let series = read_series(&self.write("series", include_bytes!("../samples/series/plain")))
                    .expect("a valid sample");
                let path = self.write("input", input);
                [None, Some(NOW)]
                    .map(|epoch| Workload::read(&path, &series, Tz::Europe__Berlin, epoch).is_ok())
                    .contains(&true)
            }
            "calendar" => {
                let mut calendar = Calendar::new(Tz::Europe__Berlin, None);
                calendar.read(&self.write("input", input)).map(|()| calendar.moment(NOW)).is_ok()
            }
            "history" => self.import(input),
            "carbon" => carbon::read(&self.write("input", input)).is_ok(),
            "scenario" | "topology" | "jobs" | "market" => {
                let (name, valid) =
                    SAMPLES.iter().find(|(name, _)| name.starts_with(parser)).expect("a sample");
                self.write(name, input);
                let is_accepted = Scenario::load(&self.0.path().join("scenario.toml")).is_ok();
                self.write(name, valid);
                is_accepted
            }
            _ => panic!("there is no parser {parser}"),
        }
    }

    fn write(&self, name: &str, content: &[u8]) -> PathBuf {
        let path = self.0.path().join(name);
        std::fs::write(&path, content).expect("the temporary folder is writable");
        path
    }

    /// Imports a history, and checks that a jobs file written from it imports to the same number of jobs.
    fn import(&self, input: &[u8]) -> bool {
        let read = |content: &[u8]| {
            import::read(&self.write("input", content), None, Tz::Europe__Berlin, &Default::default())
        };
        let Ok(imported) = read(input) else { return false };
        let again = read(jobs_file(&imported.jobs).as_bytes()).map(|again| again.jobs.len());
        assert_eq!(again.map_err(|error| error.to_string()), Ok(imported.jobs.len()));
        true
    }

    fn read_policy(&self, text: &str) -> bool {
        let topology: Topology = document::load(&self.0.path().join("topology.toml"), document::from_toml)
            .expect("a valid sample");
        let Ok(policy) = document::policy_from_toml(text, &topology) else { return false };
        for window in &policy.maintenance {
            window.upcoming(Tz::Europe__Berlin, NOW).next();
            window.longest_gap(Tz::Europe__Berlin, NOW);
        }
        true
    }
}

fn assert_round_trip<T: Serialize + DeserializeOwned + PartialEq + Debug>(value: &T) {
    let json = serde_json::to_string(value).expect("plain data");
    assert_eq!(serde_json::from_str::<T>(&json).as_ref().map_err(ToString::to_string), Ok(value), "{json}");
}

fn read_word(word: &str) -> bool {
    fn read<T: FromStr<Err: Display> + Serialize + DeserializeOwned + PartialEq + Debug>(word: &str) -> bool {
        word.parse::<T>().map(|value| assert_round_trip(&value)).map_err(|error| error.to_string()).is_ok()
    }
    let parsers = [
        read::<Duration>,
        read::<Timestamp>,
        read::<Deadline>,
        read::<sunward_domain::Bytes>,
        read::<Gpus>,
        read::<Cpus>,
        read::<GpuRequest>,
        read::<NodeRange>,
        read::<Array>,
        read::<Dependency>,
        read::<JobId>,
        read::<NodeName>,
        read::<Digest>,
        read::<Class>,
    ];
    if let [site, kind, name] = word.split('.').collect::<Vec<_>>()[..] {
        Address::from_tokens(site, kind, name);
    }
    parsers.map(|read| read(word)).contains(&true)
}

/// Builds the job as a region would, and checks its round trip. A region that stored a job that it cannot
/// read back could never restart.
fn admit(spec: JobSpec) {
    let id = "a-1".parse().expect("an id");
    let policy = Policy::default();
    let owner = Owner { team: policy.teams[0].name.clone(), user: policy.teams[0].users[0].clone() };
    let job = Job::new(id, owner, spec, &policy, NOW);
    job.needs(&policy).shape.total_gpus();
    assert_round_trip(&job);
}

fn read_request(json: &[u8]) -> bool {
    let submit =
        document::from_json::<api::SubmitRequest>(json).ok().filter(|request| request.job.check().is_ok());
    let update = document::from_json::<api::UpdateRequest>(json)
        .map(|update| update.deadline.map(|deadline| deadline.resolve(NOW)));
    let usage = document::from_json::<api::UsageRequest>(json)
        .map(|usage| (usage.days(sunward_domain::Day::of(NOW)), usage.after(), usage.groupings()));
    submit.map(|request| admit(request.job)).is_some()
        | usage.is_ok()
        | update.is_ok()
        | document::from_json::<api::ExecRequest>(json).is_ok()
}

fn read_series(path: &Path) -> Option<Series> {
    let calendar = Calendar::new(Tz::Europe__Berlin, None);
    Series::read(path, Step::Hour, &calendar).ok().map(|(series, _)| series)
}

/// An in-memory store that reports no chunk as missing.
struct MemoryStore(RefCell<Vec<Bytes>>);

impl Store for MemoryStore {
    async fn missing(&self, _: &[Digest]) -> Result<Vec<Digest>, Error> {
        Ok(Vec::new())
    }

    async fn put(&self, chunk: Bytes) -> Result<(), Error> {
        self.0.borrow_mut().push(chunk);
        Ok(())
    }

    async fn get(&self, wanted: Digest) -> Result<Bytes, Error> {
        self.0.borrow().iter().find(|chunk| digest(chunk) == wanted).cloned().ok_or(Error::Missing(wanted))
    }
}

fn read_manifest(json: &[u8]) -> bool {
    let root = Bytes::from(format!(r#"{{"version": 1, "manifest": ["{}"]}}"#, digest(json)));
    let files = FileSet { root: digest(&root), bytes: 10 };
    let store = MemoryStore(vec![root, Bytes::copy_from_slice(json)].into());
    futures::executor::block_on(sunward_files::merge(
        &store,
        Some(files),
        &[(0, files), (1, files)],
        Conflicts::KeepBoth,
    ))
    .is_ok()
}
