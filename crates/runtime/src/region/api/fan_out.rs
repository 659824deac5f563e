//! Sends one request to all regions concurrently, and merges their answers into one reply.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::ops::RangeInclusive;
use std::sync::Arc;

use bytes::Bytes;
use futures::future::{join, join_all};
use serde::de::DeserializeOwned;
use sunward_domain::{Day, JobId, RegionName, SchedulingRequest, Topology};
use sunward_protocol::api::{
    ApiError, Caller, EventPage, EventsRequest, Fleet, FleetPlan, Outlook, Prospect, RegionPlan,
    RegionStatus, UsagePage, UsageRequest, UsageTotals,
};

use super::request::ApiRequest;
use crate::region::handle::RegionHandle;
use crate::relay::{Relay, calls, from_json};
use crate::wall_clock;

/// The outcome of a fan-out. Both lists are in the order of the topology.
pub(super) struct Answers<T> {
    answered: Vec<(RegionName, T)>,
    /// The regions that did not answer, refused, or sent an unreadable reply. The log has the cause.
    unreachable: Vec<RegionName>,
}

pub(super) struct FanOut {
    region: RegionHandle,
    topology: Arc<Topology>,
    relay: Relay,
    failures: RefCell<FailureLog>,
}

impl FanOut {
    pub fn new(region: RegionHandle, topology: Arc<Topology>, relay: Relay) -> Self {
        Self { region, topology, relay, failures: RefCell::default() }
    }

    /// Forwards a request to every other region, and parses each reply. `own_part` is this region's reply.
    pub async fn gather<T: DeserializeOwned>(
        &self,
        request: &ApiRequest,
        own_part: impl Future<Output = Result<Bytes, ApiError>>,
    ) -> Answers<T> {
        let ask_peer = async |peer: &RegionName| {
            Ok(self.relay.call(peer, request.to_call(1), request.body.clone()).await?)
        };
        let verb = request.verb.to_string();
        let mut answers = Answers { answered: Vec::new(), unreachable: Vec::new() };
        for (region, reply) in self.ask_all(own_part, ask_peer).await {
            let part = reply.map_err(|error| error.message).and_then(|json| {
                from_json(&json).map_err(|problem| format!("its reply is unreadable: {problem}"))
            });
            self.failures.borrow_mut().update(&region, &verb, part.as_ref().err());
            match part {
                Ok(part) => answers.answered.push((region, part)),
                Err(_) => answers.unreachable.push(region),
            }
        }
        answers
    }

    /// Asks every region whether and when it could start a job.
    /// Only the job's resource request and priority leave this region, and never its command.
    pub async fn prospects(&self, caller: &Caller, job: &JobId, needs: &SchedulingRequest) -> Vec<Prospect> {
        let own_prospect = self.region.prospect(caller, job.clone(), needs.clone());
        let ask_peer = async |peer: &RegionName| {
            let call = calls::GetProspect { caller: caller.clone(), job: job.clone() };
            Ok(self.relay.call(peer, call, needs.clone()).await?)
        };
        let mut prospects = Vec::new();
        for (region, reply) in self.ask_all(own_prospect, ask_peer).await {
            let cause = reply.as_ref().err().map(|error| &error.message);
            self.failures.borrow_mut().update(&region, "a job's start estimates", cause);
            let unknown =
                Prospect { region, outlook: Outlook::Unknown, estimated_start: None, reasons: Vec::new() };
            prospects.push(reply.unwrap_or(unknown));
        }
        prospects
    }

    /// Returns every region's result, in the order of the topology.
    async fn ask_all<T>(
        &self,
        own: impl Future<Output = Result<T, ApiError>>,
        ask_peer: impl AsyncFn(&RegionName) -> Result<T, ApiError>,
    ) -> Vec<(RegionName, Result<T, ApiError>)> {
        let regions = || self.topology.regions.iter().map(|region| &region.name);
        let own_name = self.region.name();
        let peers = regions().filter(|name| *name != own_name);
        let (own, mut results) = join(own, join_all(peers.map(|peer| ask_peer(peer)))).await;
        results.insert(regions().take_while(|name| *name != own_name).count(), own);
        regions().cloned().zip(results).collect()
    }
}

/// The log of why regions are missing from merged replies, which holds the last cause for each region and topic.
/// A repeated cause is logged only once, because clients poll throughout an outage.
#[derive(Default)]
struct FailureLog(HashMap<(RegionName, String), String>);

