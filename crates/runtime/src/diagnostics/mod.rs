//! What `sunward doctor` can find out about an agent's surroundings.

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

pub const LOCAL_PROVIDER: &str = "runs its jobs on the region's machine, with emulated GPUs, and unless the region \
    is root, they can read all its passwords and secrets";
/// Deadlines and certificates go by the clock. Timeouts do not.
const MOST_SKEW: Duration = Duration::seconds(2);

#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Ok,
    Warning,
    Fault,
}

#[derive(Debug, Serialize)]
pub struct Finding {
    pub check: &'static str,
    pub verdict: Verdict,
    pub detail: String,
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

    /// `theirs` was read at some moment between `asked_at` and now.
    pub fn compare_clocks(&mut self, whose: impl Display, theirs: Timestamp, asked_at: Timestamp) {
        let (ahead, behind) = (theirs - wall_clock(), asked_at - theirs);
        let fix = "keep both machines on NTP (`timedatectl set-ntp true`), then restart the agent whose clock was set";
        match (ahead > MOST_SKEW, behind > MOST_SKEW) {
            (true, _) => {
                self.fault("clock", format!("{whose} is {} ahead of this machine", ahead.rounded()), fix)
            }
            (_, true) => {
                self.fault("clock", format!("{whose} is {} behind this machine", behind.rounded()), fix)
            }
            _ => self.ok("clock", format!("agrees with {whose}")),
        }
    }
}

/// `state` is the agent's `--dir`, if it is known. Returns whether NATS took its login.
pub async fn check_agent(
    findings: &mut Findings,
    folder: &Path,
    agent: &AgentFile,
    state: Option<&Path>,
    is_emulated: bool,
) -> Result<bool, Error> {
    let nats = check_login(findings, &agent.nats, &Permissions::of_agent(&agent.role).subscribe).await;
    match &agent.role {
        Role::Global => {}
        Role::Region { .. } => {
            region::check(findings, &AgentConfig::load(folder, None)?, nats, state).await?
        }
        Role::Node { region, cluster, name } => {
            let name = name.clone().unwrap_or_else(|| cluster.node(0));
            node::check(findings, agent, nats, (region, cluster, name), state, is_emulated).await?
        }
    }
    Ok(nats)
}

async fn check_direct_store(findings: &mut Findings, region: &RegionName, store: &str) {
    let place = StoreLocation::of(region, store);
    match DirectStore::to(place.clone()).probe().await {
        Ok(()) => findings.ok("direct store", format!("{place} can be reached")),
        Err(problem) => findings.warn(
            "direct store",
            format!("{place}: {:.400}; files go through NATS instead", problem.to_string()),
            "mount it, or put a bucket's credentials in this folder's file `environment`, or remove `direct_store`",
        ),
    }
}
