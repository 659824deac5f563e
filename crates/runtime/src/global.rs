//! The global actor's process.

use std::convert::Infallible;

use sunward_protocol::agent::{Address, Role};
use sunward_scheduler::global::Global;

use crate::bus::{self, Bus};
use crate::driver::{Clock, NoDisk, Wiring};
use crate::{AgentConfig, Error, monitoring};

/// Runs until the process is ended. Call it inside an actix system.
pub async fn run_global(site: &AgentConfig) -> Result<Infallible, Error> {
    if !matches!(site.agent.role, Role::Global) {
        return Err(site.agent.misplaced(&site.folder));
    }
    let bus = Bus::connect(&site.agent, &Address::Global).await?;
    let machine = Global::new(site.topology.clone(), site.policy.clone());
    let wiring = Wiring {
        address: Address::Global,
        senders: bus::regions(&site.topology, None),
        bus: &bus,
        clock: Clock::start(),
        policies: site.follow_policy(None),
    };
    let _mailbox = wiring.start(machine, NoDisk, |_| |task| match task {}).await?;
    monitoring::serve_scrapes(bus.nats.clone(), async || Ok(()));
    std::future::pending().await
}
