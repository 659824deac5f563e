//! Weighted dominant-resource shares by team, project and user, with their guarantees and limits.
//!
//! A [`Standings`] is made afresh for each ranking. It starts from the books, and each job that is
//! given a turn is added to the shares as if it had started. Not so to the quotas, or one that
//! cannot start would keep out those that can: they are checked again at each commit.

use std::collections::BTreeMap;

use sunward_domain::reason::WhyPending;
use sunward_domain::{
    Account, Class, Gpus, Policy, ProjectName, RegionName, SchedulingRequest, TeamName, Topology, topology,
};
use sunward_protocol::agent::Within;

use super::Region;
use super::pool::Pool;
use crate::allocation::{AllocationState, amount_of};

/// Forgives the rounding of a share.
const HAIR: f64 = 1e-6;

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Group {
    Team(TeamName),
    Project(TeamName, Option<ProjectName>),
    User(Account),
    Class(Class),
}

/// Amounts are in thousandths of a GPU. CPUs and memory count as the GPUs that they come with.
#[derive(Default)]
struct Tally {
    weight: f64,
    limit: Option<f64>,
    guarantee: f64,
    /// In the whole fleet.
    used: [f64; 3],
    average: [f64; 3],
    /// On this region's paid-for nodes.
    used_here: [f64; 3],
    /// GPUs that are really taken, or being rented, which is what quotas go by: in the whole fleet,
    /// and here by work that cannot be preempted.
    taken: f64,
    firm_here: f64,
    /// The part of `used` that is turns with no right to reclaim. They do not spoil a later job's right.
    unassured: [f64; 3],
    /// What a team may take back by preemption, here and in the whole fleet.
    share_here: f64,
    share: f64,
    is_active_here: bool,
}

/// The tallies that one job counts toward: its team's, its project's, its user's and its class's.
#[derive(Clone, Copy)]
pub(super) struct Seat([usize; 4]);

/// What a job may do with its turn.
pub(super) struct Allowance {
    pub most_nodes: u16,
    pub within: Within,
    /// Why it may not use paid-for nodes.
    pub bar: Option<WhyPending>,
}

pub(super) struct Standings<'a> {
    policy: &'a Policy,
    region: &'a RegionName,
    pools: &'a [Pool],
    /// GPUs for each unit of each resource.
    rates: [f64; 3],
    capacity: f64,
    groups: BTreeMap<Group, usize>,
    tallies: Vec<Tally>,
}

fn add(sum: &mut [f64; 3], amount: [f64; 3]) {
    sum.iter_mut().zip(amount).for_each(|(sum, amount)| *sum += amount);
}

fn gpus(milli: f64) -> Gpus {
    Gpus::from_milli(milli.max(0.0).round() as u64)
}

impl<'a> Standings<'a> {
    /// `waiting` are the accounts that have jobs in the queue.
    pub fn new<'b>(region: &'a Region, waiting: impl Iterator<Item = (&'b Account, Class)>) -> Self {
        let (policy, capacity) =
            (&*region.policy, region.pools.iter().map(|pool| pool.paid_gpus.milli() as f64).sum());
        let mut this = Self {
            policy,
            region: &region.name,
            pools: &region.pools,
            rates: region.rates,
            capacity,
            groups: BTreeMap::new(),
            tallies: Vec::new(),
        };
        for (heading, (sum, _)) in &region.books.totals {
            let seat = this.seat(&heading.payer.account, heading.payer.class);
            let sum = if heading.state == AllocationState::Leaving { &[0; 3] } else { sum };
            this.count(seat, sum.map(|amount| amount as f64), heading.is_paid_for);
            this.take(seat, sum[0] as f64, heading.is_paid_for && heading.payer.is_non_preemptible);
            this.tallies[seat.0[0]].is_active_here = true;
        }
        let own = region
            .books
            .averages
            .iter()
            .map(|((account, class), average)| (account, *class, [0.0; 3], *average));
        for (account, class, now, average) in
            own.chain(region.usage_elsewhere().map(|row| (&row.account, row.class, row.now, row.average)))
        {
            let seat = this.seat(account, class);
            this.count(seat, now, false);
            this.take(seat, now[0], false);
            seat.0.iter().for_each(|index| add(&mut this.tallies[*index].average, average));
        }
        for (account, class) in waiting {
            let seat = this.seat(account, class);
            this.tallies[seat.0[0]].is_active_here = true;
        }
        this.divide(region.topology.regions.iter().map(|region| region.paid_gpus().milli() as f64).sum());
        this
    }

    pub fn seat(&mut self, account: &Account, class: Class) -> Seat {
        let team = || account.team.clone();
        let groups = [
            Group::Team(team()),
            Group::Project(team(), account.project.clone()),
            Group::User(account.clone()),
            Group::Class(class),
        ];
        Seat(groups.map(|group| self.index(group)))
    }

