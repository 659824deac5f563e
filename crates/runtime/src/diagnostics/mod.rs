//! The checks that `sunward doctor` makes of an agent's login, peers and machine.

mod gpus;
mod login;
mod node;
mod region;

use std::fmt::Display;
use std::path::Path;

use serde::Serialize;
use sunward_domain::{Duration, RegionName, Timestamp};
use sunward_protocol::agent::Role;
use sunward_protocol::subjects::Permissions;

use crate::direct_store::DirectStore;
use crate::objects::StoreLocation;
use crate::{AgentConfig, AgentFile, Error, wall_clock};

pub use self::login::check_login;

/// The warning for a rented cluster that has no `provider`. It follows the cluster's name.
pub const LOCAL_PROVIDER: &str = "runs its jobs on the region's machine, with emulated GPUs, and unless the region \
    is root, those jobs can read all its passwords and secrets";
/// The largest acceptable difference between two clocks. Deadlines and certificates depend on the wall clock,
/// although timeouts do not.
const MAX_CLOCK_SKEW: Duration = Duration::seconds(2);

#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Ok,
    Warning,
    Fault,
}

/// The result of one check.
#[derive(Debug, Serialize)]
pub struct Finding {
    pub check: &'static str,
    pub verdict: Verdict,
    pub detail: String,
    /// What the operator should do about a warning or a fault.
    #[serde(rename = "mend")]
    pub fix: Option<String>,
}

#[derive(Default)]
pub struct Findings(pub Vec<Finding>);

impl Findings {
    pub fn ok(&mut self, check: &'static str, detail: impl Display) {
        self.0.push(Finding { check, verdict: Verdict::Ok, detail: detail.to_string(), fix: None });
    }

    pub fn warn(&mut self, check: &'static str, detail: impl Display, fix: impl Display) {
        self.0.push(Finding {
            check,
            verdict: Verdict::Warning,
            detail: detail.to_string(),
            fix: Some(fix.to_string()),
        });
    }

    pub fn fault(&mut self, check: &'static str, detail: impl Display, fix: impl Display) {
        self.0.push(Finding {
            check,
            verdict: Verdict::Fault,
            detail: detail.to_string(),
            fix: Some(fix.to_string()),
        });
    }

    /// Checks the clock of `other`, which read `their_time` at some moment between `asked_at` and now.
    pub fn compare_clocks(&mut self, other: impl Display, their_time: Timestamp, asked_at: Timestamp) {
        let ahead = their_time - wall_clock();
        let behind = asked_at - their_time;
        let fix = "keep both machines on NTP (`timedatectl set-ntp true`), then restart the agent whose clock was changed";
        if ahead > MAX_CLOCK_SKEW {
            self.fault("clock", format!("{other} is {} ahead of this machine", ahead.rounded()), fix);
        } else if behind > MAX_CLOCK_SKEW {
            self.fault("clock", format!("{other} is {} behind this machine", behind.rounded()), fix);
        } else {
            self.ok("clock", format!("agrees with {other}"));
        }
    }
}

/// Runs the checks for the agent that `folder` configures. Returns whether NATS accepted its login.
///
/// `state` is the agent's `--dir`, if that is known.
pub async fn check_agent(
    findings: &mut Findings,
    folder: &Path,
    agent: &AgentFile,
    state: Option<&Path>,
    is_emulated: bool,
) -> Result<bool, Error> {
    let is_connected =
        check_login(findings, &agent.nats, &Permissions::of_agent(&agent.role).subscribe).await;
    match &agent.role {
        Role::Global => {}
        Role::Region { .. } => {
            region::check(findings, &AgentConfig::load(folder, None)?, is_connected, state).await?
        }
        Role::Node { region, cluster, name } => {
            // A rented cluster's folder has no name, and no key with which to call the region.
            let name = name.as_ref().filter(|_| is_connected);
            node::check(findings, agent, (region, cluster, name), state, is_emulated).await?
        }
    }
    Ok(is_connected)
}

async fn check_direct_store(findings: &mut Findings, region: &RegionName, store: &str) {
    let location = StoreLocation::of(region, store);
    match DirectStore::to(location.clone()).probe().await {
        Ok(()) => findings.ok("direct store", format!("{location} can be reached")),
        Err(problem) => findings.warn(
            "direct store",
            format!("{location}: {:.400}; files go through NATS instead", problem.to_string()),
            "mount the store, or put a bucket's credentials in this folder's file `environment`, or remove `direct_store`",
        ),
    }
}
