//! Weighted dominant-resource fair share between teams, projects and users, with guarantees and limits.
//!
//! Each ranking makes a new [`FairShareSnapshot`] from the present usage. A job that is admitted to the head
//! (the ranked front of the queue) counts towards the shares as if it had started. It does not count towards
//! the quotas, or a job that cannot start would keep out those that can. The quotas are checked again when a
//! proposal is committed.
//!
//! Amounts are in thousandths of a GPU. CPUs and memory count as the GPUs that they come with on the fleet's
//! nodes.

use std::collections::BTreeMap;
use std::fmt::Display;

use sunward_domain::reason::WhyPending;
use sunward_domain::{Account, Class, Gpus, ProjectName, RegionName, Resources, SchedulingRequest, TeamName};
use sunward_protocol::agent::Within;

use crate::allocation::AllocationState;
use crate::region::env::Env;
use crate::region::state::{Capacity, Peers, Queue};

/// The tolerance for rounding when usage is compared with a share.
const EPSILON: f64 = 1e-6;

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Group {
    Team(TeamName),
    Project(TeamName, Option<ProjectName>),
    User(Account),
    Class(Class),
}

/// One group's entitlement and usage. "Here" means on this region's GPUs that count towards fair share: those
/// that are neither rented nor MIG slices.
#[derive(Default)]
struct GroupShare {
    weight: f64,
    limit: Option<f64>,
    guarantee: f64,
    /// The usage in the whole fleet, with the jobs admitted so far.
    used: Resources<f64>,
    used_here: Resources<f64>,
    /// The moving average of usage in the whole fleet.
    average: Resources<f64>,
    /// The GPUs that are allocated or being rented in the whole fleet. Limits are checked against this.
    allocated: f64,
    non_preemptible_here: f64,
    /// The part of `used` that belongs to jobs admitted beyond the share. It is left out when a later job is
    /// tested against the share, so that a large job which cannot start does not cost a small one its right
    /// to preempt.
    admitted_beyond_share: Resources<f64>,
    /// The usage here up to which a team may preempt others.
    share_here: f64,
    /// The usage in the whole fleet up to which a team may preempt others.
    share: f64,
    is_active_here: bool,
}

/// The indices of the four groups that one job counts towards.
#[derive(Clone, Copy)]
pub struct SharePath {
    team: usize,
    project: usize,
    user: usize,
    class: usize,
}

impl SharePath {
    fn groups(self) -> [usize; 4] {
        [self.team, self.project, self.user, self.class]
    }
}

/// The sort key of an account under fair share. The lower goes first.
#[derive(PartialEq, PartialOrd)]
pub struct ShareOrder {
    is_team_over_share: bool,
    /// The team's usage divided by its weight. `project` and `user` are the same ratio for the project and
    /// the user.
    team: f64,
    project: f64,
    user: f64,
}

/// What quotas and shares allow one job.
pub struct Allowance {
    pub most_nodes: u16,
    pub within: Within,
    /// Why the job may not use owned or reserved nodes. `None` if it may.
    pub paid_blocker: Option<WhyPending>,
}

pub struct FairShareSnapshot<'a> {
    env: &'a Env,
    shared_gpus: f64,
    indices: BTreeMap<Group, usize>,
    groups: Vec<GroupShare>,
}

fn to_gpus(milli: f64) -> Gpus {
    Gpus::from_milli(milli.max(0.0).round() as u64)
}

fn to_milli(gpus: Gpus) -> f64 {
    gpus.milli() as f64
}

