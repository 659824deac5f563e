//! `sunward doctor`: checks a site, a node or a client file, and suggests fixes.

mod processes;
mod zones;

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::ensure;
use clap::Args;
use sunward_client::{Client, read_client_file};
use sunward_domain::{Duration, Timestamp};
use sunward_protocol::agent::Role;
use sunward_runtime::diagnostics::{Finding, Findings, Verdict, check_agent, check_login};
use sunward_runtime::{AgentConfig, AgentFile, wall_clock};

use crate::connect::find_client_file;
use crate::format::Format;
use crate::init::{AUTHORITY, CERTIFICATE, KEY, NATS_CONFIG};
use crate::terminal::colour::{self, paint};
use crate::terminal::{local_time, plain};

const WARN_BEFORE_EXPIRY: Duration = Duration::hours(24 * 30);

#[derive(Args)]
pub struct Options {
    /// The folder that `sunward init` wrote for a site or node. Omit it to check your client file
    #[arg(long)]
    pub site: Option<PathBuf>,
    /// The agent's state folder [default: the one that its systemd unit uses]
    #[arg(long, requires = "site")]
    dir: Option<PathBuf>,
    /// Set this if the node runs with --emulate, and has no real GPUs
    #[arg(long, env = "SUNWARD_EMULATE", value_parser = clap::builder::BoolishValueParser::new())]
    emulate: bool,
    #[command(flatten)]
    format: Format,
}

