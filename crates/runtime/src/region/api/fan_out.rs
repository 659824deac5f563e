//! Questions that are put to every region at once.

use std::collections::BTreeMap;

use bytes::Bytes;
use futures::future::join_all;
use sunward_domain::{Day, JobId, RegionName, SchedulingRequest};
use sunward_protocol::api::{
    ApiError, Caller, EventPage, EventsRequest, Fleet, FleetPlan, Outlook, Prospect, UsagePage, UsageRequest,
    UsageTotals, Verb,
};

use super::Api;
use crate::relay::{Payload, Rpc, calls, from_json, to_json};
use crate::wall_clock;

/// For each region, the number of its next event.
pub(crate) struct Cursor(BTreeMap<RegionName, u64>);

impl Cursor {
    pub fn read(EventsRequest { cursor }: EventsRequest) -> Result<Self, ApiError> {
        let place = |text: &str| {
            let (region, next) = text.split_once(':')?;
            Some((region.parse().ok()?, next.parse().ok()?))
        };
        let places =
            cursor.iter().flat_map(|text| text.split_terminator(',')).map(place).collect::<Option<_>>();
        places.map(Self).ok_or_else(ApiError::bad_cursor)
    }

    pub fn of(&self, region: &RegionName) -> Option<u64> {
        self.0.get(region).copied()
    }
}

impl Api {
    /// Each region's answer to `call`, or `None`. This region answers itself.
    async fn survey<C: Rpc + Clone>(
        &self,
        call: C,
        request: C::Request,
    ) -> Vec<(RegionName, Option<C::Reply>)>
    where
        C::Request: Clone,
    {
        let ask = async |region: &RegionName| {
            let reply = if *region == self.region {
                Box::pin(self.answer_peer(call.clone().into_call(), request.clone().encode()))
                    .await
                    .and_then(Payload::decode)
            } else {
                self.relay.call(region, call.clone(), request.clone()).await.map_err(ApiError::from)
            };
            (region.clone(), reply.ok())
        };
        join_all(self.topology.regions.iter().map(|region| ask(&region.name))).await
    }

    /// The regions' answers to a user's own request, and the regions that gave none.
    async fn ask_all<T: serde::de::DeserializeOwned>(
        &self,
        caller: &Caller,
        verb: Verb,
        body: Bytes,
    ) -> (Vec<(RegionName, T)>, Vec<RegionName>) {
        let (mut answers, mut unreachable) = (Vec::new(), Vec::new());
        for (region, answer) in
            self.survey(calls::Forward { caller: caller.clone(), verb, hops: 1 }, body).await
        {
            match answer.and_then(|json| from_json(&json).ok()) {
                Some(answer) => answers.push((region, answer)),
                None => unreachable.push(region),
            }
        }
        (answers, unreachable)
    }

    pub(crate) async fn fleet(&self, caller: &Caller, verb: Verb, body: Bytes) -> Fleet {
        let (answers, unreachable) = self.ask_all(caller, verb, body).await;
        Fleet { regions: answers.into_iter().map(|(_, status)| status).collect(), unreachable }
    }

    pub(crate) async fn plan(&self, caller: &Caller, verb: Verb, body: Bytes) -> FleetPlan {
        let (answers, unreachable) = self.ask_all(caller, verb, body).await;
        FleetPlan { regions: answers.into_iter().map(|(_, plan)| plan).collect(), unreachable }
    }

    pub(crate) async fn events(&self, caller: &Caller, Cursor(mut cursor): Cursor, body: Bytes) -> EventPage {
        let (pages, unreachable) = self.ask_all::<EventPage>(caller, Verb::Events, body).await;
        let mut all = EventPage { unreachable, ..EventPage::default() };
        for (region, page) in pages {
            cursor.extend(page.cursor.parse().ok().map(|next: u64| (region, next)));
            all.events.extend(page.events);
            all.gaps.extend(page.gaps);
            all.more |= page.more;
        }
        all.events.sort_by_key(|event| event.reason.at);
        let places: Vec<_> = cursor.iter().map(|(region, next)| format!("{region}:{next}")).collect();
        EventPage { cursor: places.join(","), ..all }
    }

    /// Each region gives its first groups in order, so the first of the fleet's are whole.
    pub(crate) async fn usage(&self, caller: &Caller, request: UsageRequest) -> Result<UsagePage, ApiError> {
        // Settled here, so that the regions agree on it and a mistake is not taken for their silence.
        let ((from, to), _) = (request.days(Day::of(wall_clock()))?, request.after()?);
        let body = to_json(&UsageRequest { from: Some(from), to: Some(to), ..request });
        let (pages, unreachable) = self.ask_all::<UsagePage>(caller, Verb::Usage, body).await;
        let has_more = pages.iter().any(|(_, page)| page.cursor.is_some());
        let mut sums = BTreeMap::<_, UsageTotals>::new();
        for row in pages.into_iter().flat_map(|(_, page)| page.rows) {
            *sums.entry(row.group).or_default() += row.totals;
        }
        Ok(UsagePage { unreachable, ..UsagePage::new(from, to, sums, has_more) })
    }

    /// Only the job's figures travel, never its command.
    pub(crate) async fn prospects(
        &self,
        caller: &Caller,
        job: &JobId,
        bid: &SchedulingRequest,
    ) -> Vec<Prospect> {
        let answers =
            self.survey(calls::GetProspect { caller: caller.clone(), job: job.clone() }, bid.clone()).await;
        let unknown = |region| Prospect {
            region,
            outlook: Outlook::Unknown,
            estimated_start: None,
            reasons: Vec::new(),
        };
        answers.into_iter().map(|(region, prospect)| prospect.unwrap_or_else(|| unknown(region))).collect()
    }
}