impl<'a> FairShareSnapshot<'a> {
    pub fn new(env: &'a Env, capacity: &Capacity, queue: &Queue, peers: &Peers) -> Self {
        let mut snapshot = Self {
            env,
            shared_gpus: env.clusters().map(|cluster| to_milli(capacity.shared_gpus(cluster))).sum(),
            indices: BTreeMap::new(),
            groups: Vec::new(),
        };
        for (key, sum) in capacity.usage().totals() {
            let path = snapshot.path(&key.owner.account, key.owner.class);
            let sum = if key.state == AllocationState::Leaving { Resources::default() } else { sum.as_f64() };
            snapshot.add_usage(path, sum, key.is_shared);
            snapshot.add_allocated(path, sum.gpus, key.is_shared && key.owner.is_non_preemptible);
            snapshot.groups[path.team].is_active_here = true;
        }
        for (account, class, average) in capacity.usage().averages() {
            let path = snapshot.path(account, class);
            snapshot.add_average(path, average);
        }
        for row in peers.usage() {
            let path = snapshot.path(&row.account, row.class);
            snapshot.add_usage(path, row.now, false);
            snapshot.add_allocated(path, row.now.gpus, false);
            snapshot.add_average(path, row.average);
        }
        for (sub_queue, _) in queue.sub_queues() {
            let path = snapshot.path(&sub_queue.account, sub_queue.class);
            snapshot.groups[path.team].is_active_here = true;
        }
        snapshot.divide();
        snapshot
    }

    pub fn path(&mut self, account: &Account, class: Class) -> SharePath {
        SharePath {
            team: self.index(Group::Team(account.team.clone())),
            project: self.index(Group::Project(account.team.clone(), account.project.clone())),
            user: self.index(Group::User(account.clone())),
            class: self.index(Group::Class(class)),
        }
    }

    fn index(&mut self, group: Group) -> usize {
        if let Some(index) = self.indices.get(&group) {
            return *index;
        }
        self.groups.push(self.entitlement(&group));
        *self.indices.entry(group).or_insert(self.groups.len() - 1)
    }

    /// A group's weight, limit and guarantee under the policy, with no usage.
    fn entitlement(&self, group: &Group) -> GroupShare {
        let policy = &self.env.policy;
        let mut share = GroupShare { weight: 1.0, ..GroupShare::default() };
        match group {
            Group::Team(name) => {
                if let Some(team) = policy.team(name) {
                    share.weight = team.weight;
                    share.limit = team.limit.map(to_milli);
                    share.guarantee = self.here(&team.guarantee);
                }
            }
            Group::Project(team, project) => {
                let weight = policy.team(team).and_then(|team| team.projects.get(project.as_ref()?));
                share.weight = weight.copied().unwrap_or(1.0);
            }
            Group::User(account) => {
                let weight = policy.team(&account.team).and_then(|team| team.user_weights.get(&account.user));
                share.weight = weight.copied().unwrap_or(1.0);
            }
            Group::Class(class) => {
                share.limit = policy.class(*class).limit.map(to_milli);
                share.guarantee = policy.classes.get(class).map_or(0.0, |class| self.here(&class.guarantee));
            }
        }
        share
    }

    /// This region's part of a guarantee.
    fn here(&self, guarantee: &BTreeMap<RegionName, Gpus>) -> f64 {
        guarantee.get(&self.env.name).copied().map_or(0.0, to_milli)
    }

    fn teams(&self) -> impl Iterator<Item = (&TeamName, &GroupShare)> {
        self.indices.iter().filter_map(|(group, index)| match group {
            Group::Team(team) => Some((team, &self.groups[*index])),
            _ => None,
        })
    }

    fn classes(&self) -> impl Iterator<Item = &GroupShare> {
        let classes = self.indices.iter().filter(|(group, _)| matches!(group, Group::Class(_)));
        classes.map(|(_, index)| &self.groups[*index])
    }

    /// Sets each active team's share: its guarantee, and a part of the rest by weight. Idle teams get
    /// nothing.
    fn divide(&mut self) {
        let fleet_gpus: f64 =
            self.env.topology.regions.iter().map(|region| to_milli(region.paid_gpus())).sum();
        let teams = || self.teams().map(|(_, team)| team);
        let guaranteed: f64 = teams().filter(|team| team.is_active_here).map(|team| team.guarantee).sum();
        let weight_here: f64 = teams().filter(|team| team.is_active_here).map(|team| team.weight).sum();
        let weight: f64 =
            teams().filter(|team| team.is_active_here || team.used.gpus > 0.0).map(|team| team.weight).sum();
        let may_reclaim = self.env.policy.queue.reclaim_shares;
        let fraction =
            |own: f64, all: f64| if may_reclaim && own > 0.0 && all > 0.0 { own / all } else { 0.0 };
        // Only teams are ever active.
        for team in self.groups.iter_mut().filter(|group| group.is_active_here) {
            team.share_here = team.guarantee
                + (self.shared_gpus - guaranteed).max(0.0) * fraction(team.weight, weight_here);
            team.share = team.share_here.max(fleet_gpus * fraction(team.weight, weight));
        }
    }

