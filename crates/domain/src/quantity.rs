//! Amounts of GPUs, CPUs, bytes and money.

use std::fmt;
use std::iter::Sum;
use std::str::FromStr;

use serde::{Deserialize, Serialize, Serializer};

use crate::scalar::{ParseError, decimal, split_number};

/// Defines a non-negative quantity that is stored in thousandths and written as a decimal number.
macro_rules! thousandths {
    ($(#[$doc:meta])* $name:ident, $expected:literal) => {
        $(#[$doc])*
        #[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(u64);

        impl $name {
            pub const fn whole(count: u64) -> Self {
                Self(count * 1000)
            }

            pub const fn from_milli(milli: u64) -> Self {
                Self(milli)
            }

            pub const fn milli(self) -> u64 {
                self.0
            }

            pub fn as_f64(self) -> f64 {
                self.0 as f64 / 1000.0
            }
        }

        impl Sum for $name {
            fn sum<I: Iterator<Item = Self>>(amounts: I) -> Self {
                Self(amounts.map(Self::milli).sum())
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
                self.as_f64().fmt(f)
            }
        }

        impl FromStr for $name {
            type Err = ParseError;

            fn from_str(text: &str) -> Result<Self, ParseError> {
                decimal(text.trim())
                    .filter(|amount| *amount == 0.0 || (0.001..=1e9).contains(amount))
                    .map(|amount| Self((amount * 1000.0).round() as u64))
                    .ok_or_else(|| ParseError::new(text, $expected))
            }
        }

        impl Serialize for $name {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                if self.0.is_multiple_of(1000) {
                    serializer.serialize_u64(self.0 / 1000)
                } else {
                    serializer.serialize_f64(self.as_f64())
                }
            }
        }

        read_as_word!($name, { "type": "number", "minimum": 0 });
    };
}

thousandths!(
    /// A number of GPUs. It is stored in thousandths, so that fractions add up exactly.
    Gpus,
    "a number of GPUs, such as 8 or 0.25"
);
thousandths!(Cpus, "a number of CPUs, such as 4 or 0.5");

impl Gpus {
    /// The number of devices that this amount uses on one node, counting a fraction as one device.
    pub fn devices(self) -> usize {
        self.0.div_ceil(1000) as usize
    }

    /// The thousandths of each device that this amount uses: 1000, unless it is a fraction of one GPU.
    pub fn share(self) -> u64 {
        self.0.min(1000)
    }
}

/// An amount of memory or storage. As in Slurm, units are powers of 1024 and a bare number is parsed as MiB.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Bytes(pub u64);

const PREFIXES: [&str; 5] = ["", "K", "M", "G", "T"];

impl Bytes {
    /// Formats the amount for display, with one decimal in the largest unit that fits, such as `1.5 GiB`.
    pub fn rounded(self) -> String {
        let power = (self.0.max(1).ilog2() / 10).min(4);
        match power {
            0 => format!("{} B", self.0),
            _ => format!("{:.1} {}iB", self.0 as f64 / 1024_f64.powi(power as i32), PREFIXES[power as usize]),
        }
    }
}

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match (self.0.trailing_zeros() / 10).min(4) {
            power @ 1.. if self.0 > 0 => write!(f, "{}{}", self.0 >> (10 * power), PREFIXES[power as usize]),
            _ => write!(f, "{}B", self.0),
        }
    }
}

impl FromStr for Bytes {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let word = text.trim().to_ascii_uppercase();
        let (number, unit) = split_number(&word);
        let unit = unit.trim_start();
        let prefix = unit.strip_suffix('B').unwrap_or(unit);
        let prefix = prefix.strip_suffix('I').filter(|prefix| !prefix.is_empty()).unwrap_or(prefix);
        let power =
            if unit.is_empty() { Some(2) } else { PREFIXES.iter().position(|known| *known == prefix) };
        decimal(number)
            .zip(power)
            .map(|(number, power)| number * 1024_f64.powi(power as i32))
            .filter(|bytes| *bytes < 1e15)
            .map(|bytes| Self(bytes.round() as u64))
            .ok_or_else(|| ParseError::new(text, "a size, such as 16G, 1.5Gi or 512M"))
    }
}

word!(Bytes, {
    "type": ["string", "number"],
    "description": "Such as 16G, 1.5Gi or 512M, in powers of 1024. A bare number is MiB."
});

/// An amount of US dollars.
#[derive(Debug, Clone, Copy, Default, PartialEq, PartialOrd, Serialize, Deserialize)]
pub struct Usd(pub f64);

impl fmt::Display for Usd {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if self.0.abs() < 1000.0 {
            return write!(f, "${:.2}", self.0);
        }
        write!(f, "{}${}", if self.0 < 0.0 { "-" } else { "" }, crate::text::with_thousands(self.0.abs()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn memory_reads_as_in_slurm_and_kubernetes() {
        for text in ["16G", "16g", "16GB", "16Gi", "16 GiB", "16384"] {
            assert_eq!(text.parse(), Ok(Bytes(16 << 30)), "{text}");
        }
        for bytes in [Bytes(0), Bytes(1025), Bytes(3 << 29)] {
            assert_eq!(bytes.to_string().parse(), Ok(bytes));
        }
    }

    #[test]
    fn large_sums_of_money_are_grouped() {
        assert_eq!(Usd(2_005_790.4).to_string(), "$2,005,790");
        assert_eq!(Usd(3.456).to_string(), "$3.46");
    }
}
