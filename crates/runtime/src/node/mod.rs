//! A node's process.

mod folder;
mod rank;
mod shipper;

use std::collections::HashMap;
use std::convert::Infallible;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;

use sunward_domain::wire::{Address, Hardware};
use sunward_domain::{AttemptId, ClusterName, NodeName, Policy, RegionName};
use sunward_scheduler::node::{News, Node, Work};
use tokio::sync::watch;

use self::rank::Rank;
use crate::bus::{self, Bus};
use crate::driver::{Clock, Mailbox, Wiring};
use crate::relay::Relay;
use crate::{Error, Site, claim_folder};

pub use self::folder::NodeFolder;
pub(crate) use self::shipper::LOG_PAGE_BYTES;

pub struct NodeOptions {
    pub cluster: ClusterName,
    pub name: NodeName,
    /// Its count of GPUs is ignored.
    pub hardware: Hardware,
    /// What `CUDA_VISIBLE_DEVICES` calls each GPU or MIG slice. By default, their indexes.
    pub devices: Option<Vec<String>>,
    pub state: PathBuf,
    /// The `sunward` binary, for starting supervisors.
    pub program: PathBuf,
}

/// What every rank on this node shares.
struct Host {
    region: RegionName,
    folder: NodeFolder,
    program: PathBuf,
    devices: Vec<String>,
    policies: watch::Receiver<Arc<Policy>>,
    relay: Relay,
    mailbox: Mailbox<(AttemptId, News)>,
}

/// Runs until the process is ended, which leaves its jobs running. Call it inside an actix system.
pub async fn run_node(site: &Site, options: NodeOptions) -> Result<Infallible, Error> {
    let region = site.region()?;
    let Some(cluster) = region.clusters.iter().find(|cluster| cluster.name == options.cluster) else {
        let known: Vec<_> = region.clusters.iter().map(|cluster| cluster.name.as_str()).collect();
        return Err(Error::Config(format!(
            "{} has no cluster {}; use one of {}",
            region.name,
            options.cluster,
            known.join(", ")
        )));
    };
    let folder = NodeFolder::at(std::path::absolute(&options.state).map_err(Error::at(&options.state))?);
    let _lock = claim_folder(&options.state, &folder.lock())?;
    let stored = folder.load()?;
    let (address, clock) = (Address::Node(region.name.clone(), options.name), Clock::start());
    let bus = Bus::connect(&site.agent, &address).await?;
    // Files have a connection of their own, so that a transfer cannot hold up a heartbeat.
    let relay = Relay { nats: bus::connect(&site.agent, &address).await?, from: address.clone() };

    let devices = options
        .devices
        .unwrap_or_else(|| (0..cluster.gpus_per_node).map(|index| index.to_string()).collect());
    let hardware = Hardware { gpus: cluster.gpus_per_node.min(devices.len() as u16), ..options.hardware };
    let policies = site.follow_policy(Some(&options.state));
    let machine = Node::new(
        Address::Cluster(region.name.clone(), options.cluster),
        hardware,
        &site.policy,
        stored,
        clock.now(),
    );
    let for_the_machine = policies.clone();
    let worker = |mailbox| {
        let region = region.name.clone();
        let host = Rc::new(Host {
            region,
            folder: folder.clone(),
            program: options.program,
            devices,
            policies,
            relay,
            mailbox,
        });
        let mut ranks = HashMap::new();
        move |(attempt, work)| dispatch(&host, &mut ranks, attempt, work)
    };
    let _mailbox = Wiring {
        address,
        senders: vec![bus::own_site(&region.name)],
        bus: &bus,
        clock,
        policies: for_the_machine,
    }
    .start(machine, folder.clone(), |_| {}, worker)
    .await?;
    std::future::pending().await
}

fn dispatch(host: &Rc<Host>, ranks: &mut HashMap<AttemptId, Rc<Rank>>, attempt: AttemptId, work: Work) {
    if let Work::Prepare(order) | Work::Adopt(order) = &work {
        ranks.insert(attempt.clone(), Rank::new(host.clone(), order).into());
    }
    let rank =
        if matches!(work, Work::Remove) { ranks.remove(&attempt) } else { ranks.get(&attempt).cloned() };
    metrics::gauge!("sunward_node_attempts").set(ranks.len() as f64);
    if let Some(rank) = rank {
        rank.start(work);
    }
}
