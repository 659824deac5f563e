//! Checks a region's peers, store, secrets and providers.

use std::path::Path;

use sunward_protocol::agent::Address;

use super::login::{ping, relay_as};
use super::{Findings, LOCAL_PROVIDER, check_direct_store};
use crate::config::read_secret;
use crate::objects::StoreLocation;
use crate::provider::Remote;
use crate::region::{RegionStore, check_refuses_second_create};
use crate::relay::{Relay, calls};
use crate::{AgentConfig, Error};

pub(super) async fn check(
    findings: &mut Findings,
    config: &AgentConfig,
    is_connected: bool,
    state: Option<&Path>,
) -> Result<(), Error> {
    let spec = config.region()?;
    if is_connected {
        let relay = relay_as(&config.agent, Address::Region(spec.name.clone())).await?;
        for peer in &config.topology.regions {
            let fix = if peer.name == spec.name {
                "start `sunward region` here"
            } else {
                "start that region, with this topology; if no other region answers, this site's NATS server has no link to the hub, and its log gives the reason"
            };
            ping(findings, &relay, &peer.name, fix).await;
        }
        check_second_copy(findings, config, &relay).await?;
    }
    let store = match (&spec.store, state) {
        // Opening the store would create the folder, perhaps as root, and the region could then not use it.
        (Some(location), _) if matches!(StoreLocation::of(&spec.name, location), StoreLocation::Folder(folder) if !folder.exists()) => {
            Some((location.clone(), Err(Error::Config("the region has not made its folder there".into()))))
        }
        (Some(location), _) => Some((location.clone(), RegionStore::open(spec, Path::new("")))),
        (None, state) => state
            .filter(|state| state.join("store").exists())
            .map(|state| (state.join("store").display().to_string(), RegionStore::open(spec, state))),
    };
    if let Some((location, store)) = store {
        let probed = match store {
            Ok(store) => {
                if spec.standby.is_some() {
                    check_conditional_writes(findings, &store).await;
                }
                store.meter().refresh(config.policy.clone()).await;
                store
                    .probe()
                    .await
                    .map_err(|error| error.to_string())
                    .and(store.meter().status().problem.map_or(Ok(()), Err))
            }
            Err(error) => Err(error.to_string()),
        };
        let fix = "check that the store exists and has free space, and that a bucket's credentials are in the site's file `environment`";
        match probed {
            Ok(()) => findings.ok("store", format!("{location} can be written, read, listed and cleared")),
            Err(problem) => findings.fault("store", format!("{location}: {problem:.400}"), fix),
        }
    }
    for peer in &config.topology.regions {
        if let Some(store) = config.topology.direct_store(&peer.name, &spec.name) {
            check_direct_store(findings, &peer.name, store).await;
        }
    }
    for name in
        config.topology.secrets.iter().filter(|secret| secret.is_in(&spec.name)).map(|secret| &secret.name)
    {
        match read_secret(&config.folder, name) {
            Ok(_) => findings.ok("secrets", format!("{name} has a value")),
            Err(problem) => findings.fault(
                "secrets",
                format!("{name}: {problem}"),
                format!(
                    "put its value in {}",
                    config.folder.join(AgentConfig::SECRETS).join(name.as_str()).display()
                ),
            ),
        }
    }
    for cluster in spec.clusters.iter().filter(|cluster| cluster.purchase.is_rented()) {
        let listing = async {
            Ok::<_, String>(match Remote::open(config, cluster).map_err(|error| error.to_string())? {
                Some(remote) => {
                    remote.quote().await.map_err(|error| format!("`price`: {error}"))?;
                    Some(remote.list().await.map_err(|error| error.message)?.len())
                }
                None => None,
            })
        };
        match listing.await {
            Ok(Some(nodes)) => findings.ok("providers", format!("{} lists {nodes} nodes", cluster.name)),
            Ok(None) => findings.warn(
                "providers",
                format!("{} {LOCAL_PROVIDER}", cluster.name),
                "give the cluster a `provider` in the topology",
            ),
            Err(problem) => findings.fault(
                "providers",
                format!("{}: {problem}", cluster.name),
                "correct the cluster's `provider`, or the credentials that it uses",
            ),
        }
    }
    Ok(())
}

async fn check_second_copy(
    findings: &mut Findings,
    config: &AgentConfig,
    relay: &Relay,
) -> Result<(), Error> {
    const CHECK: &str = "second copy";
    let spec = config.region()?;
    if let Some((gap, fix)) = config.topology.gap_in_second_copy(spec) {
        findings.warn(CHECK, gap, fix);
    }
    let keepers = config.topology.keepers_of(spec);
    if !keepers.is_empty() && !config.folder.join(AgentConfig::COPY_KEY).exists() {
        let problem = format!("this folder has no {}, so no copy is made", AgentConfig::COPY_KEY);
        findings.fault(CHECK, problem, "run `sunward init` again, and install this folder");
        return Ok(());
    }
    for keeper in keepers {
        match relay.call(keeper, calls::ListCopy, ()).await {
            Ok(files) if !files.is_empty() => findings.ok(CHECK, format!("{keeper} keeps one")),
            Ok(_) => findings.warn(
                CHECK,
                format!("{keeper} has none yet"),
                "start this region; its log says why a copy fails",
            ),
            Err(error) => findings.warn(
                CHECK,
                format!("{keeper} cannot keep one now: {error}"),
                "start that region, with this version of Sunward",
            ),
        }
    }
    Ok(())
}

async fn check_conditional_writes(findings: &mut Findings, store: &RegionStore) {
    match check_refuses_second_create(&*store.objects()).await {
        Ok(()) => findings.ok("standby", "the store refuses to create an object twice"),
        Err(problem) => findings.fault(
            "standby",
            format!("the store cannot keep two machines from leading, as {problem:.400}"),
            "use a store with conditional writes, or remove `standby`",
        ),
    }
}
