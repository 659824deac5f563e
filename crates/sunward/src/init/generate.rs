//! Generates every file of a fleet, and writes those that have changed.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use sunward_dashboard::sign_in_url;
use sunward_domain::RegionName;
use sunward_domain::topology::{Provider, Region};
use sunward_domain::validation::Version;
use sunward_formats::document;
use sunward_protocol::agent::Role;
use sunward_protocol::api::{Caller, ClientFile, Login};
use sunward_protocol::subjects::Permissions;
use sunward_runtime::{AgentConfig, AgentFile};

use super::files::Files;
use super::nats::{self, User};
use super::servers::{LeafServer, Server, Servers};
use super::services::{self, Service};
use super::spec::{CLIENTS, OWN_NATS, SITES};
use super::state::{self, InitState};
use super::tls::{self, Authority};
use super::{FleetSpec, NATS_CONFIG};

/// The part of a login's name that marks it as the login of a cluster's rented nodes.
const LEASES: &str = "._leases.";
const PROVIDER_SCRIPTS: [(&str, &str); 2] = [
    ("providers/ec2.sh", include_str!("../../../../deploy/providers/ec2.sh")),
    ("providers/slurm.sh", include_str!("../../../../deploy/providers/slurm.sh")),
];

pub struct Written {
    pub default_client: ClientFile,
    /// The ports of the fleet's NATS servers. The hub's client port is first.
    pub ports: Vec<u16>,
    /// The dashboard's port. Only a local fleet has one, which its client files name.
    pub dashboard_port: Option<u16>,
    /// The unused ports of the fleet's range.
    pub spare_ports: Vec<u16>,
    pub(super) bundles: Vec<Bundle>,
    pub(super) changed: Vec<PathBuf>,
    pub(super) revoked: Vec<String>,
}

/// A folder to install on one machine, with a description of that machine.
pub(super) struct Bundle {
    pub folder: PathBuf,
    pub destination: String,
}

struct Writer<'a> {
    spec: &'a FleetSpec,
    state: InitState,
    files: Files,
    bundles: Vec<Bundle>,
    /// The fleet's NATS servers, or `None` if the operator runs NATS.
    servers: Option<Servers>,
    ca: Option<String>,
    dashboard_port: Option<u16>,
    /// The NATS users, keyed by the region whose server they log in to. `None` is the hub.
    users: BTreeMap<Option<RegionName>, Vec<User>>,
    logins: BTreeSet<String>,
}

/// Refuses a folder that `up` would wrongly overwrite, or that has lost its passwords.
pub fn check_folder(spec: &FleetSpec) -> anyhow::Result<()> {
    let is_deployed = spec.site("global").join(services::SCRIPT).exists();
    let folder = spec.folder.display();
    let has_authority = spec.folder.join(tls::OWN_KEY).exists();
    ensure!(
        spec.deployment.is_some() || !is_deployed,
        "{folder} is from `sunward init`, and `up` would overwrite it; choose another --dir"
    );
    ensure!(
        spec.folder.join(state::FILE).exists() || !(is_deployed || has_authority),
        "{folder} has lost its {}, without which every password would change; restore it, or choose a new --out",
        state::FILE
    );
    Ok(())
}

