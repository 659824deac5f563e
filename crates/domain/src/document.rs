//! Reads the files and requests that people write, with errors that name the place and the mend.

use std::fmt;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use flate2::read::MultiGzDecoder;
use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

const MAX_FILE_BYTES: u64 = 4 << 20;

/// Something a person writes, with rules beyond its shape.
pub trait Document: DeserializeOwned {
    fn check(&self) -> Result<(), Invalid>;
}

/// A field that breaks a rule.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("`{field}` {problem}")]
pub struct Invalid {
    pub field: String,
    pub problem: String,
}

pub fn ensure(holds: bool, field: &str, problem: impl fmt::Display) -> Result<(), Invalid> {
    if holds { Ok(()) } else { Err(Invalid { field: field.into(), problem: problem.to_string() }) }
}

/// What is wrong with a text, and on which line if that is known.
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

#[derive(Debug, thiserror::Error)]
#[error("{}: {problem}", path.display())]
pub struct FileError {
    pub path: PathBuf,
    pub problem: Malformed,
}

/// The `version` of a file: 1 when absent, and refused when newer than this build.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "u32", into = "u32")]
pub struct Version;

impl TryFrom<u32> for Version {
    type Error = String;

    fn try_from(version: u32) -> Result<Self, String> {
        match version {
            1 => Ok(Self),
            _ => Err(format!(
                "this build reads version 1, not {version}; upgrade Sunward or correct `version`"
            )),
        }
    }
}

impl From<Version> for u32 {
    fn from(_: Version) -> Self {
        1
    }
}

pub fn from_toml<T: Document>(text: &str) -> Result<T, Malformed> {
    checked(toml::from_str(text).map_err(|error| {
        let line = error.span().map(|span| 1 + text[..span.start].matches('\n').count() as u64);
        Malformed::new(line, with_suggestion(error.message()))
    })?)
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
        Malformed::new(line, with_suggestion(message))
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

/// Reads a small file with one of the `from_` functions.
pub fn load<T>(path: &Path, parse: impl FnOnce(&str) -> Result<T, Malformed>) -> Result<T, FileError> {
    parse(&read_text(path, MAX_FILE_BYTES)?).map_err(|problem| problem.in_file(path))
}

/// Reads UTF-8 or UTF-16, with or without a byte-order mark, and with any system's line ends.
pub fn read_text(path: &Path, max_bytes: u64) -> Result<String, FileError> {
    let not_text = || Malformed::new(None, "is not UTF-8 or UTF-16 text; save it as UTF-8").in_file(path);
    decode(read_bytes(File::open(path), path, max_bytes)?).map(|text| tidy(&text)).map_err(|_| not_text())
}

/// The same for what a program has written: it may be gzipped, and pass on names in any encoding.
pub fn read_export(path: &Path, max_bytes: u64) -> Result<String, FileError> {
    let mut bytes = read_bytes(File::open(path), path, max_bytes)?;
    if bytes.starts_with(&[0x1f, 0x8b]) {
        bytes = read_bytes(Ok(MultiGzDecoder::new(&bytes[..])), path, max_bytes)?;
    }
    Ok(tidy(&decode(bytes).unwrap_or_else(|bytes| String::from_utf8_lossy(&bytes).into())))
}

fn read_bytes(source: io::Result<impl Read>, path: &Path, max_bytes: u64) -> Result<Vec<u8>, FileError> {
    let (fail, mut bytes) = (|message: String| Malformed::new(None, message).in_file(path), Vec::new());
    let read = source.and_then(|source| source.take(max_bytes + 1).read_to_end(&mut bytes));
    if read.map_err(|error| fail(error.to_string()))? as u64 > max_bytes {
        return Err(fail(format!("is larger than the limit of {} MiB", max_bytes >> 20)));
    }
    Ok(bytes)
}

fn tidy(text: &str) -> String {
    text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n")
}

/// Gives the bytes back if they are not text.
fn decode(bytes: Vec<u8>) -> Result<String, Vec<u8>> {
    let unit: fn([u8; 2]) -> u16 = match bytes[..] {
        [0xff, 0xfe, ..] => u16::from_le_bytes,
        [0xfe, 0xff, ..] => u16::from_be_bytes,
        _ => return String::from_utf8(bytes).map_err(|error| error.into_bytes()),
    };
    let text: Result<_, _> = char::decode_utf16(bytes.as_chunks().0.iter().copied().map(unit)).collect();
    text.map_err(|_| bytes)
}

/// Serde lists every known field after an unknown one; a person wants the nearest.
fn with_suggestion(message: &str) -> String {
    let suggestion = || {
        let (field, known) = message.strip_prefix("unknown field `")?.split_once("`, expected ")?;
        let known = known.trim_start_matches("one of ").split(" at line ").next()?.replace(" or ", ",");
        let nearest = nearest(field, known.split(',').map(|name| name.trim().trim_matches('`')))?;
        Some(format!("unknown field `{}`; the nearest known one is `{nearest}`", field.escape_debug()))
    };
    suggestion().unwrap_or_else(|| message.to_owned())
}

/// The known word most like `word`.
pub fn nearest<'a>(word: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let word: String = word.to_lowercase().chars().take(64).collect();
    let likeness = |name: &str| strsim::jaro_winkler(&word, name);
    known.into_iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Duration, JobSpec, Policy};

    fn yaml_error(text: &str) -> String {
        from_yaml::<JobSpec>(text).unwrap_err().to_string()
    }

    #[test]
    fn an_unknown_field_is_refused_with_the_nearest_known_one() {
        let mend = "unknown field `gpu`; the nearest known one is `gpus`";
        assert_eq!(yaml_error("command: [a]\ngpu: 2\n"), format!("line 2: {mend}"));
        assert_eq!(from_json::<JobSpec>(br#"{"gpu": 2}"#).unwrap_err().to_string(), mend);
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
    fn a_batch_script_and_a_bare_null_are_named_for_what_they_are() {
        assert!(yaml_error("#!/bin/bash\n#SBATCH -N 2\nsrun train\n").contains("this is a script"));
        assert!(yaml_error("command: [echo, null]").contains("put it in quotes"));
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
