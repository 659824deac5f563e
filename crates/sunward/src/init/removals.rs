//! Refuses a topology that takes a node, a cluster or a region away from a running fleet that still uses it.
//!
//! A removal revokes logins, so what runs there can afterwards be neither seen nor stopped.

use std::collections::BTreeSet;

use anyhow::{Context, bail};
use sunward_client::{Client, Error, read_client_file};
use sunward_domain::topology::{Cluster, Region};
use sunward_domain::{JobId, NodeName, RegionName, Topology};
use sunward_formats::document;
use sunward_protocol::api::{Fleet, ListRequest, RegionStatus};
use sunward_runtime::AgentConfig;

use super::FleetSpec;

const NAMES_SHOWN: usize = 10;
/// The start of the name of an operator's client file.
const OPERATOR_FILE: &str = "_admin.";

/// What a new topology takes away from a region of the previous one.
enum Removal<'a> {
    Region,
    /// The cluster is gone, or has changed between rented and paid for.
    RentedCluster(&'a Cluster),
    Nodes(&'a Cluster, Vec<NodeName>),
    /// The store that holds the log which the region shares with its standby.
    SharedStore,
}

fn removals<'a>(old: &'a Region, topology: &Topology) -> Vec<Removal<'a>> {
    let Some(new) = topology.region(&old.name) else { return vec![Removal::Region] };
    let of_cluster = |cluster: &'a Cluster| {
        let kept = new.clusters.iter().find(|kept| kept.name == cluster.name);
        if cluster.purchase.is_rented() {
            return kept
                .is_none_or(|kept| !kept.purchase.is_rented())
                .then_some(Removal::RentedCluster(cluster));
        }
        let kept: BTreeSet<_> = kept.into_iter().flat_map(Cluster::fixed_nodes).collect();
        let nodes: Vec<_> = cluster.fixed_nodes().into_iter().filter(|node| !kept.contains(node)).collect();
        (!nodes.is_empty()).then_some(Removal::Nodes(cluster, nodes))
    };
    let store = (old.standby.is_some() && old.store != new.store).then_some(Removal::SharedStore);
    old.clusters.iter().filter_map(of_cluster).chain(store).collect()
}

/// Compares the topology with that of the last run, and asks the fleet about whatever has been removed.
pub(super) fn check(spec: &FleetSpec) -> anyhow::Result<()> {
    let file = spec.site("global").join(AgentConfig::TOPOLOGY);
    if !file.exists() {
        return Ok(());
    }
    let previous: Topology = document::load(&file, document::from_toml)
        .context("cannot tell what the topology removes; to go ahead anyway, give --force")?;
    let removed: Vec<_> = (previous.regions.iter())
        .flat_map(|region| removals(region, &spec.topology.value).into_iter().map(|it| (&region.name, it)))
        .collect();
    let Some((first, _)) = removed.first() else { return Ok(()) };
    let others = previous.regions.iter().map(|region| &region.name).filter(|name| name != first);
    let problems = crate::block_on(async {
        let Some(running) = RunningFleet::find(spec, std::iter::once(*first).chain(others)).await? else {
            note!(
                "warning: no region's NATS server answers, so the fleet is taken not to be running, and what was removed is not checked for jobs or leases."
            );
            return Ok(Vec::new());
        };
        let mut problems = Vec::new();
        for (region, removal) in &removed {
            problems.extend(running.problems(region, removal).await?);
        }
        Ok::<_, Error>(problems)
    });
    let problems = problems.unwrap_or_else(|error| {
        vec![format!("the fleet cannot be asked whether what is removed is in use: {error}; try again")]
    });
    if !problems.is_empty() {
        bail!(
            "the topology removes what may still be in use, so nothing was written:\n  {}\nTo go ahead anyway, give --force.",
            problems.join("\n  ")
        );
    }
    Ok(())
}

/// An operator's connection to the fleet, and the fleet's status.
struct RunningFleet {
    client: Client,
    status: Fleet,
}

