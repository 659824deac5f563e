//! Writes a folder for each site and a client file for each user. `up` and compose both start here.

mod logins;
mod nats;

use std::collections::BTreeMap;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use clap::Args;
use serde::Serialize;
use sunward_domain::api::{Caller, ClientFile};
use sunward_domain::carbon::Intensity;
use sunward_domain::document::{self, Malformed, Version};
use sunward_domain::{Owner, Policy, RegionName, Topology};
use sunward_executor::write_atomically;
use sunward_runtime::{AgentFile, Site};

use self::logins::{Login, Logins};

pub const DEFAULT_CLIENT: &str = "client.json";
pub const NATS_CONFIG: &str = "nats.conf";
pub const DEFAULT_PORT: u16 = 7450;
const LOCAL_TOPOLOGY: &str = include_str!("../../../../topology/local.toml");
const DEFAULT_POLICY: &str =
    "# Every setting has its default. `sunward schema policy` lists them.\nversion = 1\n";

#[derive(Args)]
pub struct Options {
    #[command(flatten)]
    fleet: FleetOptions,
    /// Running it again on the same folder keeps the passwords
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// Where agents and clients reach each site's NATS; {site} stands for `hub` or a region's name
    #[arg(long, default_value = "127.0.0.1", value_parser = parse_host)]
    host: String,
    /// The address on which each NATS server listens. Traffic is not encrypted: keep it on a private network
    #[arg(long, default_value = "127.0.0.1")]
    listen: std::net::Ipv4Addr,
}

#[derive(Args)]
pub struct FleetOptions {
    /// The regions and clusters [default: as last time in this folder, or three built-in regions]
    #[arg(long, value_name = "FILE")]
    topology: Option<PathBuf>,
    #[arg(long, value_name = "FILE")]
    policy: Option<PathBuf>,
    /// The first of the 100 ports that the fleet may use
    #[arg(long, default_value_t = DEFAULT_PORT, value_parser = clap::value_parser!(u16).range(1..=65436))]
    port: u16,
}

fn parse_host(host: &str) -> anyhow::Result<String> {
    let is_plain =
        host.replace("{site}", "site").chars().all(|c| c.is_ascii_alphanumeric() || ".-_".contains(c));
    ensure!(is_plain && !host.is_empty(), "give a host name or an IPv4 address, with no port");
    Ok(host.to_owned())
}

/// A file as read, and as its author wrote it.
#[derive(Clone)]
pub struct Source<T> {
    pub value: T,
    pub text: String,
    /// `None` if it is built in.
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

/// A fleet, and where its files and servers go.
#[derive(Clone)]
pub struct Plan {
    pub topology: Source<Topology>,
    pub policy: Source<Policy>,
    pub folder: PathBuf,
    /// The text of each carbon file that is yet to be copied to its region.
    pub carbon: BTreeMap<RegionName, String>,
    port: u16,
    host: String,
    listen: std::net::Ipv4Addr,
}

impl FleetOptions {
    pub fn on_port(port: u16) -> Self {
        Self { topology: None, policy: None, port }
    }

    pub fn plan(&self, folder: &Path) -> anyhow::Result<Plan> {
        self.plan_or(folder, LOCAL_TOPOLOGY, DEFAULT_POLICY)
    }

    /// A folder that has been used keeps its fleet unless it is given another. A new one gets these texts.
    pub fn plan_or(&self, folder: &Path, topology: &str, policy: &str) -> anyhow::Result<Plan> {
        let source = |given: &Option<PathBuf>, name| {
            given.clone().or(Some(folder.join("sites/global").join(name)).filter(|earlier| earlier.exists()))
        };
        let topology = Source::load(source(&self.topology, Site::TOPOLOGY), topology, document::from_toml)?;
        let policy = Source::load(source(&self.policy, Site::POLICY), policy, |text| {
            Policy::from_toml(text, &topology.value)
        })?;
        let listen = std::net::Ipv4Addr::LOCALHOST;
        Ok(Plan {
            carbon: read_carbon(&topology.value, self.topology.as_deref())?,
            topology,
            policy,
            folder: std::path::absolute(folder)?,
            port: self.port,
            host: listen.to_string(),
            listen,
        })
    }
}

/// A topology that was not given anew has had its files copied already.
fn read_carbon(topology: &Topology, given: Option<&Path>) -> anyhow::Result<BTreeMap<RegionName, String>> {
    let files = topology.regions.iter().filter_map(|region| {
        Some((region.name.clone(), given?.with_file_name("").join(region.carbon.as_ref()?)))
    });
    let read = |(region, file): (RegionName, PathBuf)| {
        let text = Intensity::read(&file).and_then(|_| document::read_text(&file, u32::MAX.into()));
        text.with_context(|| format!("`region {region}: carbon`")).map(|text| (region, text))
    };
    files.map(read).collect()
}

pub fn run(options: &Options) -> anyhow::Result<()> {
    let plan =
        Plan { host: options.host.clone(), listen: options.listen, ..options.fleet.plan(&options.out)? };
    write_json(&plan.folder.join(DEFAULT_CLIENT), &plan.write()?)?;
    note!(
        "wrote a folder for each site under sites/, and client files under clients/, in {}",
        plan.folder.display()
    );
    Ok(())
}

impl Plan {
    pub fn regions(&self) -> impl Iterator<Item = &RegionName> {
        self.topology.value.regions.iter().map(|region| &region.name)
    }

