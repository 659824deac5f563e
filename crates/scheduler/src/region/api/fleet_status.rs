//! The region as users see it: in `fleet` and `plan`.

use std::collections::{BTreeMap, BTreeSet};

use sunward_domain::reason::Note;
use sunward_domain::{Gpus, JobId, NodeName, TeamName};
use sunward_protocol::agent::{ClusterFact, FactKey, Hardware, NodeState};
use sunward_protocol::api;
use sunward_protocol::api::{
    Caller, ClusterStatus, Departure, FaultStatus, Reason, RegionPlan, RegionStatus, SpendStatus, TeamStatus,
};

use crate::region::env::{ClusterId, Env};
use crate::region::rules::caps::Caps;
use crate::region::rules::fair_share::FairShareSnapshot;
use crate::region::rules::sync_acks;
use crate::region::state::{
    Attempts, Capacity, Demand, Drains, Jobs, Leases, Outbound, Ownership, Peers, PlanState,
};

/// The most moves, drains, faults or leases that one status lists.
const ITEMS_SHOWN: usize = RegionStatus::MAX_LISTED;
const BOOKINGS_SHOWN: usize = 10;
const JOBS_SHOWN_PER_NODE: usize = 3;

pub struct Overview<'a> {
    pub caps: Caps<'a>,
    pub jobs: &'a Jobs,
    pub attempts: &'a Attempts,
    pub outbound: &'a Outbound,
    pub demand: &'a Demand,
    pub drains: &'a Drains,
    pub peers: &'a Peers,
    pub ownership: &'a Ownership,
}

impl Overview<'_> {
    pub fn status(&self, caller: &Caller) -> RegionStatus {
        let Caps { env, capacity, leases, queue, .. } = self.caps;
        let calendar_time = env.clock.calendar(env.now);
        let timezone = env.spec().timezone;
        RegionStatus {
            name: env.name.clone(),
            local_time: calendar_time.utc().with_timezone(&timezone).format("%a %H:%M").to_string(),
            timezone,
            as_of: env.now,
            calendar_time,
            pending: queue.ids().len(),
            running: self.attempts.ids().len(),
            departures: self.departures(caller),
            clusters: env.clusters().map(|cluster| cluster_status(env, capacity, leases, cluster)).collect(),
            forecast: self.demand.coming_load(env).to_vec(),
            teams: self.teams(),
            drained: self.drains.places().take(ITEMS_SHOWN).cloned().collect(),
            lost: self.ownership.own().lost.iter().cloned().collect(),
            is_recovering: self.ownership.is_recovering(),
            awaits: sync_acks::awaited(env, self.ownership, self.peers, capacity),
            store: None,
            busy_nodes: matches!(caller, Caller::Operator(_)).then(|| self.busy_nodes()),
        }
    }

    fn busy_nodes(&self) -> BTreeMap<NodeName, Vec<JobId>> {
        let region = self.caps.env.name.as_str();
        let mut nodes = BTreeMap::new();
        for id in self.attempts.ids() {
            let Some(attempt) = self.jobs[id].progress.live() else { continue };
            for node in attempt.placement.iter().flat_map(|it| it.slots.iter()).map(|slot| &slot.node) {
                let (_, jobs) = nodes.entry(node).or_insert((&attempt.cluster, Vec::new()));
                if jobs.len() < JOBS_SHOWN_PER_NODE {
                    jobs.push(id.clone());
                }
            }
        }
        let drained: BTreeSet<_> = self.drains.places().map(NodeName::as_str).collect();
        let mut busy: Vec<_> = nodes.into_iter().collect();
        busy.sort_by_key(|(node, (cluster, _))| {
            ![node.as_str(), cluster.as_str(), region].iter().any(|place| drained.contains(place))
        });
        busy.into_iter().take(ITEMS_SHOWN).map(|(node, (_, jobs))| (node.clone(), jobs)).collect()
    }

    fn departures(&self, caller: &Caller) -> Vec<Departure> {
        let leaving = self.outbound.iter().filter(|(_, moving)| *moving.to() != self.caps.env.name);
        let departures = leaving.map(|(id, moving)| Departure {
            job: caller.may_see(&self.jobs[id].owner).then(|| id.clone()),
            to: moving.to().clone(),
            gpus: self.jobs[id].shape().total_gpus(),
            bytes_copied: moving.bytes_copied(),
        });
        departures.take(ITEMS_SHOWN).collect()
    }

    fn teams(&self) -> Vec<TeamStatus> {
        let Caps { env, capacity, queue, .. } = self.caps;
        let used_by = |team: &TeamName| {
            let in_use = capacity.usage().in_use().filter(|(owner, _)| owner.account.team == *team);
            in_use.map(|(_, amount)| Gpus::from_milli(amount.gpus as u64)).sum()
        };
        let snapshot = FairShareSnapshot::new(env, capacity, queue, self.peers);
        snapshot
            .shares()
            .map(|(team, gpus_share)| TeamStatus { team: team.clone(), gpus_used: used_by(team), gpus_share })
            .collect()
    }
}