    fn index(&mut self, group: Group) -> usize {
        if let Some(index) = self.groups.get(&group) {
            return *index;
        }
        let (weight, limit, guarantee) = match &group {
            Group::Team(name) => self
                .policy
                .team(name)
                .map_or((None, None, None), |team| (Some(team.weight), team.limit, Some(&team.guarantee))),
            Group::Project(team, project) => (
                self.policy.team(team).and_then(|team| team.projects.get(project.as_ref()?).copied()),
                None,
                None,
            ),
            Group::User(account) => (
                self.policy
                    .team(&account.team)
                    .and_then(|team| team.user_weights.get(&account.user).copied()),
                None,
                None,
            ),
            Group::Class(class) => (
                None,
                self.policy.class(*class).limit,
                self.policy.classes.get(class).map(|class| &class.guarantee),
            ),
        };
        let milli = |gpus: &Gpus| gpus.milli() as f64;
        let guarantee = guarantee.and_then(|by_region| by_region.get(self.region)).map_or(0.0, milli);
        self.tallies.push(Tally {
            weight: weight.unwrap_or(1.0),
            limit: limit.as_ref().map(milli),
            guarantee,
            ..Tally::default()
        });
        *self.groups.entry(group).or_insert(self.tallies.len() - 1)
    }

    fn teams(&self) -> impl Iterator<Item = (&TeamName, usize)> {
        self.groups.iter().filter_map(
            |(group, index)| if let Group::Team(team) = group { Some((team, *index)) } else { None },
        )
    }

    /// Each active team has its guarantee, and of the rest a part by weight. An idle team's is lent.
    fn divide(&mut self, fleet_capacity: f64) {
        let teams: Vec<_> = self.teams().map(|(_, index)| index).collect();
        let here = || teams.iter().map(|index| &self.tallies[*index]).filter(|team| team.is_active_here);
        let (guaranteed, weight_here): (f64, f64) =
            (here().map(|team| team.guarantee).sum(), here().map(|team| team.weight).sum());
        let anywhere = teams
            .iter()
            .map(|index| &self.tallies[*index])
            .filter(|team| team.is_active_here || team.used[0] > 0.0);
        let weight: f64 = anywhere.map(|team| team.weight).sum();
        let reclaims = self.policy.queue.reclaim_shares;
        let part = |own: f64, all: f64| if reclaims && own > 0.0 && all > 0.0 { own / all } else { 0.0 };
        for team in teams {
            let team = &mut self.tallies[team];
            if team.is_active_here {
                team.share_here =
                    team.guarantee + (self.capacity - guaranteed).max(0.0) * part(team.weight, weight_here);
                team.share = team.share_here.max(fleet_capacity * part(team.weight, weight));
            }
        }
    }

    fn count(&mut self, seat: Seat, amount: [f64; 3], is_here: bool) {
        for tally in seat.0 {
            add(&mut self.tallies[tally].used, amount);
            add(&mut self.tallies[tally].used_here, if is_here { amount } else { [0.0; 3] });
        }
    }

    pub fn take(&mut self, seat: Seat, milli_gpus: f64, is_firm_here: bool) {
        for tally in seat.0 {
            self.tallies[tally].taken += milli_gpus;
            self.tallies[tally].firm_here += if is_firm_here { milli_gpus } else { 0.0 };
        }
    }

    fn dominant(&self, amount: [f64; 3]) -> f64 {
        amount.iter().zip(self.rates).map(|(amount, rate)| amount * rate).fold(0.0, f64::max)
    }

    /// The lower, the sooner: teams short of their share, then by what each level has used for its weight.
    pub fn order(&self, seat: Seat) -> (bool, [f64; 3]) {
        let state = |level: usize| {
            let tally = &self.tallies[seat.0[level]];
            let beyond_share = (self.dominant(tally.used_here) - tally.share_here)
                .max(self.dominant(tally.used) - tally.share);
            if tally.weight > 0.0 {
                (self.dominant(tally.average) + beyond_share.max(0.0)) / tally.weight
            } else {
                f64::INFINITY
            }
        };
        (self.within(seat, [1.0, 0.0, 0.0]) == Within::Nothing, std::array::from_fn(state))
    }

    /// Where the team would stand with `amount` more.
    fn within(&self, seat: Seat, amount: [f64; 3]) -> Within {
        let team = &self.tallies[seat.0[0]];
        let with =
            |used: [f64; 3]| self.dominant(std::array::from_fn(|kind| used[kind] + amount[kind])) - HAIR;
        if team.guarantee > 0.0 && with(team.used_here) <= team.guarantee {
            Within::Guarantee
        } else if team.share_here > 0.0
            && with(team.used_here) <= team.share_here
            && with(team.used) <= team.share
        {
            Within::Share
        } else {
            Within::Nothing
        }
    }

