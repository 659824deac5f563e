//! Recurring maintenance windows, in a region's local time.

use std::fmt;
use std::str::FromStr;

use chrono::{Datelike, NaiveDate, NaiveTime, Offset, TimeDelta, TimeZone};
use chrono_tz::Tz;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{ClusterName, Duration, NodeName, ParseError, RegionName, Timestamp};

keywords!(Weekday, "a day of the week", {
    Monday => "mon" | "monday",
    Tuesday => "tue" | "tuesday",
    Wednesday => "wed" | "wednesday",
    Thursday => "thu" | "thursday",
    Friday => "fri" | "friday",
    Saturday => "sat" | "saturday",
    Sunday => "sun" | "sunday",
});

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct TimeOfDay(NaiveTime);

impl FromStr for TimeOfDay {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        text.trim()
            .parse()
            .map(Self)
            .map_err(|_| ParseError::new(text, "a time on the 24-hour clock, such as \"02:30\""))
    }
}

impl fmt::Display for TimeOfDay {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(f)
    }
}

word!(TimeOfDay, { "type": "string", "description": "Such as 02:30." });

/// A recurring time during which a region, a cluster or a node is out of use.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Window {
    pub region: RegionName,
    /// Limits the window to this cluster.
    pub cluster: Option<ClusterName>,
    /// Limits the window to this node.
    pub node: Option<NodeName>,
    /// The time of day at which the window opens, in the region's time zone.
    pub at: TimeOfDay,
    pub lasts: Duration,
    /// The days of the week on which the window opens. Default: every day.
    #[serde(default)]
    pub days: Vec<Weekday>,
}

impl Window {
    pub fn covers(&self, region: &RegionName, cluster: &ClusterName) -> bool {
        self.region == *region && self.cluster.as_ref().is_none_or(|only| only == cluster)
    }

    /// The start and end of each window that has not ended at `now`, in order. The result depends only on the
    /// time, so a restart can neither skip a window nor repeat one.
    pub fn upcoming(&self, zone: Tz, now: Timestamp) -> impl Iterator<Item = (Timestamp, Timestamp)> {
        let first_day = (now - self.lasts).utc().with_timezone(&zone).date_naive() - TimeDelta::days(1);
        let is_due = |day: &NaiveDate| {
            self.days.is_empty()
                || self.days.iter().any(|due| *due as u32 == day.weekday().num_days_from_monday())
        };
        let starts = first_day.iter_days().filter(is_due).map(move |day| self.start_on(day, zone));
        starts.map(|start| (start, start + self.lasts)).filter(move |(_, end)| *end > now)
    }

    /// The longest time from the end of one window to the start of the next.
    pub fn longest_gap(&self, zone: Tz, now: Timestamp) -> Duration {
        let windows: Vec<_> = self.upcoming(zone, now).take(9).collect();
        windows.windows(2).map(|pair| pair[1].0 - pair[0].1).max().unwrap_or_default()
    }

    /// The start of the window on `day`. If daylight saving makes the local time occur twice, the first
    /// counts. If it skips the local time, the window opens later by the length of the jump.
    fn start_on(&self, day: NaiveDate, zone: Tz) -> Timestamp {
        let local = day.and_time(self.at.0);
        let before_the_jump =
            || (local - zone.offset_from_utc_datetime(&(local - TimeDelta::days(1))).fix()).and_utc().into();
        zone.from_local_datetime(&local).earliest().map_or_else(before_the_jump, Into::into)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn starts(days: Vec<Weekday>, from: &str) -> Vec<String> {
        let region = "a".parse().unwrap();
        let at = "02:30".parse().unwrap();
        let window = Window { region, cluster: None, node: None, at, lasts: Duration::hours(1), days };
        window
            .upcoming(Tz::Europe__Berlin, from.parse().unwrap())
            .take(3)
            .map(|(start, _)| start.to_string()[5..16].into())
            .collect()
    }

    #[test]
    fn a_daily_window_comes_once_a_day_across_both_clock_changes() {
        assert_eq!(starts(vec![], "2026-03-28T00:00:00Z"), ["03-28T01:30", "03-29T01:30", "03-30T00:30"]);
        assert_eq!(starts(vec![], "2026-10-24T00:00:00Z"), ["10-24T00:30", "10-25T00:30", "10-26T01:30"]);
    }

    #[test]
    fn a_window_that_is_open_is_still_upcoming() {
        assert_eq!(
            starts(vec![Weekday::Sunday], "2026-06-07T01:00:00Z"),
            ["06-07T00:30", "06-14T00:30", "06-21T00:30"]
        );
    }
}