impl RunningFleet {
    /// Asks through the first region that answers. Returns `None` if no region's NATS server is there at all.
    async fn find(
        spec: &FleetSpec,
        regions: impl Iterator<Item = &RegionName>,
    ) -> Result<Option<Self>, Error> {
        let mut failure = None;
        for region in regions {
            let entries = std::fs::read_dir(spec.clients_of(region)).into_iter().flatten().flatten();
            let mut files =
                entries.filter(|file| file.file_name().to_string_lossy().starts_with(OPERATOR_FILE));
            let Some(file) = files.find_map(|file| read_client_file(&file.path()).ok()) else { continue };
            match Client::connect_once(&file).await.map(Client::without_retries) {
                Ok(client) => match client.fleet().await {
                    Ok(status) => return Ok(Some(Self { client, status })),
                    Err(error) => failure = Some(error),
                },
                Err(Error::Connect { .. }) => {}
                Err(error) => failure = Some(error),
            }
        }
        failure.map_or(Ok(None), Err)
    }

    async fn problems(&self, region: &RegionName, removal: &Removal<'_>) -> Result<Vec<String>, Error> {
        let regions = &self.status.regions;
        let Some(status) = regions.iter().find(|status| status.name == *region && !status.is_recovering)
        else {
            let is_unknown =
                regions.iter().all(|it| it.name != *region) && !self.status.unreachable.contains(region);
            if is_unknown || regions.iter().all(|status| status.lost.contains(region)) {
                return Ok(Vec::new());
            }
            return Ok(vec![format!(
                "`region {region}` cannot be asked what it runs; start it, or if it is gone for good, run `sunward declare-lost {region}`"
            )]);
        };
        Ok(match removal {
            Removal::Nodes(cluster, nodes) => busy_nodes_among(status, cluster, nodes),
            Removal::RentedCluster(cluster) => leases(status)
                .filter(|(name, _)| *name == cluster.name.as_str())
                .map(|(_, problem)| problem)
                .collect(),
            Removal::Region => {
                let jobs = self.jobs_of(region).await?;
                let problem = (!jobs.is_empty() || status.running > 0).then(|| format!(
                    "`region {region}` runs {} jobs, and is the home or the holder of these unfinished ones: {}; run `sunward drain {region}`, and let them end or cancel them",
                    status.running,
                    some_of(&jobs)
                ));
                problem.into_iter().chain(leases(status).map(|(_, problem)| problem)).collect()
            }
            Removal::SharedStore => vec![format!(
                "`region {region}: store` holds the log that the region shares with its standby; first remove `standby` and deliver that change, then change `store`"
            )],
        })
    }

    /// The unfinished jobs that were submitted to `region`, or that it holds.
    async fn jobs_of(&self, region: &RegionName) -> Result<Vec<JobId>, Error> {
        let mut jobs = Vec::new();
        for home in &self.status.regions {
            let mut request = ListRequest { home: Some(home.name.clone()), ..ListRequest::default() };
            loop {
                let page = self.client.list_page(&request).await?;
                let concerned =
                    page.jobs.into_iter().filter(|job| [&job.id.home, &job.region].contains(&region));
                jobs.extend(concerned.map(|job| job.id));
                request.cursor = page.cursor;
                if request.cursor.is_none() {
                    break;
                }
            }
        }
        Ok(jobs)
    }
}

