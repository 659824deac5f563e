//! The planner's process, `sunward global`.

use std::convert::Infallible;

use sunward_protocol::agent::{Address, Role};
use sunward_scheduler::global::Global;

use crate::bus::{self, Bus};
use crate::driver::{Clock, NoDisk, Wiring};
use crate::{AgentConfig, Error, monitoring};

/// Runs the planner until the process is terminated. Call it inside an actix system.
pub async fn run_global(config: &AgentConfig) -> Result<Infallible, Error> {
    if !matches!(config.agent.role, Role::Global) {
        return Err(config.agent.wrong_role(&config.folder));
    }
    let bus = Bus::connect(&config.agent, &Address::Global).await?;
    let machine = Global::new(config.topology.clone(), config.policy.clone());
    let wiring = Wiring {
        address: Address::Global,
        senders: bus::regions(&config.topology, None),
        bus: &bus,
        clock: Clock::start(),
        policies: config.follow_policy(None),
    };
    let _mailbox = wiring.start(machine, NoDisk, |_| |task| match task {}).await?;
    monitoring::serve_scrapes(bus.nats.clone(), async || Ok(()));
    std::future::pending().await
}