    fn add_usage(&mut self, path: SharePath, amount: Resources<f64>, is_here: bool) {
        for index in path.groups() {
            self.groups[index].used += amount;
            if is_here {
                self.groups[index].used_here += amount;
            }
        }
    }

    fn add_average(&mut self, path: SharePath, average: Resources<f64>) {
        path.groups().into_iter().for_each(|index| self.groups[index].average += average);
    }

    fn add_allocated(&mut self, path: SharePath, milli_gpus: f64, is_non_preemptible_here: bool) {
        for index in path.groups() {
            self.groups[index].allocated += milli_gpus;
            if is_non_preemptible_here {
                self.groups[index].non_preemptible_here += milli_gpus;
            }
        }
    }

    /// Counts a job for which nodes are being leased towards the limits.
    pub fn count_renter(&mut self, path: SharePath, request: &SchedulingRequest) {
        self.add_allocated(path, to_milli(request.needs.shape.total_gpus()), false);
    }

    /// The largest of the three resources, each counted in GPUs.
    fn dominant(&self, amount: Resources<f64>) -> f64 {
        amount.combine(self.env.gpu_equivalents, |amount, gpus| amount * gpus).values().fold(0.0, f64::max)
    }

    pub fn order(&self, path: SharePath) -> ShareOrder {
        let weighted_usage = |index: usize| {
            let group = &self.groups[index];
            let over_here = self.dominant(group.used_here) - group.share_here;
            let over_share = over_here.max(self.dominant(group.used) - group.share).max(0.0);
            if group.weight > 0.0 {
                (self.dominant(group.average) + over_share) / group.weight
            } else {
                f64::INFINITY
            }
        };
        let smallest_job = Resources { gpus: 1.0, ..Resources::default() };
        ShareOrder {
            is_team_over_share: self.within(path, smallest_job) == Within::Nothing,
            team: weighted_usage(path.team),
            project: weighted_usage(path.project),
            user: weighted_usage(path.user),
        }
    }

    /// The entitlement that the team would stay within if it used `amount` more.
    fn within(&self, path: SharePath, amount: Resources<f64>) -> Within {
        let team = &self.groups[path.team];
        let here = self.dominant(team.used_here + amount) - EPSILON;
        let in_fleet = self.dominant(team.used + amount) - EPSILON;
        if team.guarantee > 0.0 && here <= team.guarantee {
            Within::Guarantee
        } else if team.share_here > 0.0 && here <= team.share_here && in_fleet <= team.share {
            Within::Share
        } else {
            Within::Nothing
        }
    }

    /// What quotas and fair share allow the job if it is ranked next, or the limit that it would exceed.
    pub fn allowance(
        mut self,
        request: &SchedulingRequest,
        is_running: bool,
    ) -> Result<Allowance, WhyPending> {
        let path = self.path(&request.account, request.class);
        self.admit(path, request, is_running)
    }

    /// Admits a job and counts it towards the shares, unless it would exceed a limit. A job that `is_running`
    /// somewhere is within the limits already.
    pub fn admit(
        &mut self,
        path: SharePath,
        request: &SchedulingRequest,
        is_running: bool,
    ) -> Result<Allowance, WhyPending> {
        let shape = request.needs.shape;
        let asked = shape.total_gpus();
        let most_nodes =
            if is_running { request.most_nodes } else { self.most_nodes_within_limits(path, request)? };
        let mut allowance = Allowance { most_nodes, within: Within::Nothing, paid_blocker: None };
        if !self.env.clusters_for(&request.needs).any(|cluster| self.env.cluster(cluster).is_fair_shared()) {
            return Ok(allowance);
        }
        if request.is_non_preemptible
            && asked.milli() > 0
            && let Some(left) = self.left_for_non_preemptible(path)
        {
            allowance.most_nodes = most_nodes.min((left / to_milli(shape.gpus)) as u16).max(shape.nodes);
            if left < to_milli(asked) {
                allowance.paid_blocker = Some(WhyPending::CannotBorrow { asked, left: to_gpus(left) });
                return Ok(allowance);
            }
        }
        let amount = shape.total().as_f64();
        allowance.within = self.within(path, amount - self.groups[path.team].admitted_beyond_share);
        if allowance.within == Within::Nothing {
            self.groups[path.team].admitted_beyond_share += amount;
        }
        self.add_usage(path, amount, true);
        Ok(allowance)
    }