pub fn cluster_status(env: &Env, capacity: &Capacity, leases: &Leases, cluster: ClusterId) -> ClusterStatus {
    let spec = env.cluster(cluster);
    let leases = &leases[cluster];
    let ready = || capacity.table(cluster).ready_nodes();
    let gpus_ready: Gpus = ready().map(|(_, node)| Gpus::whole(node.gpus() as u64)).sum();
    let free: Gpus = ready().map(|(_, node)| node.now.free_gpus()).sum();
    let busy = ready().filter_map(|(node, _)| {
        match capacity.link(cluster).mirrored(&FactKey::Busy(node.clone()))? {
            ClusterFact::Busy { gpus, .. } => Some(gpus.milli()),
            _ => None,
        }
    });
    let hardware = || {
        ready().filter_map(|(node, _)| match capacity.node_state(cluster, node)? {
            NodeState::Ready(hardware) => Some((node, hardware)),
            _ => None,
        })
    };
    let faults = hardware().flat_map(|(node, Hardware { faults, .. })| {
        faults.iter().map(|fault| FaultStatus { node: node.clone(), gpu: fault.gpu, why: fault.why.clone() })
    });
    let mut unenforced = BTreeMap::new();
    for limit in hardware().flat_map(|(_, hardware)| &hardware.unenforced) {
        *unenforced.entry(*limit).or_default() += 1;
    }
    let unhealthy = capacity.unhealthy_nodes(cluster).map(|(node, why)| (node.clone(), why.clone()));
    ClusterStatus {
        gpus_busy: busy.reduce(|sum, milli| sum + milli).map(Gpus::from_milli),
        faults: faults.take(ITEMS_SHOWN).collect(),
        unhealthy: unhealthy.take(ITEMS_SHOWN).collect(),
        unenforced,
        name: spec.name.clone(),
        purchase: spec.purchase,
        gpu_model: spec.gpu_model.clone(),
        nodes_ready: ready().count(),
        nodes_max: spec.nodes,
        nodes_offered: env.is_rented(cluster).then(|| leases.limit(env.now)),
        refusal: leases.shortage(env.now).map(|shortage| shortage.why),
        gpus_ready,
        gpus_used: Gpus::from_milli(gpus_ready.milli() - free.milli()),
        usd_per_gpu_hour: leases.market().usd_per_gpu_hour(),
        leases: leases.nodes().take(ITEMS_SHOWN).cloned().collect(),
    }
}

pub fn plan_status(caps: Caps, plan: &PlanState, caller: &Caller, with_hours: bool) -> RegionPlan {
    let Caps { env, queue, .. } = caps;
    let outlook = plan.outlook(env);
    let hours = outlook.map_or(&[][..], |(_, hours)| hours);
    let is_visible =
        |id: &JobId| queue.get(id).is_some_and(|entry| caller.may_see_team(&entry.request.account.team));
    let bookings = plan.bookings(env).filter(|(id, _)| is_visible(id)).map(|(id, booking)| {
        let reason = Reason::new(plan.reported_at(), &Note::Booked(booking.clone()));
        api::Event { region: env.name.clone(), job: Some(id.clone()), reason }
    });
    RegionPlan {
        region: env.name.clone(),
        timezone: env.spec().timezone,
        mode: plan.mode(env),
        planned_at: outlook.map(|(at, _)| *at),
        marginal_usd_per_gpu_hour: hours.iter().map(|hour| hour.marginal_usd_per_gpu_hour).collect(),
        hours: if with_hours { hours.to_vec() } else { Vec::new() },
        bookings: bookings.take(BOOKINGS_SHOWN).collect(),
        spent_since: env.policy.renting.cap_period.around(env.now).start,
        spend: spend_status(caps, caller),
    }
}

/// This region's spend: the fleet's row, and one for each visible team that has a cap or has spent anything.
fn spend_status(caps: Caps, caller: &Caller) -> Vec<SpendStatus> {
    let sums = caps.own_spending(None);
    let status = |team: Option<&TeamName>| SpendStatus {
        team: team.cloned(),
        spent_usd: sums.spent.of(team),
        committed_usd: sums.committed.of(team),
        cap_usd: caps.cap_on(team),
    };
    let teams = caps.env.policy.teams.iter().map(|team| &team.name).filter(|team| caller.may_see_team(team));
    let of_teams = teams
        .map(|team| status(Some(team)))
        .filter(|row| row.cap_usd.is_some() || row.spent_usd + row.committed_usd > 0.0);
    std::iter::once(status(None)).chain(of_teams).collect()
}
