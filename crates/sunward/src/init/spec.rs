//! A fleet's topology and policy as the operator supplied them, and the layout of the fleet's
//! folder.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use clap::Args;
use sunward_domain::{Duration, NodeName, Policy, RegionName, Topology, validation};
use sunward_formats::carbon;
use sunward_formats::document::{self, Malformed};
use sunward_protocol::api::Caller;
use sunward_runtime::AgentConfig;

use super::state::InitState;

/// The subfolder with a folder for each site.
pub(super) const SITES: &str = "sites";
/// The subfolder with the users' client files.
pub(super) const CLIENTS: &str = "clients";
/// The subfolder with the files for a NATS system that the operator runs.
pub(super) const OWN_NATS: &str = "nats";

const LOCAL_TOPOLOGY: &str = include_str!("../../../../topology/local.toml");
const DEFAULT_POLICY: &str =
    "# Every setting has its default. `sunward schema policy` lists them.\nversion = 1\n";

#[derive(Args)]
pub struct FleetOptions {
    /// The topology file, which lists the regions and clusters [default: the one last used with
    /// this folder, or three built-in regions]
    #[arg(long, value_name = "FILE")]
    topology: Option<PathBuf>,
    /// The policy file, which lists the teams, users and settings [default: the one last used with
    /// this folder, or the built-in policy]
    #[arg(long, value_name = "FILE")]
    policy: Option<PathBuf>,
    /// The first of the 100 ports that the fleet may use [default: the one last used with this
    /// folder, or 7450]
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..=65436))]
    port: Option<u16>,
}

/// A parsed file, together with its original text.
#[derive(Clone)]
pub struct Source<T> {
    pub value: T,
    pub text: String,
    /// The file's path, or `None` for a built-in default.
    pub path: Option<PathBuf>,
}

impl<T> Source<T> {
    fn load(
        path: Option<PathBuf>,
        built_in: &str,
        parse: impl Fn(&str) -> Result<T, Malformed>,
    ) -> anyhow::Result<Self> {
        let read = |text: &str| Ok(Self { value: parse(text)?, text: text.to_owned(), path: path.clone() });
        Ok(match &path {
            Some(path) => document::load(path, read)?,
            None => read(built_in)?,
        })
    }
}

/// Everything that is needed to generate a fleet's folder.
#[derive(Clone)]
pub struct FleetSpec {
    pub topology: Source<Topology>,
    pub policy: Source<Policy>,
    pub folder: PathBuf,
    /// Whether the topology was read from the operator's file. If not, it is the copy from the last
    /// run, and the files that it names are not beside it.
    pub is_topology_new: bool,
    pub(super) port: Option<u16>,
    /// The settings for a real deployment. `None` means that everything runs on loopback, without
    /// TLS or systemd units.
    pub(super) deployment: Option<Deployment>,
}

#[derive(Clone)]
pub(super) struct Deployment {
    pub renewal: Renewal,
    pub rotate: Vec<String>,
}

#[derive(Clone, Copy)]
pub(super) struct Renewal {
    pub is_forced: bool,
    pub valid_for: Duration,
}

impl FleetOptions {
    pub fn on_port(port: u16) -> Self {
        Self { topology: None, policy: None, port: Some(port) }
    }

    /// Fills in any omitted topology or policy with the path that was given last time, if that file
    /// still exists.
    pub fn with_previous_paths(self, folder: &Path) -> anyhow::Result<Self> {
        let [topology, policy] = InitState::open(folder, None)?.previous.sources.map(|source| {
            let source = source?;
            if !source.exists() {
                note!("{} is no longer there, so the copy from last time is used.", source.display());
                return None;
            }
            Some(source)
        });
        Ok(Self { topology: self.topology.or(topology), policy: self.policy.or(policy), ..self })
    }

    pub fn load(&self, folder: &Path) -> anyhow::Result<FleetSpec> {
        self.load_or(folder, LOCAL_TOPOLOGY, DEFAULT_POLICY)
    }

    /// Loads the topology and the policy. An omitted one comes from the copy in `folder`, or for a
    /// new folder from the given default text.
    pub fn load_or(&self, folder: &Path, topology: &str, policy: &str) -> anyhow::Result<FleetSpec> {
        let source = |given: &Option<PathBuf>, name| {
            given
                .clone()
                .or(Some(folder.join(SITES).join("global").join(name)).filter(|earlier| earlier.exists()))
        };
        let topology =
            Source::load(source(&self.topology, AgentConfig::TOPOLOGY), topology, document::from_toml)?;
        let policy = Source::load(source(&self.policy, AgentConfig::POLICY), policy, |text| {
            document::policy_from_toml(text, &topology.value)
        })?;
        let folder = std::path::absolute(folder)?;
        let is_topology_new = self.topology.is_some();
        Ok(FleetSpec { topology, policy, folder, is_topology_new, port: self.port, deployment: None })
    }
}

