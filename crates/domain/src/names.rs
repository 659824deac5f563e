//! Names and ids. Each is validated when it is created, so it is safe to use in a NATS subject or a file
//! path.

use std::cell::RefCell;
use std::cmp::Ordering;
use std::collections::HashMap;
use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{ParseError, Timestamp};

fn is_name(text: &str, longest: usize) -> bool {
    let plain = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit();
    text.len() <= longest
        && text.bytes().next().is_some_and(plain)
        && text.bytes().all(|byte| plain(byte) || byte == b'-' || byte == b'_')
}

/// Interns a name, so that equal names share one allocation and can be compared by address. A region reads
/// millions of names when it starts.
///
/// An `Arc<String>` is half the size of an `Arc<str>`, which matters because a queued job has ten names.
fn intern(name: &str) -> Arc<String> {
    const MAX_INTERNED: usize = 16_384;
    thread_local!(static KNOWN: RefCell<HashMap<String, Arc<String>>> = RefCell::default());
    KNOWN.with_borrow_mut(|known| {
        known.get(name).cloned().unwrap_or_else(|| {
            if known.len() == MAX_INTERNED {
                known.clear();
            }
            known.entry(name.into()).or_insert(Arc::new(name.into())).clone()
        })
    })
}

/// Defines a type for validated, lower-case names of at most `$longest` characters.
macro_rules! name {
    ($name:ident, $longest:literal) => {
        #[derive(Clone, PartialEq, Eq, Hash)]
        pub struct $name(Arc<String>);

        impl Ord for $name {
            /// Compares by address first. Equal names nearly always share an allocation, and maps compare
            /// names very often.
            #[inline]
            fn cmp(&self, other: &Self) -> Ordering {
                if Arc::ptr_eq(&self.0, &other.0) { Ordering::Equal } else { self.0.cmp(&other.0) }
            }
        }

        impl PartialOrd for $name {
            #[inline]
            fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
                Some(self.cmp(other))
            }
        }

        impl $name {
            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl FromStr for $name {
            type Err = ParseError;

            fn from_str(text: &str) -> Result<Self, ParseError> {
                let name = text.trim().to_ascii_lowercase();
                let expected = concat!(
                    "a name: up to ", $longest, " letters, digits, - and _, starting with a letter or digit"
                );
                is_name(&name, $longest).then(|| Self(intern(&name))).ok_or_else(|| ParseError::new(text, expected))
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.pad(&self.0)
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
                self.0.fmt(f)
            }
        }

        word!($name, { "type": "string", "pattern": "^[a-z0-9][a-z0-9_-]*$", "maxLength": $longest });
    };
}

name!(RegionName, 40);
name!(ClusterName, 40);
name!(NodeName, 63);
name!(TeamName, 40);
name!(UserName, 40);
name!(ProjectName, 40);
name!(DatasetName, 40);
name!(SecretName, 40);
name!(MountName, 40);

impl NodeName {
    /// Splits a numbered name, such as `gpu-17` into `gpu` and `17`.
    pub fn stem_and_number(&self) -> Option<(&str, &str)> {
        let is_number = |text: &str| !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit());
        self.0.rsplit_once('-').filter(|(_, number)| is_number(number))
    }
}

impl ClusterName {
    /// The default name of this cluster's node number `serial`.
    pub fn node(&self, serial: u64) -> NodeName {
        NodeName(format!("{self}-{serial}").into())
    }
}

/// A job's id, such as `tokyo-42`: its home region, and a serial number that the home never reuses.
/// `tokyo-42.7` is task 7 of the array `tokyo-42`.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct JobId {
    pub serial: u64,
    pub home: RegionName,
    pub task: Option<u32>,
}

impl JobId {
    pub fn with_task(&self, task: Option<u32>) -> Self {
        Self { task, ..self.clone() }
    }
}

impl fmt::Display for JobId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}-{}", self.home, self.serial)?;
        self.task.map_or(Ok(()), |task| write!(f, ".{task}"))
    }
}

impl fmt::Debug for JobId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl FromStr for JobId {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        text.trim()
            .rsplit_once('-')
            .and_then(|(home, numbers)| {
                let (serial, task) = numbers
                    .split_once(['.', '_'])
                    .map_or((numbers, None), |(serial, task)| (serial, Some(task)));
                Some(Self {
                    home: home.parse().ok()?,
                    serial: serial.parse().ok()?,
                    task: task.map(str::parse).transpose().ok()?,
                })
            })
            .ok_or_else(|| ParseError::new(text, "a job id, such as tokyo-42"))
    }
}

word!(JobId, { "type": "string", "description": "The job's home and a serial, such as tokyo-42." });

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct AttemptId {
    pub job: JobId,
    pub number: u32,
    /// When the attempt was placed. This keeps ids unique, because an attempt number is used again if the
    /// record of its first use was lost with a region.
    pub placed_at: Timestamp,
}

impl fmt::Display for AttemptId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}@{}-{}", self.job, self.number, self.placed_at.millis())
    }
}

/// The BLAKE3 hash that identifies a chunk in a store.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Digest(pub [u8; 32]);

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.iter().try_for_each(|byte| write!(f, "{byte:02x}"))
    }
}

impl fmt::Debug for Digest {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl FromStr for Digest {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let nibbles: Option<Vec<u8>> =
            text.chars().map(|c| c.to_digit(16).map(|nibble| nibble as u8)).collect();
        let nibbles = nibbles.filter(|nibbles| nibbles.len() == 64);
        let nibbles = nibbles.ok_or_else(|| ParseError::new(text, "a digest of 64 hex digits"))?;
        Ok(Self(std::array::from_fn(|i| nibbles[2 * i] << 4 | nibbles[2 * i + 1])))
    }
}

word!(Digest, { "type": "string", "pattern": "^[0-9a-f]{64}$" });

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_widen_a_subject_or_leave_a_folder() {
        for text in ["", "a.b", "*", ">", "a b", "../a", "a/b", "_admin", "-a", "é"] {
            assert!(text.parse::<TeamName>().is_err(), "{text}");
        }
        assert_eq!("Tokyo".parse::<RegionName>().unwrap().as_str(), "tokyo");
    }

    #[test]
    fn an_id_names_its_home_even_when_that_has_dashes() {
        let id: JobId = "us-east-1-42".parse().unwrap();
        assert_eq!((id.home.as_str(), id.serial), ("us-east-1", 42));
    }
}
