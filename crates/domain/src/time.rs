//! Timestamps and durations with millisecond precision, and the text forms that they are parsed from.

use std::fmt;
use std::ops::{Add, AddAssign, Mul, Sub};
use std::str::FromStr;

use chrono::{DateTime, SecondsFormat, Utc};

use crate::scalar::{ParseError, decimal, split_number};

/// An instant, in milliseconds since the Unix epoch.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Timestamp(i64);

impl Timestamp {
    pub const fn from_millis(since_epoch: i64) -> Self {
        Self(since_epoch)
    }

    pub const fn millis(self) -> i64 {
        self.0
    }

    pub fn utc(self) -> DateTime<Utc> {
        DateTime::from_timestamp_millis(self.0).unwrap_or(DateTime::<Utc>::MAX_UTC)
    }
}

impl<Zone: chrono::TimeZone> From<DateTime<Zone>> for Timestamp {
    fn from(time: DateTime<Zone>) -> Self {
        Self(time.timestamp_millis())
    }
}

impl fmt::Display for Timestamp {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.utc().to_rfc3339_opts(SecondsFormat::Millis, true))
    }
}

impl FromStr for Timestamp {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let time = text.trim();
        DateTime::parse_from_rfc3339(time)
            .or_else(|_| time.parse::<DateTime<chrono::FixedOffset>>())
            .or_else(|_| DateTime::parse_from_str(&time.replacen(' ', "T", 1), "%Y-%m-%dT%H:%M%#z"))
            .map(Self::from)
            .map_err(|_| ParseError::new(text, "a time with an offset, such as 2027-01-31T09:00:00Z"))
    }
}

word!(Timestamp, { "type": "string", "format": "date-time" });

/// A length of time, in milliseconds. It is signed, because a late job has negative slack.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Duration(i64);

const UNITS: [(&str, i64); 5] = [("d", 86_400_000), ("h", 3_600_000), ("m", 60_000), ("s", 1000), ("ms", 1)];

impl Duration {
    pub const ZERO: Self = Self(0);
    /// The longest duration that can be parsed or serialized. The limit keeps arithmetic on times far from
    /// overflow.
    pub const LONGEST: Self = Self::hours(24 * 3650);

    pub const fn from_millis(millis: i64) -> Self {
        Self(millis)
    }

    pub const fn seconds(seconds: i64) -> Self {
        Self(seconds * 1000)
    }

    pub const fn minutes(minutes: i64) -> Self {
        Self::seconds(minutes * 60)
    }

    pub const fn hours(hours: i64) -> Self {
        Self::minutes(hours * 60)
    }

    pub const fn millis(self) -> i64 {
        self.0
    }

    pub fn as_hours(self) -> f64 {
        self.0 as f64 / 3_600_000.0
    }

    /// This duration divided by `unit`.
    pub fn per(self, unit: Self) -> f64 {
        self.0 as f64 / unit.0 as f64
    }

    pub fn at_least_zero(self) -> Self {
        self.max(Self::ZERO)
    }

    pub fn to_std(self) -> std::time::Duration {
        std::time::Duration::from_millis(self.0.max(0).unsigned_abs())
    }

    /// Truncates to the two largest units for display, so `2h5m3s120ms` becomes `2h5m`.
    pub fn rounded(self) -> Self {
        let largest = UNITS.iter().position(|(_, millis)| self.0.abs() >= *millis).unwrap_or(4);
        let unit = UNITS[if largest >= 3 { largest } else { largest + 1 }].1;
        Self(self.0 / unit * unit)
    }
}

impl fmt::Display for Duration {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.0 {
            0 => return f.write_str("0s"),
            ..0 => f.write_str("-")?,
            _ => {}
        }
        let mut left = self.0.abs();
        for (unit, millis) in UNITS {
            if left >= millis {
                write!(f, "{}{unit}", left / millis)?;
                left %= millis;
            }
        }
        Ok(())
    }
}

impl FromStr for Duration {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let word = text.trim().to_ascii_lowercase();
        slurm_millis(&word)
            .or_else(|| unit_millis(&word))
            .filter(|millis| *millis <= Self::LONGEST.0 as f64)
            .map(|millis| Self(millis.round() as i64))
            .ok_or_else(|| {
                ParseError::new(text, "a duration such as 90s, 2h, 1h30m or 1-12:00:00, of at most ten years")
            })
    }
}

/// Parses Slurm's forms into milliseconds: `minutes`, `m:s`, `h:m:s`, `d-h`, `d-h:m` and `d-h:m:s`.
fn slurm_millis(text: &str) -> Option<f64> {
    let (days, clock) = match text.split_once('-') {
        Some((days, clock)) => (Some(decimal(days)?), clock),
        None => (None, text),
    };
    let fields = clock.split(':').map(decimal).collect::<Option<Vec<_>>>()?;
    let units: &[f64] = match (days, fields.len()) {
        (None, 1 | 2) => &[60.0, 1.0],
        (_, 1..=3) => &[3600.0, 60.0, 1.0],
        _ => return None,
    };
    let seconds: f64 = fields.iter().zip(units).map(|(field, unit)| field * unit).sum();
    Some((days.unwrap_or(0.0) * 86_400.0 + seconds) * 1000.0)
}

