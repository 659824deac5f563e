//! What the spending caps of the fleet and of each team still allow to be rented.
//!
//! A cap never stops a job. So a node is rented only if the cap covers it until the job's time limit, on top
//! of what has been spent and what the nodes already leased may still cost.

use std::ops::Range;

use sunward_domain::reason::WhyPending;
use sunward_domain::{Duration, Job, JobId, SchedulingRequest, TeamName, Timestamp, Usd};
use sunward_protocol::agent::{PreemptionInfo, Spend, Spending};

use crate::allocation::Node;
use crate::region::env::{ClusterId, Env};
use crate::region::state::{Billing, Capacity, ClusterLeases, Leases, Queue};

/// A view of everything that spend depends on.
#[derive(Clone, Copy)]
pub struct Caps<'a> {
    pub env: &'a Env,
    pub capacity: &'a Capacity,
    pub leases: &'a Leases,
    pub queue: &'a Queue,
    pub billing: &'a Billing,
}

/// One cap and what counts against it, in US dollars.
struct Budget {
    /// `None` for the fleet's cap.
    team: Option<TeamName>,
    cap: f64,
    spent: f64,
    committed: f64,
}

impl Budget {
    fn left(&self) -> f64 {
        self.cap - self.spent - self.committed
    }
}

impl Caps<'_> {
    /// This region's spend and commitments in the present period, leaving out the rent that job `except`
    /// waits for.
    pub fn own_spending(self, except: Option<&JobId>) -> Spending {
        let since = self.period().start;
        let mut sums =
            Spending { since, spent: self.billing.spend.spent_since(since), committed: Spend::default() };
        for cluster in self.env.clusters().filter(|cluster| self.env.is_rented(*cluster)) {
            sums.spent.add(None, self.billing.spend.unbilled_usd(cluster));
            let table = self.capacity.table(cluster);
            for node in self.leases[cluster].nodes().filter_map(|node| table.node(node)) {
                sums.committed.merge(&self.commitment_of(cluster, node));
            }
            for entry in self.queue.renters(cluster).filter(|entry| Some(entry.job()) != except) {
                sums.committed
                    .add(Some(&entry.request.account.team), self.most_rent(&entry.request, cluster));
            }
        }
        sums
    }

    /// What a leased node may still cost. The other jobs on it may leave at any time, so each team is
    /// committed to the whole node until its own last job there reaches its time limit.
    fn commitment_of(self, cluster: ClusterId, node: &Node) -> Spend {
        let rate = self.leases[cluster].market().full_usd_per_node_hour();
        let mut most = Spend::default();
        for PreemptionInfo { team, ends_by, .. } in node.ranks.iter().map(|rank| &rank.allocation.preemption)
        {
            let usd = rate * self.hours_to_pay(*ends_by - self.env.now);
            most.teams.entry(team.clone()).and_modify(|own| *own = own.max(usd)).or_insert(usd);
            most.fleet = most.fleet.max(usd);
        }
        most
    }

    fn period(self) -> Range<Timestamp> {
        self.env.policy.renting.cap_period.around(self.env.now)
    }

    /// The hours for which a node must be paid so that its job can `run`. All of them count in the present
    /// period, or jobs that start just before it ends could commit more than the next period has. A run that
    /// is longer than a whole period, such as a service's, counts only to the end of this one.
    fn hours_to_pay(self, run: Duration) -> f64 {
        let period = self.period();
        let run = run.at_least_zero() + self.env.policy.renting.idle_release;
        if run > period.end - period.start { period.end - self.env.now } else { run }.as_hours()
    }

    /// The node-hours that a job needs if it runs to its time limit, up to one period for each node.
    fn node_hours(self, request: &SchedulingRequest, boot: Duration) -> f64 {
        let period = self.period();
        let time =
            (boot + request.limit + self.env.policy.renting.idle_release).min(period.end - period.start);
        f64::from(request.needs.shape.nodes) * time.as_hours()
    }

    /// The rent for a job in `cluster`, in US dollars, if it runs to its time limit at the undiscounted
    /// price. It counts at most one `renting.cap_period`.
    fn most_rent(self, request: &SchedulingRequest, cluster: ClusterId) -> f64 {
        self.leases[cluster].market().full_usd_per_node_hour()
            * self.node_hours(request, self.env.cluster(cluster).boot())
    }

    /// The spend of all regions, or `None` if there are no caps. A region that is cut off counts with its
    /// last report.
    pub fn fleet_spending(self, except: Option<&JobId>) -> Option<Spending> {
        let mut sums = self.env.policy.has_caps().then(|| self.own_spending(except))?;
        for theirs in self.billing.spend.peer_spending(self.env) {
            sums.committed.merge(&theirs.committed);
            if theirs.since == sums.since {
                sums.spent.merge(&theirs.spent);
            }
        }
        Some(sums)
    }

    /// The cap of a team, or with `None` of the fleet.
    pub fn cap_on(self, team: Option<&TeamName>) -> Option<f64> {
        team.map_or(self.env.policy.renting.cap, |team| self.env.policy.team(team)?.cap)
    }

    /// Whichever of the fleet's cap and the team's has less left. `None` if neither cap is set.
    fn tightest_budget(self, sums: &Spending, team: Option<&TeamName>) -> Option<Budget> {
        let budgets = [None, team].into_iter().filter_map(|team| {
            let cap = self.cap_on(team)?;
            Some(Budget {
                team: team.cloned(),
                cap,
                spent: sums.spent.of(team),
                committed: sums.committed.of(team),
            })
        });
        budgets.min_by(|a, b| a.left().total_cmp(&b.left()))
    }

    /// The US dollars that are left under the fleet's cap, or `None` if the fleet has no cap.
    pub fn left_for_fleet(self) -> Option<f64> {
        Some(self.tightest_budget(&self.fleet_spending(None)?, None)?.left())
    }

    /// What the team may still spend, or `None` if no cap applies.
    pub fn left_for(self, team: &TeamName) -> Option<f64> {
        Some(self.tightest_budget(&self.fleet_spending(None)?, Some(team))?.left())
    }

    /// The highest price of a node-hour at which the caps would let the job rent. `None` if no cap applies.
    pub fn most_usd_per_node_hour(self, sums: &Spending, request: &SchedulingRequest) -> Option<f64> {
        let budget = self.tightest_budget(sums, Some(&request.account.team))?;
        Some(budget.left().max(0.0) / self.node_hours(request, Duration::ZERO).max(f64::EPSILON))
    }

    /// The cap that keeps a job from renting in `cluster`, if any. `id` is `None` for a job that is not
    /// queued here.
    pub fn why_over(
        self,
        id: Option<&JobId>,
        request: &SchedulingRequest,
        cluster: ClusterId,
    ) -> Option<WhyPending> {
        self.refusal(&self.fleet_spending(id)?, &request.account.team, self.most_rent(request, cluster))
    }

    /// The cap that keeps these jobs of one team from getting the time limit `time`, on the nodes rented for
    /// them. `None` if the caps allow it.
    pub fn why_over_with_limit(self, jobs: &[&Job], time: Duration) -> Option<WhyPending> {
        let sums = self.fleet_spending(None)?;
        let extra_rent = |job: &&Job| {
            let claimed = || self.capacity.claim_of(&job.id).map(|(cluster, _)| cluster);
            let cluster = self
                .env
                .cluster_running(job)
                .or_else(claimed)
                .or_else(|| self.queue.get(&job.id)?.renting_in)?;
            let extra_hours = (time - job.terms.time).at_least_zero().as_hours();
            Some(
                self.leases[cluster].market().full_usd_per_node_hour()
                    * f64::from(job.shape().nodes)
                    * extra_hours,
            )
        };
        let asked: f64 = jobs.iter().filter_map(extra_rent).sum();
        if asked > 0.0 { self.refusal(&sums, &jobs.first()?.owner.team, asked) } else { None }
    }

    fn refusal(self, sums: &Spending, team: &TeamName, asked: f64) -> Option<WhyPending> {
        let budget = self.tightest_budget(sums, Some(team))?;
        (asked > budget.left()).then(|| WhyPending::OverCap {
            holder: budget.team.map_or("the fleet".into(), |team| format!("team {team}")),
            cap: Usd(budget.cap),
            spent: Usd(budget.spent),
            committed: Usd(budget.committed),
            asked: Usd(asked),
        })
    }
}

/// What a job's own GPUs are expected to cost in a rented cluster, for its estimated run time.
pub fn expected_rent(request: &SchedulingRequest, leases: &ClusterLeases) -> Usd {
    Usd(leases.market().usd_per_gpu_hour()
        * request.needs.shape.total_gpus().as_f64()
        * request.estimate.as_hours())
}
