//! Readers for the TOML, YAML and JSON files and requests that people write. Errors name the line or field,
//! and the fix.

mod hints;
mod text;

use std::fmt;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use sunward_domain::validation::Document;
use sunward_domain::{Policy, Topology};

use self::hints::{with_hint, with_suggestion, with_upgrade_step};

pub use self::text::{decode, read_export, read_text};

const MAX_FILE_BYTES: u64 = 4 << 20;

/// An error in a text, with its line number if that is known.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{}{message}", line.map(|line| format!("line {line}: ")).unwrap_or_default())]
pub struct Malformed {
    pub line: Option<u64>,
    pub message: String,
}

impl Malformed {
    pub fn new(line: Option<u64>, message: impl fmt::Display) -> Self {
        Self { line, message: message.to_string() }
    }

    pub fn in_file(self, path: &Path) -> FileError {
        FileError { path: path.into(), problem: self }
    }
}

/// An error in a file, with the file's path.
#[derive(Debug, thiserror::Error)]
#[error("{}: {problem}", path.display())]
pub struct FileError {
    pub path: PathBuf,
    pub problem: Malformed,
}

pub fn from_toml<T: Document>(text: &str) -> Result<T, Malformed> {
    checked(toml::from_str(text).map_err(|error| {
        let line = error.span().map(|span| 1 + text[..span.start].matches('\n').count() as u64);
        with_hint(text, line, error.message())
    })?)
}

/// Parses a policy and checks it against the fleet's topology.
pub fn policy_from_toml(text: &str, topology: &Topology) -> Result<Policy, Malformed> {
    let policy: Policy = from_toml(text).map_err(with_upgrade_step)?;
    policy.check_places(topology).map(|()| policy).map_err(|invalid| Malformed::new(None, invalid))
}

pub fn from_yaml<T: Document>(text: &str) -> Result<T, Malformed> {
    checked(serde_saphyr::from_str(text).map_err(|error| {
        let line = error.location().map(|location| location.line());
        let message = error.without_snippet().to_string();
        let message = match message.rsplit_once(" at line ").map_or(message.as_str(), |(what, _)| what) {
            _ if text.starts_with("#!") => {
                "this is a script, not YAML; submit it with `--workdir . -- bash SCRIPT`"
            }
            what if what.contains("null into string") => {
                "an empty value or `null` where text is needed; put it in quotes"
            }
            what => what,
        };
        with_hint(text, line, message)
    })?)
}

pub fn from_json<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, Malformed> {
    let mut json = serde_json::Deserializer::from_slice(bytes);
    let value = serde_path_to_error::deserialize(&mut json).map_err(|error| {
        let message = with_suggestion(&error.inner().to_string());
        match error.path().iter().next() {
            Some(_) if !message.starts_with("unknown field") => format!("`{}`: {message}", error.path()),
            _ => message,
        }
    });
    let whole = value.and_then(|value| json.end().map(|()| value).map_err(|error| error.to_string()));
    whole.map_err(|message| Malformed::new(None, message))
}

fn checked<T: Document>(document: T) -> Result<T, Malformed> {
    document.check().map(|()| document).map_err(|invalid| Malformed::new(None, invalid))
}

/// Reads a file of up to 4 MiB and parses it with `parse`, such as `from_toml`.
pub fn load<T>(path: &Path, parse: impl FnOnce(&str) -> Result<T, Malformed>) -> Result<T, FileError> {
    parse(&read_text(path, MAX_FILE_BYTES)?).map_err(|problem| problem.in_file(path))
}

#[cfg(test)]
mod topology_tests;

#[cfg(test)]
mod tests {
    use super::*;
    use sunward_domain::{Duration, JobSpec};

    fn yaml_error(text: &str) -> String {
        from_yaml::<JobSpec>(text).unwrap_err().to_string()
    }

    #[test]
    fn an_unknown_field_is_refused_with_the_nearest_known_one() {
        let hint = "unknown field `gpu`; the nearest known one is `gpus`";
        assert_eq!(yaml_error("command: [a]\ngpu: 2\n"), format!("line 2: {hint}"));
        assert_eq!(from_json::<JobSpec>(br#"{"gpu": 2}"#).unwrap_err().to_string(), hint);
        assert_eq!(
            from_toml::<Policy>("\n[planer]\n").unwrap_err().to_string(),
            "line 2: unknown field `planer`; the nearest known one is `planner`"
        );
    }

    #[test]
    fn a_bad_value_is_named_by_line_or_field() {
        assert!(yaml_error("command: [a]\ntime: soon\n").starts_with(r#"line 2: "soon" is not a duration"#));
        let error = from_json::<JobSpec>(br#"{"time": "soon"}"#).unwrap_err().to_string();
        assert!(error.starts_with(r#"`time`: "soon" is not a duration"#), "{error}");
    }

    #[test]
    fn a_batch_script_and_a_bare_null_get_their_own_messages() {
        assert!(yaml_error("#!/bin/bash\n#SBATCH -N 2\nsrun train\n").contains("this is a script"));
        assert!(yaml_error("command: [echo, null]").contains("put it in quotes"));
    }

    #[test]
    fn a_typing_mistake_gets_a_hint() {
        let toml_error = |line: &str| from_toml::<Topology>(&format!("[[region]]\n{line}\n")).unwrap_err();
        for (line, hint) in [
            ("name\u{a0}= 'a'", "no-break space"),
            ("name = “a”", "straight quotes"),
            ("```", "code fence"),
            ("timezone = 'Berlin'", "use an IANA name"),
            ("usd_per_gpu_hour = 1,5 # list price", "decimal point"),
        ] {
            let error = toml_error(line);
            assert_eq!(error.line, Some(2), "{error}");
            assert!(error.message.contains(hint), "{error}");
        }
        for (text, hint) in [
            ("env:\n\tA: b\n", "indent with spaces"),
            ("gpus: 1\ngpus: 2\n", "line 2: `gpus` is there twice; keep one"),
            ("gpus: 1\n---\ngpus: 2\n", "keep one in a file"),
            ("retries: \"2\"\n", "without quotes"),
        ] {
            assert!(yaml_error(text).contains(hint), "{}", yaml_error(text));
        }
    }

    #[test]
    fn a_setting_that_was_removed_gets_its_upgrade_step() {
        let topology = "[[region]]\nname = 'a'\ntimezone = 'UTC'\ncluster = [{ name = 'a', purchase = 'owned', \
                        gpu_model = 'x', gpus_per_node = 8, nodes = 1 }]";
        let topology = from_toml(topology).unwrap();
        let settings = [
            "[jobs]\ntight = '2h'",
            "[renting]\npremium = 0",
            "[planner]\ntoll = 1",
            "[planner]\negress_weight = 3",
        ];

        for text in settings {
            let error = policy_from_toml(text, &topology).unwrap_err();
            assert_eq!(error.line, Some(2));
            assert!(error.message.contains("is no longer a setting") && error.message.ends_with("delete it"));
        }
    }

    #[test]
    fn a_newer_version_is_refused() {
        assert!(yaml_error("version: 2\n").contains("reads version 1, not 2"));
    }

    #[test]
    fn yaml_scalars_stay_as_they_were_written() {
        let spec: JobSpec =
            from_yaml("command: [sleep, 05]\ntime: 1:30:00\nenv: {A: no, B: 1.10}\n").unwrap();
        assert_eq!(spec.command.0, ["sleep", "05"]);
        assert_eq!(spec.time, Some(Duration::minutes(90)));
        assert_eq!((spec.env["A"].as_str(), spec.env["B"].as_str()), ("no", "1.10"));
    }
}