/// Parses numbers with units, such as `1h 30 min`, into milliseconds.
fn unit_millis(mut text: &str) -> Option<f64> {
    let mut total = None;
    while !text.is_empty() {
        let (number, rest) = split_number(text);
        let rest = rest.trim_start();
        let (unit, rest) = rest.split_at(rest.find(|c: char| !c.is_ascii_alphabetic()).unwrap_or(rest.len()));
        let millis = match unit {
            "ms" => 1.0,
            "s" | "sec" | "secs" | "second" | "seconds" => 1e3,
            "m" | "min" | "mins" | "minute" | "minutes" => 6e4,
            "h" | "hr" | "hrs" | "hour" | "hours" => 3.6e6,
            "d" | "day" | "days" => 8.64e7,
            "week" | "weeks" => 6.048e8,
            _ => return None,
        };
        total = Some(total.unwrap_or(0.0) + decimal(number)? * millis);
        text = rest.trim_start();
    }
    total
}

/// Clamps the duration to the range that can be parsed. Otherwise one negative or huge value would make a
/// whole message unreadable.
impl serde::Serialize for Duration {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self.clamp(&Self::ZERO, &Self::LONGEST))
    }
}

read_as_word!(Duration, {
    "type": ["string", "number"],
    "description": "Such as 90s, 2h, 1h30m, 1:30:00 or 1-12:00:00. A bare number is minutes."
});

/// A time that is given either as an instant or as a duration from the job's submission.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Deadline {
    At(Timestamp),
    After(Duration),
}

impl Deadline {
    pub fn resolve(self, submitted_at: Timestamp) -> Timestamp {
        match self {
            Self::At(time) => time,
            Self::After(wait) => submitted_at + wait,
        }
    }
}

impl fmt::Display for Deadline {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::At(time) => time.fmt(f),
            Self::After(wait) => wait.fmt(f),
        }
    }
}

impl FromStr for Deadline {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        // As in Slurm, a bare number is seconds after `now+`, though it is minutes in a duration.
        let seconds = text.trim().strip_prefix("now+").filter(|number| decimal(number).is_some());
        let relative = match seconds {
            Some(seconds) => &format!("{seconds}s"),
            None => text.trim().trim_start_matches("now").trim_start_matches('+'),
        };
        // Refuse clock forms: a user means `18:00` as a time of day, but `Duration` would parse it as 18
        // minutes.
        let after =
            || if relative.contains([':', '-']) { None } else { relative.parse().ok().map(Self::After) };
        text.parse().ok().map(Self::At).or_else(after).ok_or_else(|| {
            ParseError::new(text, "a time, such as 8h (from now) or 2027-01-31T09:00:00Z (with an offset)")
        })
    }
}

word!(Deadline, {
    "type": "string",
    "description": "An RFC 3339 time, or a duration such as 8h that counts from the submit."
});

impl Add<Duration> for Timestamp {
    type Output = Self;

    fn add(self, later: Duration) -> Self {
        Self(self.0 + later.0)
    }
}

impl Sub<Duration> for Timestamp {
    type Output = Self;

    fn sub(self, earlier: Duration) -> Self {
        Self(self.0 - earlier.0)
    }
}

impl Sub for Timestamp {
    type Output = Duration;

    fn sub(self, earlier: Self) -> Duration {
        Duration(self.0 - earlier.0)
    }
}

impl Add for Duration {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self(self.0 + other.0)
    }
}

impl AddAssign for Duration {
    fn add_assign(&mut self, other: Self) {
        self.0 += other.0;
    }
}

impl Sub for Duration {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self(self.0 - other.0)
    }
}

impl Mul<f64> for Duration {
    type Output = Self;

    fn mul(self, factor: f64) -> Self {
        Self((self.0 as f64 * factor).round() as i64)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn durations_read_as_slurm_and_as_units() {
        let cases = [
            ("90", 5400),
            ("1:30", 90),
            ("1:30:00", 5400),
            ("1-12", 129_600),
            ("1-12:00:00", 129_600),
            ("90m", 5400),
            ("1.5H", 5400),
            ("1h 30 min", 5400),
        ];
        for (text, seconds) in cases {
            assert_eq!(text.parse(), Ok(Duration::seconds(seconds)), "{text}");
        }
        for text in ["", "h", "-5m", "1:2:3:4", "inf", "1e9", "99999999d", "2 fortnights", "1h30"] {
            assert!(text.parse::<Duration>().is_err(), "{text}");
        }
    }

    #[test]
    fn a_deadline_is_an_instant_with_an_offset_or_a_wait() {
        let nine = Deadline::At("2027-01-31T09:00:00Z".parse().unwrap());
        for text in ["2027-01-31T18:00:00+09:00", "2027-01-31 09:00Z", "2027-01-31 09:00:00 UTC"] {
            assert_eq!(text.parse(), Ok(nine), "{text}");
        }
        assert_eq!("now+8h".parse(), Ok(Deadline::After(Duration::hours(8))));
        assert_eq!("now+60".parse(), Ok(Deadline::After(Duration::seconds(60))));
        assert_eq!("now+2weeks".parse(), Ok(Deadline::After(Duration::hours(2 * 7 * 24))));
        for ambiguous in ["18:00", "2027-01-31T09:00:00", "01-31"] {
            assert!(ambiguous.parse::<Deadline>().is_err(), "{ambiguous}");
        }
    }

    #[test]
    fn rounding_keeps_two_units() {
        assert_eq!("2h5m3s".parse::<Duration>().unwrap().rounded().to_string(), "2h5m");
        assert_eq!(Duration::from_millis(3250).rounded().to_string(), "3s");
    }

    proptest! {
        #[test]
        fn a_written_duration_reads_back(millis in 0..Duration::LONGEST.0) {
            prop_assert_eq!(Duration(millis).to_string().parse(), Ok(Duration(millis)));
        }
    }
}
