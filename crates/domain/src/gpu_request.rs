//! The GPUs that a job asks for: how many on each node, and of which models.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize, Serializer};

use crate::{Gpus, ParseError};

const MAX_MODELS: usize = 8;

/// The GPUs that a job asks for on each node: `8`, `0.25`, `h100`, `h100:8` or `h100,a100:8`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct GpuRequest {
    pub amount: Gpus,
    /// The models that the job accepts, or `None` if it accepts any.
    pub models: Option<GpuModels>,
}

/// The names of one or more GPU models, in lower case and separated by commas.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct GpuModels(String);

impl GpuModels {
    pub fn only(model: &str) -> Self {
        Self(model.to_ascii_lowercase())
    }

    /// Reads a list in lower case. A repeated name counts once.
    fn parse(list: &str) -> Option<Self> {
        let is_name = |name: &str| {
            (1..=40).contains(&name.len())
                && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_. ".contains(c))
        };
        let mut names = Vec::new();
        for name in list.split(',').map(str::trim) {
            if !names.contains(&name) {
                names.push(name);
            }
            if !is_name(name) || names.len() > MAX_MODELS {
                return None;
            }
        }
        Some(Self(names.join(",")))
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0.split(',')
    }

    pub fn includes(&self, model: &str) -> bool {
        self.names().any(|name| name.eq_ignore_ascii_case(model))
    }
}

impl Default for GpuRequest {
    fn default() -> Self {
        Self { amount: Gpus::whole(1), models: None }
    }
}

impl FromStr for GpuRequest {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let word = text.trim().to_ascii_lowercase();
        let (models, amount) = match word.rsplit_once(':') {
            Some((models, amount)) => (Some(models), amount),
            None if word.starts_with(char::is_alphabetic) => (Some(word.as_str()), "1"),
            None => (None, word.as_str()),
        };
        let is_fraction_or_whole =
            |amount: &Gpus| amount.milli() < 1000 || amount.milli().is_multiple_of(1000);
        let amount = amount.parse().ok().filter(is_fraction_or_whole).ok_or_else(|| {
            ParseError::new(text, "a whole number of GPUs or a fraction of one, such as 8, 0.25 or h100:8")
        })?;
        let not_a_list = || ParseError::new(text, "up to 8 GPU models and one number, such as h100,a100:8");
        let models = models.map(|list| GpuModels::parse(list).ok_or_else(not_a_list)).transpose()?;
        Ok(Self { amount, models })
    }
}

impl fmt::Display for GpuRequest {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.models.iter().try_for_each(|GpuModels(list)| write!(f, "{list}:"))?;
        self.amount.fmt(f)
    }
}

impl Serialize for GpuRequest {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match &self.models {
            Some(_) => serializer.collect_str(self),
            None => self.amount.serialize(serializer),
        }
    }
}

read_as_word!(GpuRequest, {
    "type": ["number", "string"],
    "description": "GPUs per node: 8, 0.25, with a model, h100:8, or with any of several, h100,a100:8."
});

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gpus_may_be_a_fraction_or_name_models() {
        for (text, canonical) in [
            ("0.25", "0.25"),
            ("H100:8", "h100:8"),
            ("a10", "a10:1"),
            ("H100, a100,h100:8", "h100,a100:8"),
            ("l4,a10", "l4,a10:1"),
        ] {
            assert_eq!(text.parse::<GpuRequest>().unwrap().to_string(), canonical);
        }
        for text in
            ["1.5", "-1", "h100:", ":8", "0.0001", "", "h100,:8", "h100:4,a100:8", "a,b,c,d,e,f,g,h,i"]
        {
            assert!(text.parse::<GpuRequest>().is_err(), "{text}");
        }
    }
}