    /// Gives the job its turn, unless that would pass a limit. One that `is_counted` runs somewhere already.
    pub fn admit(
        &mut self,
        seat: Seat,
        request: &SchedulingRequest,
        is_counted: bool,
    ) -> Result<Allowance, WhyPending> {
        let (shape, asked) = (request.needs.shape, request.needs.shape.total_gpus());
        let mut most_nodes = request.most_nodes;
        for (level, tally) in [0, 3].map(|level| (level, &self.tallies[seat.0[level]])) {
            let Some(limit) = tally.limit.filter(|_| !is_counted && asked.milli() > 0) else { continue };
            most_nodes = most_nodes.min(((limit - tally.taken) / shape.gpus.milli() as f64) as u16);
            if most_nodes < shape.nodes {
                let holder = if level == 0 {
                    format!("team {}", request.account.team)
                } else {
                    format!("class {}", request.class)
                };
                return Err(WhyPending::OverLimit {
                    holder,
                    asked,
                    used: gpus(tally.taken),
                    limit: gpus(limit),
                });
            }
        }
        if !self
            .pools
            .iter()
            .any(|pool| pool.spec.is_shared_out() && request.needs.check_cluster(&pool.spec).is_ok())
        {
            return Ok(Allowance { most_nodes, within: Within::Nothing, bar: None });
        }
        let mut bar = None;
        if let Some(left) = self.firm_room(seat).filter(|_| request.is_non_preemptible && asked.milli() > 0) {
            most_nodes = most_nodes.min((left / shape.gpus.milli() as f64) as u16).max(shape.nodes);
            bar =
                (left < asked.milli() as f64).then_some(WhyPending::CannotBorrow { asked, left: gpus(left) });
        }
        if bar.is_some() {
            return Ok(Allowance { most_nodes, within: Within::Nothing, bar });
        }
        let amount = amount_of(shape).map(|amount| amount as f64 * f64::from(shape.nodes));
        let unassured = self.tallies[seat.0[0]].unassured;
        let within = self.within(seat, std::array::from_fn(|kind| amount[kind] - unassured[kind]));
        if within == Within::Nothing {
            add(&mut self.tallies[seat.0[0]].unassured, amount);
        }
        self.count(seat, amount, true);
        Ok(Allowance { most_nodes, within, bar })
    }

    /// What work that cannot be preempted may still take: its own guarantee, and what is nobody's.
    /// `None` if nothing here is guaranteed.
    fn firm_room(&self, seat: Seat) -> Option<f64> {
        let promised = |by_region: &BTreeMap<RegionName, Gpus>| {
            by_region.get(self.region).map_or(0.0, |gpus| gpus.milli() as f64)
        };
        let to_teams: f64 = self.policy.teams.iter().map(|team| promised(&team.guarantee)).sum();
        let to_classes: f64 = self.policy.classes.values().map(|class| promised(&class.guarantee)).sum();
        let room = |(level, promised): (usize, f64)| {
            let peers = self
                .groups
                .iter()
                .filter(|(group, _)| matches!((group, level), (Group::Team(_), 0) | (Group::Class(_), 3)));
            let taken: f64 = peers
                .map(|(_, index)| &self.tallies[*index])
                .map(|peer| (peer.firm_here - peer.guarantee).max(0.0))
                .sum();
            let own = &self.tallies[seat.0[level]];
            (own.guarantee - own.firm_here).max(0.0) + (self.capacity - promised - taken).max(0.0)
        };
        [(0, to_teams), (3, to_classes)]
            .into_iter()
            .filter(|(_, promised)| *promised > 0.0)
            .map(room)
            .reduce(f64::min)
    }

    /// Call it before any job is admitted.
    pub fn surplus(&self) -> BTreeMap<TeamName, Gpus> {
        let over = |index: usize| {
            gpus(self.dominant(self.tallies[index].used_here) - self.tallies[index].share_here)
        };
        self.teams()
            .map(|(team, index)| (team.clone(), over(index)))
            .filter(|(_, over)| over.milli() > 0)
            .collect()
    }

    pub fn shares(&self) -> impl Iterator<Item = (&TeamName, Gpus)> {
        let active = self.teams().filter(|(_, index)| self.tallies[*index].is_active_here);
        active.map(|(team, index)| (team, gpus(self.tallies[index].share_here)))
    }
}

/// How many GPUs come with a unit of each resource, on the paid-for clusters that state it.
pub(super) fn exchange_rates(topology: &Topology) -> [f64; 3] {
    let rate = |per_node: fn(&topology::Cluster) -> Option<u64>| {
        let paid = topology.clusters().map(|(_, cluster)| cluster).filter(|cluster| cluster.is_shared_out());
        let amounts = paid.filter_map(|cluster| {
            Some(
                [u64::from(cluster.gpus_per_node) * 1000, per_node(cluster)?]
                    .map(|amount| amount as f64 * f64::from(cluster.nodes)),
            )
        });
        let [gpus, units] = amounts.fold([0.0; 2], |sum, amount| [sum[0] + amount[0], sum[1] + amount[1]]);
        if units > 0.0 { gpus / units } else { 0.0 }
    };
    [
        1.0,
        rate(|cluster| Some(cluster.cpus_per_node?.milli())),
        rate(|cluster| Some(cluster.memory_per_node?.0)),
    ]
}