    /// `name` is `hub`, `global` or a region's.
    pub fn site(&self, name: &str) -> PathBuf {
        self.folder.join("sites").join(name)
    }

    /// The hub's port for the global actor, its port for leaves, and one for each region.
    pub fn ports(&self) -> std::ops::Range<u16> {
        self.port..self.port + 2 + self.regions().count() as u16
    }

    fn port_of(&self, region: &RegionName) -> u16 {
        self.port + 2 + self.regions().position(|name| name == region).unwrap_or_default() as u16
    }

    fn address(&self, site: &str, port: u16) -> String {
        format!("{}:{port}", self.host.replace("{site}", site))
    }

    fn url_of(&self, region: &RegionName) -> String {
        format!("nats://{}", self.address(region.as_str(), self.port_of(region)))
    }

    fn callers(&self) -> impl Iterator<Item = Caller> {
        let members = self.policy.value.teams.iter().flat_map(|team| {
            team.users
                .iter()
                .map(|user| Caller::Member(Owner { team: team.name.clone(), user: user.clone() }))
        });
        members.chain([Caller::Operator("operator".parse().expect("a valid name"))])
    }

    pub fn client_path(&self, region: &RegionName, caller: &Caller) -> PathBuf {
        let name = match caller {
            Caller::Member(_) => caller.to_string(),
            Caller::Operator(_) => "operator".into(),
        };
        self.folder.join("clients").join(region.as_str()).join(format!("{name}.json"))
    }

    /// The first user of the first team.
    pub fn default_caller(&self) -> Caller {
        self.callers().next().expect("there is always an operator")
    }

    /// Writes everything but the default client file, which it returns.
    pub fn write(&self) -> anyhow::Result<ClientFile> {
        let mut logins = Logins::open(&self.folder)?;
        write_text(&self.site("hub").join(NATS_CONFIG), &nats::hub(self, &mut logins))?;
        let url = format!("nats://{}", self.address("hub", self.port));
        self.write_agent(&self.site("global"), url, None, logins.global())?;
        for region in self.regions() {
            let site = self.site(region.as_str());
            write_text(&site.join(NATS_CONFIG), &nats::leaf(self, region, &mut logins))?;
            self.write_agent(&site, self.url_of(region), Some(region), logins.region(region))?;
            if let Some(text) = self.carbon.get(region) {
                write_text(&site.join(Site::CARBON), text)?;
            }
            self.write_agent(
                &site.join(Site::NODE),
                self.url_of(region),
                Some(region),
                logins.nodes(region),
            )?;
            for caller in self.callers() {
                write_json(
                    &self.client_path(region, &caller),
                    &self.client_file(region, &caller, &mut logins),
                )?;
            }
        }
        let first_region = self.regions().next().context("the topology has no region")?;
        // Backwards, so that each team's own file ends up as its first user's.
        for caller in self.callers().collect::<Vec<_>>().iter().rev() {
            let name = if let Caller::Member(owner) = caller { owner.team.as_str() } else { "operator" };
            write_json(
                &self.folder.join("clients").join(format!("{name}.json")),
                &self.client_file(first_region, caller, &mut logins),
            )?;
        }
        let default = self.client_file(first_region, &self.default_caller(), &mut logins);
        logins.save().map(|()| default)
    }

    fn write_agent(
        &self,
        folder: &Path,
        url: String,
        region: Option<&RegionName>,
        Login { user, password }: Login,
    ) -> anyhow::Result<()> {
        write_json(
            &folder.join(Site::AGENT),
            &AgentFile { version: Version, url, user, password, region: region.cloned() },
        )?;
        write_text(&folder.join(Site::TOPOLOGY), &self.topology.text)?;
        write_text(&folder.join(Site::POLICY), &self.policy.text)
    }

    fn client_file(&self, region: &RegionName, caller: &Caller, logins: &mut Logins) -> ClientFile {
        let Login { user, password } = logins.caller(region, caller);
        let (subject_prefix, inbox_prefix) = (caller.subject_prefix(region), caller.inbox_prefix(region));
        ClientFile {
            version: Version,
            urls: vec![self.url_of(region)],
            user,
            password,
            subject_prefix,
            inbox_prefix,
        }
    }
}

pub fn make_private_folder(folder: &Path) -> anyhow::Result<()> {
    std::fs::DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(folder)
        .with_context(|| format!("cannot make {}", folder.display()))
}

/// Only its owner can read it, and nobody ever sees half of it.
pub fn write_text(path: &Path, text: &str) -> anyhow::Result<()> {
    path.parent().map(make_private_folder).transpose()?;
    write_atomically(path, text.as_bytes()).with_context(|| format!("cannot write {}", path.display()))
}

pub fn write_json(path: &Path, value: &impl Serialize) -> anyhow::Result<()> {
    write_text(path, &(serde_json::to_string_pretty(value)? + "\n"))
}