    fn most_nodes_within_limits(
        &self,
        path: SharePath,
        request: &SchedulingRequest,
    ) -> Result<u16, WhyPending> {
        let shape = request.needs.shape;
        let mut most_nodes = request.most_nodes;
        if shape.total_gpus().milli() == 0 {
            return Ok(most_nodes);
        }
        let holders: [(usize, &str, &dyn Display); 2] =
            [(path.team, "team", &request.account.team), (path.class, "class", &request.class)];
        for (index, kind, name) in holders {
            let GroupShare { limit: Some(limit), allocated, .. } = self.groups[index] else { continue };
            most_nodes = most_nodes.min(((limit - allocated) / to_milli(shape.gpus)) as u16);
            if most_nodes < shape.nodes {
                return Err(WhyPending::OverLimit {
                    holder: format!("{kind} {name}"),
                    asked: shape.total_gpus(),
                    used: to_gpus(allocated),
                    limit: to_gpus(limit),
                });
            }
        }
        Ok(most_nodes)
    }

    /// The GPUs that non-preemptible jobs of this team and class may still take: the rest of their own
    /// guarantee, and the GPUs that are guaranteed to nobody. `None` if nothing here is guaranteed.
    fn left_for_non_preemptible(&self, path: SharePath) -> Option<f64> {
        let policy = &self.env.policy;
        let beyond_guarantee = |group: &GroupShare| (group.non_preemptible_here - group.guarantee).max(0.0);
        let left = |own: &GroupShare, guaranteed: f64, taken: f64| {
            (own.guarantee - own.non_preemptible_here).max(0.0)
                + (self.shared_gpus - guaranteed - taken).max(0.0)
        };
        let to_teams: f64 = policy.teams.iter().map(|team| self.here(&team.guarantee)).sum();
        let by_team = (to_teams > 0.0).then(|| {
            left(
                &self.groups[path.team],
                to_teams,
                self.teams().map(|(_, team)| beyond_guarantee(team)).sum(),
            )
        });
        let to_classes: f64 = policy.classes.values().map(|class| self.here(&class.guarantee)).sum();
        let by_class = (to_classes > 0.0)
            .then(|| left(&self.groups[path.class], to_classes, self.classes().map(beyond_guarantee).sum()));
        by_team.into_iter().chain(by_class).reduce(f64::min)
    }

    /// The GPUs by which each team is over its share here, counting the jobs admitted so far.
    pub fn surplus(&self) -> BTreeMap<TeamName, Gpus> {
        let over = self
            .teams()
            .map(|(name, team)| (name.clone(), to_gpus(self.dominant(team.used_here) - team.share_here)));
        over.filter(|(_, over)| over.milli() > 0).collect()
    }

    /// The share of each team that runs or waits here.
    pub fn shares(&self) -> impl Iterator<Item = (&TeamName, Gpus)> {
        self.teams()
            .filter(|(_, team)| team.is_active_here)
            .map(|(name, team)| (name, to_gpus(team.share_here)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::region::testing::*;

    #[test]
    fn active_teams_get_their_guarantee_and_split_the_rest_by_weight() {
        let env = env(
            "team = [{ name = 'a', weight = 3 }, { name = 'b', guarantee = { home = 4 } }, { name = 'idle' }]",
        );
        let mut queue = Queue::new(&env);
        queue.put(entry(&env, &of_team("a", job(&env, 1, ""))));
        queue.put(entry(&env, &of_team("b", job(&env, 2, ""))));

        let snapshot = FairShareSnapshot::new(&env, &capacity(&env), &queue, &Peers::new(&env, 1));

        let shares: Vec<_> = snapshot.shares().map(|(team, gpus)| format!("{team} {gpus}")).collect();
        assert_eq!(shares, ["a 9", "b 7"]);
    }
}