/// Describes each of `nodes` that runs a job, and those of which the status cannot tell.
fn busy_nodes_among(status: &RegionStatus, cluster: &Cluster, nodes: &[NodeName]) -> Vec<String> {
    let is_drained = |node: &NodeName| may_be_drained(status, cluster, node);
    let describe = |(node, jobs): (&NodeName, &Vec<JobId>)| {
        let mend = if is_drained(node) {
            format!("wait for that to end, or run `sunward drain --force {node}`")
        } else {
            format!("run `sunward drain {node}`, and wait until it is empty")
        };
        format!("`cluster {}: nodes` loses {node}, which runs {}; {mend}", cluster.name, some_of(jobs))
    };
    let busy = || status.busy_nodes.iter().flatten();
    let mut problems: Vec<_> = busy().filter(|(node, _)| nodes.contains(node)).map(describe).collect();
    let is_complete = status.running == 0 || (1..RegionStatus::MAX_LISTED).contains(&busy().count());
    // The drained nodes are chosen first, so a list with a node that is not drained has all that are.
    let has_every_drained = status.drained.len() < RegionStatus::MAX_LISTED
        && busy().any(|(node, _)| !may_be_drained(status, cluster, node));
    let unknown: Vec<_> =
        nodes.iter().filter(|node| !(is_complete || has_every_drained && is_drained(node))).collect();
    if problems.is_empty() && !unknown.is_empty() {
        problems.push(format!(
            "`cluster {}: nodes` loses {}, and {} does not say whether jobs run there; run `sunward drain` on each, and wait until it is empty",
            cluster.name,
            some_of(&unknown),
            status.name
        ));
    }
    problems
}

/// Whether a node may be drained. The status does not name a node's cluster, so one that is not of `cluster` may
/// belong to any other.
fn may_be_drained(status: &RegionStatus, cluster: &Cluster, node: &NodeName) -> bool {
    let is_own = cluster.fixed_nodes().contains(node);
    let clusters = status.clusters.iter().filter(|other| (other.name == cluster.name) == is_own);
    let mut places = clusters.map(|it| it.name.as_str()).chain([node.as_str(), status.name.as_str()]);
    places.any(|name| status.drained.iter().any(|place| place.as_str() == name))
}

/// The name of each of the region's clusters that has leases, with a description of them.
fn leases(status: &RegionStatus) -> impl Iterator<Item = (&str, String)> {
    status.clusters.iter().filter(|cluster| !cluster.leases.is_empty()).map(|cluster| {
        let busy = status.busy_nodes.iter().flatten().filter(|(node, _)| cluster.leases.contains(node));
        let jobs: Vec<_> = busy.flat_map(|(_, jobs)| jobs).collect();
        let work = if jobs.is_empty() { String::new() } else { format!(" for {}", some_of(&jobs)) };
        let problem = format!(
            "`cluster {0}` still rents {1}{work}; run `sunward drain {0}`, and wait until `sunward fleet` shows no lease",
            cluster.name,
            some_of(&cluster.leases)
        );
        (cluster.name.as_str(), problem)
    })
}

fn some_of(names: &[impl ToString]) -> String {
    let shown: Vec<_> = names.iter().take(NAMES_SHOWN).map(ToString::to_string).collect();
    match names.len() - shown.len() {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    /// The problems with removing `a-149` from a region that runs 120 jobs.
    fn problems(busy_nodes: Value, drained: &[&str]) -> String {
        let topology: Topology = document::from_toml(
            "[[region]]\nname = 'r'\ntimezone = 'UTC'
            cluster = [{ name = 'a', purchase = 'owned', gpu_model = 'H100', gpus_per_node = 8, nodes = 150 }]",
        )
        .unwrap();
        let time = "2027-01-01T00:00:00Z";
        let status = json!({
            "name": "r", "local_time": "", "timezone": "UTC", "as_of": time, "calendar_time": time, "pending": 0,
            "running": 120, "departures": [], "clusters": [], "forecast": [], "teams": [], "drained": drained,
            "lost": [], "is_recovering": false, "awaits": [], "busy_nodes": busy_nodes,
        });
        let cluster = &topology.regions[0].clusters[0];
        busy_nodes_among(&serde_json::from_value(status).unwrap(), cluster, &["a-149".parse().unwrap()])
            .concat()
    }

    #[test]
    fn a_node_that_a_status_may_have_left_out_is_not_taken_for_empty() {
        let cut_short = || (0..100).map(|index| (format!("a-{index}"), json!(["r-1"]))).collect::<Value>();

        assert!(problems(cut_short(), &[]).contains("does not say"));
        assert!(problems(cut_short(), &["r"]).contains("does not say"));
        assert!(problems(Value::Null, &["a-149"]).contains("does not say"));
        assert_eq!(problems(cut_short(), &["a-149"]), "");
    }
}
