//! `sunward init`: writes a folder for each site and node, and a client file for each user.
//! `sunward up` uses the same code.

mod files;
mod generate;
mod nats;
mod removals;
mod secrets;
mod servers;
mod services;
mod spec;
mod state;
mod tls;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::ensure;
use clap::Args;
use sunward_domain::Duration;

pub use self::files::{make_private_folder, write_json, write_text};
use self::generate::Written;
pub use self::generate::{check_folder, write_fleet};
use self::spec::{CLIENTS, Deployment, OWN_NATS, Renewal};
pub use self::spec::{FleetOptions, FleetSpec, Source};
pub use self::tls::{AUTHORITY, CERTIFICATE, KEY};
use crate::terminal::headed_table;

pub const DEFAULT_CLIENT: &str = "client.json";
pub const NATS_CONFIG: &str = "nats.conf";
pub const DEFAULT_PORT: u16 = 7450;

#[derive(Args)]
pub struct Options {
    #[command(flatten)]
    fleet: FleetOptions,
    /// The folder to write. Keep it: running `init` on it again preserves its passwords and ports
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// Renew every server's certificate. By default, only those with less than a quarter of their
    /// lifetime left are renewed
    #[arg(long)]
    renew: bool,
    /// The lifetime of a new certificate
    #[arg(long, value_name = "TIME", default_value = "365d")]
    valid_for: Duration,
    /// Give this login a new password. LOGIN is the `user` field of its file, or TEAM.USER for that
    /// user in every region
    #[arg(long, value_name = "LOGIN")]
    rotate: Vec<String>,
    /// Remove nodes, clusters and regions although they have jobs or leases, or cannot be asked
    #[arg(long)]
    force: bool,
}

pub fn run(Options { fleet, out, renew, valid_for, rotate, force }: Options) -> anyhow::Result<()> {
    ensure!(
        valid_for >= Duration::hours(24),
        "--valid-for must be at least a day; write it with its unit, as in 90d"
    );
    let deployment = Deployment { renewal: Renewal { is_forced: renew, valid_for }, rotate };
    let mut spec = fleet.with_previous_paths(&out)?.load(&out)?;
    spec.deployment = Some(deployment);
    spec.check_for_deployment()?;
    check_folder(&spec)?;
    if !force {
        removals::check(&spec)?;
    }
    let written = write_fleet(&spec)?;
    write_json(&spec.folder.join(DEFAULT_CLIENT), &written.default_client)?;
    report(&spec, &out, &written);
    Ok(())
}

fn report(spec: &FleetSpec, out: &Path, written: &Written) {
    written
        .revoked
        .iter()
        .for_each(|login| note!("The login {login} is revoked once its NATS server has the new files."));
    secrets::warnings(spec).iter().for_each(|warning| note!("warning: {warning}."));
    for (_, cluster) in spec.topology.value.clusters().filter(|(_, cluster)| cluster.is_leased_locally()) {
        note!("warning: {} {}", cluster.name, sunward_runtime::diagnostics::LOCAL_PROVIDER);
    }
    let topology = &spec.topology.value;
    for (gap, fix) in topology.regions.iter().filter_map(|region| topology.gap_in_second_copy(region)) {
        note!("warning: {gap}; {fix}.");
    }
    let folders: BTreeSet<_> = written.bundles.iter().map(|bundle| bundle.folder.as_path()).collect();
    let changed: BTreeSet<_> = written
        .changed
        .iter()
        .filter_map(|file| file.ancestors().find(|folder| folders.contains(folder)))
        .collect();
    let rows: Vec<_> = written
        .bundles
        .iter()
        .filter(|bundle| changed.contains(bundle.folder.as_path()))
        .map(|bundle| [out.join(&bundle.folder).display().to_string(), bundle.destination.clone()])
        .collect();
    if rows.is_empty() {
        note!("No site or node has changed.");
    } else {
        note!("Copy each of these to its machine, and run its install.sh there as root:");
        headed_table(["FOLDER", "FOR"], rows);
    }
    if written.changed.iter().any(|file| file.starts_with(OWN_NATS)) {
        note!("Give your NATS system the logins in {}, and reload it.", out.join(OWN_NATS).display());
    }
    if written.changed.iter().any(|file| file.starts_with(CLIENTS)) {
        note!("Users' files are in {}.", out.join(CLIENTS).display());
    }
}