/// Writes all of the fleet's files except the default client file.
pub fn write_fleet(spec: &FleetSpec) -> anyhow::Result<Written> {
    check_folder(spec)?;
    let mut state = InitState::open(&spec.folder, spec.port)?;
    spec.deployment
        .iter()
        .flat_map(|deployment| &deployment.rotate)
        .try_for_each(|login| state.forget_password(login))?;
    let own_nats = if spec.deployment.is_some() { spec.topology.value.nats.as_ref() } else { None };
    let servers = own_nats.is_none().then(|| Servers::of(spec, &mut state)).transpose()?;
    let authority = servers
        .as_ref()
        .filter(|servers| servers.has_tls)
        .map(|_| Authority::open(&spec.folder, &state.current.fleet))
        .transpose()?;
    let own_ca =
        own_nats.and_then(|nats| nats.ca.as_deref()).map(|name| spec.operator_ca(name)).transpose()?;
    let ca = own_ca.or(authority.as_ref().map(|authority| authority.certificate.clone()));
    let dashboard_port = spec.deployment.is_none().then(|| state.port("_dashboard")).transpose()?;
    let mut writer = Writer {
        spec,
        state,
        files: Files::default(),
        bundles: Vec::new(),
        servers,
        ca,
        dashboard_port,
        users: BTreeMap::new(),
        logins: BTreeSet::new(),
    };

    let default_client = writer.add_agents_and_users()?;
    let ports = match writer.servers.take() {
        Some(servers) => writer.add_servers(&servers, authority.as_ref())?,
        None => writer.add_logins_for_own_nats(),
    };
    let Writer { mut state, files, mut bundles, .. } = writer;
    state.current.files = files.paths();
    for (kept, given) in state.current.sources.iter_mut().zip(spec.sources()) {
        *kept = given.or(kept.take());
    }
    state.save(&spec.folder)?;
    authority.iter().try_for_each(|authority| authority.save(&spec.folder))?;
    bundles.sort_by_key(|bundle| {
        (!bundle.folder.to_string_lossy().starts_with("sites/hub"), bundle.folder.components().count())
    });
    Ok(Written {
        changed: files.write(&spec.folder, &state.previous.files)?,
        revoked: state.revoked(),
        default_client,
        ports,
        dashboard_port,
        spare_ports: state.spare_ports(),
        bundles,
    })
}

fn site(name: &str) -> PathBuf {
    Path::new(SITES).join(name)
}

