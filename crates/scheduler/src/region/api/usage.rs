//! This region's part of `sunward usage`.

use std::collections::BTreeMap;

use sunward_domain::Day;
use sunward_protocol::api::{ApiError, Caller, Grouping, UsageGroup, UsagePage, UsageRequest, UsageTotals};

use crate::region::env::Env;
use crate::region::state::Chargeback;

/// A request for usage that has been checked.
pub struct UsageQuery {
    from: Day,
    to: Day,
    /// The last group of the previous page.
    after: Option<UsageGroup>,
    groupings: Vec<Grouping>,
}

impl UsageQuery {
    pub fn new(env: &Env, request: &UsageRequest) -> Result<Self, ApiError> {
        let (from, to) = request.days(Day::of(env.now))?;
        Ok(Self { from, to, after: request.after()?, groupings: request.groupings() })
    }

    /// One page of the chargeback. Only operators see the costs that belong to no team.
    pub fn page(&self, env: &Env, chargeback: &Chargeback, caller: &Caller) -> UsagePage {
        let is_visible = |group: &UsageGroup| match &group.team {
            Some(team) => caller.may_see_team(team),
            None => caller.check_operator().is_ok(),
        };
        let mut sums = BTreeMap::<_, UsageTotals>::new();
        for (group, totals) in chargeback.days(self.from, self.to).filter(|(group, _)| is_visible(group)) {
            let group =
                UsageGroup { region: Some(env.name.clone()), ..group.clone() }.reduced_to(&self.groupings);
            if self.after.as_ref().is_none_or(|after| group > *after) {
                *sums.entry(group).or_default() += *totals;
            }
        }
        UsagePage::new(self.from, self.to, sums, false)
    }
}
