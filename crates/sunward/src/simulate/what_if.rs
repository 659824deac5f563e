//! The changes to a scenario that can be tried from the command line.

use std::path::PathBuf;

use anyhow::Context;
use clap::Args;
use sunward_domain::ClusterName;
use sunward_simulator::Scenario;

const MAX_LOAD: f64 = 10.0;

#[derive(Args, Default)]
#[command(next_help_heading = "What-if changes, shown beside the unchanged scenario")]
pub struct WhatIf {
    /// Use this topology instead of the scenario's
    #[arg(long, value_name = "FILE")]
    topology: Option<PathBuf>,
    /// Give a cluster this many nodes. May be repeated
    #[arg(long, value_name = "CLUSTER=N", value_parser = parse_nodes)]
    nodes: Vec<(ClusterName, u32)>,
    /// Multiply the number of jobs by this factor, such as 0.8 or 1.25
    #[arg(long, value_name = "TIMES", value_parser = parse_load)]
    load: Option<f64>,
    /// Lower each job's time limit to this multiple of its run time, such as 1.25
    #[arg(long, value_name = "TIMES", value_parser = parse_limits)]
    limits: Option<f64>,
}

fn parse_nodes(text: &str) -> anyhow::Result<(ClusterName, u32)> {
    const FORM: &str = "give a cluster and a number of nodes, such as tokyo-a=12";
    let (cluster, nodes) = text.split_once('=').context(FORM)?;
    Ok((cluster.parse()?, nodes.trim().parse().ok().context(FORM)?))
}

fn parse_load(text: &str) -> Result<f64, String> {
    let load = text.trim().parse().ok().filter(|load| *load > 0.0 && *load <= MAX_LOAD);
    load.ok_or_else(|| format!("give a number above 0 and up to {MAX_LOAD}"))
}

fn parse_limits(text: &str) -> Result<f64, &'static str> {
    text.trim()
        .parse()
        .ok()
        .filter(|times| (1.0..=1000.0).contains(times))
        .ok_or("give a number from 1 to 1000")
}

impl WhatIf {
    pub fn describe(&self, changed: &Scenario) -> String {
        let topology = self.topology.iter().map(|path| format!("the fleet were {}", path.display()));
        let nodes = self.nodes.iter().map(|(cluster, nodes)| format!("{cluster} had {nodes} nodes"));
        let load = self.load.map(|_| format!("there were {} jobs", changed.jobs.len()));
        let limits = self.limits.map(|times| format!("no time limit were above {times} times the run time"));
        topology.chain(nodes).chain(load).chain(limits).collect::<Vec<_>>().join(", ")
    }

    pub fn apply(&self, scenario: &Scenario, seed: u64) -> anyhow::Result<Option<Scenario>> {
        if self.topology.is_none() && self.nodes.is_empty() && self.load.is_none() && self.limits.is_none() {
            return Ok(None);
        }
        let mut changed = scenario.clone();
        if let Some(path) = &self.topology {
            changed = changed.on_topology(path)?;
        }
        for (cluster, nodes) in &self.nodes {
            changed = changed.with_nodes(cluster, *nodes).map_err(anyhow::Error::msg).context("--nodes")?;
        }
        let changed = self.limits.into_iter().fold(changed, Scenario::with_limits);
        Ok(Some(self.load.into_iter().fold(changed, |changed, load| changed.with_load(load, seed))))
    }
}
