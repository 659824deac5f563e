//! Questions that are put to every region at once.

use bytes::Bytes;
use futures::future::join_all;
use sunward_domain::api::{ApiError, Caller, Fleet, Outlook, Prospect, RegionStatus, Verb};
use sunward_domain::{Bid, JobId, RegionName};

use super::api::Api;
use crate::relay::{Call, from_json, to_json};

impl Api {
    /// Each region's answer to `call`, or `None`. This region answers itself.
    async fn survey<T: serde::de::DeserializeOwned>(
        &self,
        call: impl Fn() -> Call,
        body: Bytes,
    ) -> Vec<(RegionName, Option<T>)> {
        let ask = async |region: &RegionName| {
            let reply = match *region == self.region {
                true => Box::pin(self.answer_peer(call(), body.clone())).await,
                false => self.relay.call(region, &call(), body.clone()).await,
            };
            (region.clone(), reply.and_then(|json| from_json(&json)).ok())
        };
        join_all(self.topology.regions.iter().map(|region| ask(&region.name))).await
    }

    pub(super) async fn fleet(&self, caller: &Caller) -> Result<Fleet, ApiError> {
        let mut fleet = Fleet { regions: Vec::new(), unreachable: Vec::new() };
        let call = || Call::Forward { caller: caller.clone(), verb: Verb::Fleet, hops: 1 };
        for (region, status) in self.survey::<RegionStatus>(call, Bytes::new()).await {
            match status {
                Some(status) => fleet.regions.push(status),
                None => fleet.unreachable.push(region),
            }
        }
        Ok(fleet)
    }

    /// Only the job's figures travel, never its command.
    pub(super) async fn prospects(&self, caller: &Caller, job: &JobId, bid: &Bid) -> Vec<Prospect> {
        let answers =
            self.survey(|| Call::Prospect { caller: caller.clone(), job: job.clone() }, to_json(bid)).await;
        let unknown = |region| Prospect {
            region,
            outlook: Outlook::Unknown,
            estimated_start: None,
            reasons: Vec::new(),
        };
        answers.into_iter().map(|(region, prospect)| prospect.unwrap_or_else(|| unknown(region))).collect()
    }
}
