//! A region's peers, store, secrets and providers.

use std::path::Path;

use sunward_protocol::agent::Address;

use super::login::{ping, relay_as};
use super::{Findings, LOCAL_PROVIDER, check_direct_store};
use crate::config::read_secret;
use crate::objects::StoreLocation;
use crate::provider::Remote;
use crate::region::RegionStore;
use crate::{AgentConfig, Error};

pub(super) async fn check(
    findings: &mut Findings,
    site: &AgentConfig,
    is_connected: bool,
    state: Option<&Path>,
) -> Result<(), Error> {
    let spec = site.region()?;
    if is_connected {
        let relay = relay_as(&site.agent, Address::Region(spec.name.clone())).await?;
        for peer in &site.topology.regions {
            let fix = match peer.name == spec.name {
                true => "start `sunward region` here",
                false => {
                    "start it, with this topology; if no other region answers, this site's NATS server has no link to the hub, and its log says why"
                }
            };
            ping(findings, &relay, &peer.name, fix).await;
        }
    }
    let store = match (&spec.store, state) {
        // Made here, as root, it would be closed to the region.
        (Some(place), _) if matches!(StoreLocation::of(&spec.name, place), StoreLocation::Folder(folder) if !folder.exists()) => {
            Some((place.clone(), Err(Error::Config("the region has not made its folder there".into()))))
        }
        (Some(place), _) => Some((place.clone(), RegionStore::open(spec, Path::new("")))),
        (None, state) => state
            .filter(|state| state.join("store").exists())
            .map(|state| (state.join("store").display().to_string(), RegionStore::open(spec, state))),
    };
    if let Some((place, store)) = store {
        match async { store.map_err(|error| error.to_string())?.probe().await.map_err(|error| error.to_string()) }.await {
            Ok(()) => findings.ok("store", format!("{place} can be written, read, listed and cleared")),
            Err(problem) => findings.fault("store", format!("{place}: {problem:.400}"), "see that it exists and has room, and that a bucket's credentials are in the site's file `environment`"),
        }
    }
    for peer in &site.topology.regions {
        if let Some(store) = site.topology.direct_store(&peer.name, &spec.name) {
            check_direct_store(findings, &peer.name, store).await;
        }
    }
    for name in
        site.topology.secrets.iter().filter(|secret| secret.is_in(&spec.name)).map(|secret| &secret.name)
    {
        match read_secret(&site.folder, name) {
            Ok(_) => findings.ok("secrets", format!("{name} has a value")),
            Err(problem) => findings.fault(
                "secrets",
                format!("{name}: {problem}"),
                format!(
                    "put its value in {}",
                    site.folder.join(AgentConfig::SECRETS).join(name.as_str()).display()
                ),
            ),
        }
    }
    for cluster in spec.clusters.iter().filter(|cluster| cluster.purchase.is_rented()) {
        let listing = async {
            Ok::<_, String>(match Remote::open(site, cluster).map_err(|error| error.to_string())? {
                Some(remote) => Some(remote.list().await?.len()),
                None => None,
            })
        };
        match listing.await {
            Ok(Some(nodes)) => findings.ok("providers", format!("{} lists {nodes} nodes", cluster.name)),
            Ok(None) => findings.warn(
                "providers",
                format!("{} {LOCAL_PROVIDER}", cluster.name),
                "give it a `provider` in the topology",
            ),
            Err(problem) => findings.fault(
                "providers",
                format!("{}: {problem}", cluster.name),
                "correct its `provider`, or the credentials that it uses",
            ),
        }
    }
    Ok(())
}