impl FleetSpec {
    pub fn regions(&self) -> impl Iterator<Item = &RegionName> {
        self.topology.value.regions.iter().map(|region| &region.name)
    }

    /// Returns a site's folder. `name` is `hub`, `global` or the name of a region.
    pub fn site(&self, name: &str) -> PathBuf {
        self.folder.join(SITES).join(name)
    }

    pub fn node_site(&self, region: &RegionName, node: &NodeName) -> PathBuf {
        self.site(region.as_str()).join(AgentConfig::NODES).join(node.as_str())
    }

    pub fn clients_of(&self, region: &RegionName) -> PathBuf {
        self.folder.join(CLIENTS).join(region.as_str())
    }

    pub fn client_path(&self, region: &RegionName, caller: &Caller) -> PathBuf {
        self.clients_of(region).join(format!("{caller}.json"))
    }

    /// Returns the first user of the first team, for whom the default client file is written.
    pub fn default_caller(&self) -> Caller {
        Caller::all(&self.policy.value).next().expect("a policy has a team")
    }

    /// Returns the paths of the operator's topology and policy, or `None` for one that is built in
    /// or a copy.
    pub(super) fn sources(&self) -> [Option<PathBuf>; 2] {
        let given = |path: &Option<PathBuf>| {
            std::path::absolute(path.as_ref()?).ok().filter(|path| !path.starts_with(self.site("global")))
        };
        [&self.topology.path, &self.policy.path].map(given)
    }

    /// Checks for mistakes that matter only in a real deployment.
    pub(super) fn check_for_deployment(&self) -> anyhow::Result<()> {
        let topology = &self.topology.value;
        for (region, cluster) in topology.clusters().filter(|(_, cluster)| cluster.is_leased_locally()) {
            ensure!(
                cluster.provider.is_some() || (region.host.is_none() && topology.nats.is_none()),
                r#"`cluster {}: provider` is missing; say where its nodes come from, or to try things out, give {{ kind = "local" }}"#,
                cluster.name
            );
        }
        let teams = self.policy.value.teams.iter().map(|team| team.name.to_string());
        let known: Vec<_> =
            teams.chain(Caller::all(&self.policy.value).map(|caller| caller.to_string())).collect();
        let of_secrets = topology.secrets.iter().flat_map(|secret| {
            secret.teams.iter().map(|team| (format!("secret {}: teams", secret.name), team.as_str()))
        });
        let of_accounts = topology.regions.iter().flat_map(|region| {
            region.accounts.names().map(|name| (format!("region {}: accounts", region.name), name))
        });
        for (field, name) in
            of_secrets.chain(of_accounts).filter(|(_, name)| !known.iter().any(|known| known == name))
        {
            let nearest = validation::nearest(name, known.iter().map(String::as_str)).unwrap_or_default();
            note!("warning: `{field}` names {name}, who is not in the policy; the nearest name is {nearest}");
        }
        Ok(())
    }

    /// Returns the path of a file that the topology names: beside the operator's topology, or else
    /// `copy`, which the last run made.
    fn named_file(&self, name: &Path, copy: PathBuf) -> PathBuf {
        match &self.topology.path {
            Some(topology) if self.is_topology_new => topology.with_file_name("").join(name),
            _ => copy,
        }
    }

    pub(super) fn carbon(&self) -> anyhow::Result<BTreeMap<RegionName, String>> {
        let files = self.topology.value.regions.iter().filter_map(|region| {
            Some((
                region.name.clone(),
                self.named_file(
                    region.carbon.as_ref()?,
                    self.site(region.name.as_str()).join(AgentConfig::CARBON),
                ),
            ))
        });
        let read = |(region, file): (RegionName, PathBuf)| {
            let text = carbon::read(&file).and_then(|_| document::read_text(&file, u32::MAX.into()));
            text.with_context(|| format!("`region {region}: carbon`")).map(|text| (region, text))
        };
        files.map(read).collect()
    }

    pub(super) fn operator_ca(&self, name: &Path) -> anyhow::Result<String> {
        let file = self.named_file(name, self.folder.join(OWN_NATS).join("ca.pem"));
        let text = document::read_text(&file, 1 << 20).context("`nats.ca`")?;
        let is_public = text.contains("BEGIN CERTIFICATE") && !text.contains("PRIVATE KEY");
        ensure!(
            is_public,
            "`nats.ca`: {} must be a certificate in PEM, with no key, as every user gets it",
            file.display()
        );
        Ok(text)
    }
}