pub async fn run(Options { site, dir, emulate, format }: Options) -> anyhow::Result<ExitCode> {
    let mut findings = Findings::default();
    match site {
        Some(site) => {
            let usual = site
                .file_name()
                .map(|name| Path::new("/var/lib/sunward").join(name))
                .filter(|dir| dir.exists());
            check_site(&mut findings, &site, dir.or(usual).as_deref(), emulate).await?
        }
        None => check_client(&mut findings, &find_client_file()?).await?,
    }
    format.print(&findings.0, |findings| findings.iter().for_each(show));
    let has_fault = findings.0.iter().any(|finding| finding.verdict == Verdict::Fault);
    Ok(if has_fault { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

fn show(Finding { check, verdict, detail, fix }: &Finding) {
    let (verdict, style) = match verdict {
        Verdict::Ok => ("ok", colour::GOOD),
        Verdict::Warning => ("warning", colour::WARNING),
        Verdict::Fault => ("FAULT", colour::BAD),
    };
    say!("{} {check:13} {}", paint(style, &format!("{verdict:8}")), plain(detail));
    fix.iter().for_each(|fix| say!("{:22} To fix it: {}", "", plain(fix)));
}

async fn check_site(
    findings: &mut Findings,
    site: &Path,
    state: Option<&Path>,
    is_emulated: bool,
) -> anyhow::Result<()> {
    let has_server = site.join(NATS_CONFIG).exists();
    let has_agent = site.join(AgentConfig::AGENT).exists();
    ensure!(
        has_server || has_agent,
        "{} is not a site's or a node's folder, or you cannot read it; try as root",
        site.display()
    );
    for file in [
        NATS_CONFIG,
        AgentConfig::AGENT,
        crate::environment::FILE,
        KEY,
        AgentConfig::COPY_KEY,
        AgentConfig::SECRETS,
    ] {
        check_privacy(findings, &site.join(file));
    }
    if let Ok(pem) = std::fs::read_to_string(site.join(CERTIFICATE)) {
        check_expiry(
            findings,
            "this server's certificate",
            &pem,
            "run `sunward init --renew`, and install this folder again",
        );
    }
    let agent = has_agent.then(|| AgentFile::read(site)).transpose()?;
    let ca = agent
        .as_ref()
        .and_then(|agent| agent.nats.ca.clone())
        .or_else(|| std::fs::read_to_string(site.join(AUTHORITY)).ok());
    check_authority(findings, ca.as_deref());
    let Some(agent) = agent else {
        processes::check_server(findings, site);
        return Ok(());
    };
    processes::check_agent(findings, site, agent.role.command());
    if !matches!(agent.role, Role::Node { .. }) {
        zones::check(findings, &AgentConfig::load(site, None)?.topology);
    }

    // Look for a local NATS server only if the agent cannot connect. A working server may be in
    // another container.
    if !check_agent(findings, site, &agent, state, is_emulated).await? {
        processes::check_server(findings, site);
    }
    Ok(())
}

async fn check_client(findings: &mut Findings, path: &Path) -> anyhow::Result<()> {
    let file = read_client_file(path)?;
    check_privacy(findings, path);
    check_authority(findings, file.ca.as_deref());
    if !check_login(findings, &file.login(), &[format!("{}.>", file.inbox_prefix)]).await {
        return Ok(());
    }
    let asked_at = wall_clock();
    let fleet = match Client::connect(&file).await?.fleet().await {
        Ok(fleet) => fleet,
        Err(error) => {
            findings.fault("regions", error, "ask an operator to start `sunward region` there");
            return Ok(());
        }
    };
    for region in &fleet.unreachable {
        findings.fault(
            "regions",
            format!("{region} does not answer"),
            "ask an operator to run `sunward doctor --site` there",
        );
    }
    for region in &fleet.regions {
        findings.ok("regions", format!("{} answers", region.name));
        findings.compare_clocks(&region.name, region.as_of, asked_at);
        for problem in crate::fleet::store_problems(region) {
            let fix =
                "free space with `sunward purge`, or ask an operator to follow the runbook for a full disk";
            findings.fault("store", format!("{}: {problem}", region.name), fix);
        }
        for cluster in &region.clusters {
            for (node, why) in &cluster.unhealthy {
                findings.warn(
                    "nodes",
                    format!("{node} is out of service: {why}"),
                    "ask an operator to look at that machine",
                );
            }
            if !cluster.purchase.is_rented() && cluster.nodes_ready < cluster.nodes_max as usize {
                let detail = format!(
                    "{} has {} of its {} nodes",
                    cluster.name, cluster.nodes_ready, cluster.nodes_max
                );
                findings.warn(
                    "nodes",
                    detail,
                    "ask an operator to run `sunward doctor --site` on the missing nodes",
                );
            }
            for fault in &cluster.faults {
                findings.warn(
                    "GPUs",
                    format!("GPU {} of {} is out of service: {}", fault.gpu, fault.node, fault.why),
                    "ask an operator to run `sunward doctor --site` there",
                );
            }
        }
    }
    Ok(())
}

fn check_privacy(findings: &mut Findings, path: &Path) {
    let allows =
        |path: &Path, bit: u32| path.metadata().is_ok_and(|found| found.permissions().mode() & bit != 0);
    let is_reachable =
        path.canonicalize().is_ok_and(|real| real.ancestors().skip(1).all(|folder| allows(folder, 0o001)));
    if is_reachable && allows(path, 0o004) {
        findings.fault(
            "files",
            format!("anyone on this machine can read {}", path.display()),
            format!("chmod o= {}", path.display()),
        );
    }
}

fn check_authority(findings: &mut Findings, ca: Option<&str>) {
    if let Some(pem) = ca {
        check_expiry(
            findings,
            "the authority's certificate",
            pem,
            "delete `authority` in the folder of `sunward init`, run that again, and redistribute every file",
        );
    }
}

fn check_expiry(findings: &mut Findings, what: &str, pem: &str, fix: &str) {
    let certificate = x509_parser::pem::parse_x509_pem(pem.as_bytes()).ok();
    let expiry =
        certificate.and_then(|(_, pem)| Some(pem.parse_x509().ok()?.validity().not_after.timestamp()));
    match expiry.map(|seconds| Timestamp::from_millis(seconds * 1000)) {
        None => findings.fault("certificates", format!("{what} cannot be read"), fix),
        Some(end) if end < wall_clock() => {
            findings.fault("certificates", format!("{what} expired at {}", local_time(end)), fix)
        }
        Some(end) if end < wall_clock() + WARN_BEFORE_EXPIRY => {
            findings.warn("certificates", format!("{what} expires at {}", local_time(end)), fix)
        }
        Some(end) => findings.ok("certificates", format!("{what} is valid until {}", local_time(end))),
    }
}