impl Writer<'_> {
    fn add_agents_and_users(&mut self) -> anyhow::Result<ClientFile> {
        let spec = self.spec;
        self.add_agent(&site("global"), "global".into(), Role::Global)?;
        self.add_bundle(site("global"), &[Service::Global], "any machine that reaches the hub".into());
        let carbon: BTreeMap<_, _> = spec.carbon()?.into_iter().collect();
        let mut firsts = BTreeMap::new();
        for region in &spec.topology.value.regions {
            let standby =
                region.standby.as_ref().and(spec.deployment.as_ref()).map(|_| (region.standby_site(), true));
            for (name, is_standby) in [(region.name.to_string(), false)].into_iter().chain(standby) {
                self.add_region_machine(region, site(&name), is_standby)?;
                carbon
                    .get(&region.name)
                    .into_iter()
                    .for_each(|text| self.files.add(site(&name).join(AgentConfig::CARBON), text));
            }
            self.add_nodes(region)?;
            for caller in Caller::all(&spec.policy.value) {
                let name = &region.name;
                let login = self.login(
                    Some(name),
                    format!("{name}.{caller}"),
                    Permissions::of_caller(name, &caller),
                )?;
                let mut file = ClientFile::new(login, name, &caller);
                file.dashboard_url =
                    self.dashboard_port.map(|port| sign_in_url(&format!("http://127.0.0.1:{port}"), &file));
                self.files
                    .add_json(spec.client_path(name, &caller).strip_prefix(&spec.folder)?.into(), &file);
                let team = if let Caller::Member(owner) = &caller {
                    owner.team.to_string()
                } else {
                    "operator".into()
                };
                firsts.entry(team).or_insert(file);
            }
        }
        firsts.iter().for_each(|(team, file)| {
            self.files.add_json(Path::new(CLIENTS).join(format!("{team}.json")), file)
        });
        firsts.remove(spec.policy.value.teams[0].name.as_str()).context("the topology has no region")
    }

    fn add_region_machine(&mut self, spec: &Region, folder: PathBuf, is_standby: bool) -> anyhow::Result<()> {
        let Region { name: region, clusters, .. } = spec;
        let agent = self.agent(format!("{region}.region"), Role::Region { region: region.clone() })?;
        self.add_agent_files(&folder, &AgentFile { is_standby, ..agent });
        self.files.add(folder.join(AgentConfig::COPY_KEY), self.state.copy_key(region));
        // The scripts stay once they are there, because a removed cluster needs them to release its nodes.
        let has_scripts = self.state.previous.files.contains(&folder.join(PROVIDER_SCRIPTS[0].0));
        if has_scripts
            || clusters.iter().any(|cluster| matches!(cluster.provider, Some(Provider::Command(_))))
        {
            PROVIDER_SCRIPTS.iter().for_each(|(name, text)| self.files.add(folder.join(name), *text));
        }
        for cluster in clusters.iter().filter(|cluster| cluster.purchase.is_rented()) {
            self.add_agent(
                &folder.join(AgentConfig::NODES).join(cluster.name.as_str()),
                format!("{region}{LEASES}{}", cluster.name),
                Role::Node { region: region.clone(), cluster: cluster.name.clone(), name: None },
            )?;
        }
        if self.servers.is_none() {
            self.add_bundle(folder, &[Service::Region], format!("a machine in {region}"));
        }
        Ok(())
    }

    fn add_nodes(&mut self, Region { name: region, clusters, .. }: &Region) -> anyhow::Result<()> {
        for cluster in clusters {
            for node in cluster.fixed_nodes() {
                let folder = site(region.as_str()).join(AgentConfig::NODES).join(node.as_str());
                let login = format!("{region}._node.{node}");
                let role =
                    Role::Node { region: region.clone(), cluster: cluster.name.clone(), name: Some(node) };
                self.add_agent(&folder, login, role)?;
                self.add_bundle(folder, &[Service::Node], format!("a node of {}", cluster.name));
            }
        }
        Ok(())
    }

    fn add_agent(&mut self, folder: &Path, name: String, role: Role) -> anyhow::Result<()> {
        self.agent(name, role).map(|agent| self.add_agent_files(folder, &agent))
    }

    fn agent(&mut self, name: String, role: Role) -> anyhow::Result<AgentFile> {
        let region = match &role {
            Role::Global => None,
            Role::Region { region } | Role::Node { region, .. } => Some(region),
        };
        let nats = self.login(region, name, Permissions::of_agent(&role))?;
        Ok(AgentFile {
            version: Version,
            fleet: self.state.current.fleet.clone(),
            role,
            nats,
            is_standby: false,
            lease_key: None,
        })
    }

    fn add_agent_files(&mut self, folder: &Path, agent: &AgentFile) {
        if !matches!(agent.role, Role::Node { .. }) {
            self.files.add(folder.join(AgentConfig::TOPOLOGY), &self.spec.topology.text);
            self.files.add(folder.join(AgentConfig::POLICY), &self.spec.policy.text);
        }
        self.files.add_json(folder.join(AgentConfig::AGENT), agent);
    }

    fn add_bundle(&mut self, folder: PathBuf, units: &[Service], destination: String) {
        if self.spec.deployment.is_some() {
            services::add(&mut self.files, &folder, units);
            self.bundles.push(Bundle { folder, destination });
        }
    }

    fn user(&mut self, name: String, permissions: Permissions) -> User {
        User { password: self.state.password(&name), name, permissions }
    }

    fn login(
        &mut self,
        region: Option<&RegionName>,
        name: String,
        permissions: Permissions,
    ) -> anyhow::Result<Login> {
        let user = self.user(name, permissions);
        let urls = match (&self.servers, region) {
            (Some(servers), None) => servers.hubs.iter().map(|hub| servers.url(&hub.server)).collect(),
            (Some(servers), Some(region)) => servers
                .leaves
                .iter()
                .filter(|leaf| leaf.region == *region)
                .map(|leaf| servers.url(&leaf.server))
                .collect(),
            (None, _) => self
                .spec
                .topology
                .value
                .nats
                .iter()
                .flat_map(|nats| region.and_then(|region| nats.regions.get(region)).unwrap_or(&nats.urls))
                .cloned()
                .collect(),
        };
        let creds = Some(self.spec.folder.join(OWN_NATS).join(format!("creds/{}.creds", user.name)))
            .filter(|file| self.servers.is_none() && file.exists());
        let creds = creds.map(|file| document::read_text(&file, 1 << 20)).transpose()?;
        let login = Login {
            urls,
            user: user.name.clone(),
            password: user.password.clone(),
            ca: self.ca.clone(),
            creds,
        };
        self.add_user(region, user);
        Ok(login)
    }

    /// Adds a login to the servers of a region, or of the hub. A region's two machines share their logins.
    fn add_user(&mut self, region: Option<&RegionName>, user: User) {
        if self.logins.insert(user.name.clone()) {
            self.users.entry(region.cloned()).or_default().push(user);
        }
    }

    /// Adds the configuration of every NATS server, and returns their ports.
    fn add_servers(&mut self, servers: &Servers, authority: Option<&Authority>) -> anyhow::Result<Vec<u16>> {
        let mut ports = Vec::new();
        for own @ LeafServer { region, server, route_port } in &servers.leaves {
            let leaf = self.user(format!("{region}.leaf"), Permissions::of_site(region));
            let route_password =
                route_port.map(|_| self.state.password(&format!("{region}.route"))).unwrap_or_default();
            let config = nats::leaf(servers, own, &route_password, &leaf, &self.users[&Some(region.clone())]);
            self.add_server(server, config, authority)?;
            let routes = route_port
                .map(|port| format!(", and {port} to the region's other machine"))
                .unwrap_or_default();
            self.add_bundle(
                site(&server.site),
                &[Service::Nats, Service::Region],
                format!("{}, with port {} open to its nodes and users{routes}", server.host, server.port),
            );
            self.add_user(None, leaf);
        }
        let at_the_hub = self.users.remove(&None).unwrap_or_default();
        for hub in &servers.hubs {
            let route_password = hub.route_port.map(|_| self.state.password("route")).unwrap_or_default();
            self.add_server(&hub.server, nats::hub(servers, hub, &route_password, &at_the_hub), authority)?;
            let routes = hub.route_port.map(|port| format!(", {port} to the other two")).unwrap_or_default();
            let destination = format!(
                "{}, with port {} open to the regions{routes} and {} to the planner",
                hub.server.host, hub.leaf_port, hub.server.port
            );
            self.add_bundle(site(&hub.server.site), &[Service::Nats], destination);
            ports.extend([hub.server.port, hub.leaf_port]);
        }
        Ok(ports.into_iter().chain(servers.leaves.iter().map(|leaf| leaf.server.port)).collect())
    }

    fn add_server(
        &mut self,
        server: &Server,
        config: String,
        authority: Option<&Authority>,
    ) -> anyhow::Result<()> {
        self.files.add(site(&server.site).join(NATS_CONFIG), config);
        let Some((authority, deployment)) = authority.zip(self.spec.deployment.as_ref()) else {
            return Ok(());
        };
        authority.certify(
            server,
            deployment.renewal,
            &self.spec.folder,
            &site(&server.site),
            &mut self.state,
            &mut self.files,
        )
    }

    fn add_logins_for_own_nats(&mut self) -> Vec<u16> {
        let users: Vec<_> = std::mem::take(&mut self.users).into_values().flatten().collect();
        let folder = Path::new(OWN_NATS);
        let permissions: BTreeMap<_, _> = users.iter().map(|user| (&user.name, &user.permissions)).collect();
        self.files.add(folder.join("users.conf"), nats::users_file(&users));
        self.files.add_json(folder.join("permissions.json"), &permissions);
        self.ca.iter().for_each(|ca| self.files.add(folder.join("ca.pem"), ca));
        Vec::new()
    }
}