impl FailureLog {
    /// Records a region's latest outcome, which is a success if `cause` is `None`. Returns whether it logged.
    fn update(&mut self, region: &RegionName, topic: &str, cause: Option<&String>) -> bool {
        let key = (region.clone(), topic.to_owned());
        let Some(cause) = cause else {
            self.0.remove(&key);
            return false;
        };
        let is_new = self.0.insert(key, cause.clone()).as_ref() != Some(cause);
        if is_new {
            tracing::warn!("region {region} is left out of {topic}: {}", cause.escape_debug());
        }
        is_new
    }
}

pub(super) fn merge_statuses(Answers { answered, unreachable }: Answers<RegionStatus>) -> Fleet {
    Fleet { regions: answered.into_iter().map(|(_, status)| status).collect(), unreachable }
}

pub(super) fn merge_plans(Answers { answered, unreachable }: Answers<RegionPlan>) -> FleetPlan {
    FleetPlan { regions: answered.into_iter().map(|(_, plan)| plan).collect(), unreachable }
}

/// A position in the fleet's events: the number of each region's next event, written `oslo:7,tokyo:31`.
pub(super) struct EventCursor(BTreeMap<RegionName, u64>);

impl EventCursor {
    pub fn parse(EventsRequest { cursor }: EventsRequest) -> Result<Self, ApiError> {
        let parse_entry = |entry: &str| {
            let (region, next) = entry.split_once(':')?;
            Some((region.parse().ok()?, next.parse().ok()?))
        };
        let entries = cursor.as_deref().unwrap_or_default().split_terminator(',');
        entries.map(parse_entry).collect::<Option<_>>().map(Self).ok_or_else(ApiError::bad_cursor)
    }

    pub fn next_event(&self, region: &RegionName) -> Option<u64> {
        self.0.get(region).copied()
    }
}

impl fmt::Display for EventCursor {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let entries: Vec<_> = self.0.iter().map(|(region, next)| format!("{region}:{next}")).collect();
        formatter.write_str(&entries.join(","))
    }
}

/// Merges the regions' events by time. The cursor of an unreachable region stays where it was.
pub(super) fn merge_events(mut cursor: EventCursor, pages: Answers<EventPage>) -> EventPage {
    let mut merged = EventPage { unreachable: pages.unreachable, ..EventPage::default() };
    for (region, page) in pages.answered {
        if let Ok(next) = page.cursor.parse() {
            cursor.0.insert(region, next);
        }
        merged.events.extend(page.events);
        merged.gaps.extend(page.gaps);
        merged.more |= page.more;
    }
    merged.events.sort_by_key(|event| event.reason.at);
    merged.cursor = cursor.to_string();
    merged
}

/// Validates a usage request and fills in its default days, before the request is fanned out.
/// All regions then report the same days, and an invalid request does not make them look unreachable.
pub(super) fn resolve_usage_days(
    request: UsageRequest,
) -> Result<(UsageRequest, RangeInclusive<Day>), ApiError> {
    let (from, to) = request.days(Day::of(wall_clock()))?;
    request.after()?;
    Ok((UsageRequest { from: Some(from), to: Some(to), ..request }, from..=to))
}

/// Sums the regions' usage by group.
/// Each region returns its first groups in sorted order, so the first groups of the sum are complete.
pub(super) fn merge_usage(days: RangeInclusive<Day>, pages: Answers<UsagePage>) -> UsagePage {
    let has_more = pages.answered.iter().any(|(_, page)| page.cursor.is_some());
    let mut sums = BTreeMap::<_, UsageTotals>::new();
    for row in pages.answered.into_iter().flat_map(|(_, page)| page.rows) {
        *sums.entry(row.group).or_default() += row.totals;
    }
    UsagePage { unreachable: pages.unreachable, ..UsagePage::new(*days.start(), *days.end(), sums, has_more) }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn region(name: &str) -> RegionName {
        name.parse().unwrap()
    }

    #[test]
    fn a_failure_is_logged_again_only_after_a_success_or_with_a_new_cause() {
        let mut log = FailureLog::default();
        let mut is_logged = |cause: Option<&str>| {
            log.update(&region("oslo"), "fleet.status", cause.map(String::from).as_ref())
        };

        assert!(is_logged(Some("timed out")));
        assert!(!is_logged(Some("timed out")));
        assert!(is_logged(Some("no responder")));
        assert!(!is_logged(None));
        assert!(is_logged(Some("no responder")));
    }

    #[test]
    fn an_unreachable_region_keeps_its_position_in_the_event_cursor() {
        let cursor = EventCursor::parse(EventsRequest { cursor: Some("oslo:7,tokyo:31".into()) }).unwrap();
        let page = EventPage { cursor: "40".into(), ..EventPage::default() };
        let pages = Answers { answered: vec![(region("tokyo"), page)], unreachable: vec![region("oslo")] };

        assert_eq!(merge_events(cursor, pages).cursor, "oslo:7,tokyo:40");
    }
}
