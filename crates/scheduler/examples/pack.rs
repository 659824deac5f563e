//! Measures how much of a cluster the production packer can fill. It follows the experiment of Weng et al.
//! (ATC '23), and reads the node and task lists of Alibaba's cluster-trace-gpu-v2023:
//!
//!     cargo run --release --example pack -- NODES.csv PODS.csv
//!
//! The last line of output is the percentage of GPUs that were allocated, averaged over ten seeds.

use std::collections::HashMap;
use std::error::Error;
use std::path::Path;
use std::process::ExitCode;
use std::time::Instant;

use rand::SeedableRng;
use rand::seq::{IndexedRandom, SliceRandom};
use rand_chacha::ChaCha8Rng;
use sunward_domain::{Bytes, Cpus, Gpus, NodeName, Shape, topology};
use sunward_formats::document::{self, FileError, Malformed};
use sunward_formats::table::{Row, read_table};
use sunward_protocol::agent::Hardware;
use sunward_scheduler::cluster::Packer;

const SEEDS: u64 = 10;
/// The GPUs that the tasks request in total, as a multiple of the cluster's capacity.
const DEMAND: f64 = 1.3;
const CLUSTER: &str =
    r#"{"name": "all", "purchase": "owned", "gpu_model": "any", "gpus_per_node": 64, "nodes": 0}"#;

struct Fleet {
    nodes: Vec<(NodeName, Hardware)>,
    models: HashMap<NodeName, String>,
}

#[derive(Clone)]
struct Task {
    shape: Shape,
    /// The GPU models that the task can use, or empty if it can use any.
    models: Vec<String>,
}

fn count(row: &Row, column: &str, most: u32) -> Result<u64, Malformed> {
    row.require(column, |row, column| row.count(column, most)).map(u64::from)
}

fn cpus_and_memory(row: &Row) -> Result<(Cpus, Bytes), Malformed> {
    Ok((
        Cpus::from_milli(count(row, "cpu_milli", u32::MAX)?),
        Bytes(count(row, "memory_mib", 1 << 28)? << 20),
    ))
}

fn read_fleet(path: &Path) -> Result<Fleet, FileError> {
    let mut models = HashMap::new();
    let nodes = read_table(path, &["sn", "cpu_milli", "memory_mib", "gpu", "model"], |row| {
        let name: NodeName = row.require("sn", Row::parse)?;
        let (cpus, memory) = cpus_and_memory(row)?;
        if models.insert(name.clone(), row.text("model").unwrap_or_default().to_lowercase()).is_some() {
            return Err(row.error("sn", format!("{name} is listed twice")));
        }
        Ok((
            name,
            Hardware {
                gpus: count(row, "gpu", 64)? as u16,
                cpus: Some(cpus),
                memory: Some(memory),
                ..Hardware::default()
            },
        ))
    })?;
    Ok(Fleet { nodes, models })
}

fn read_tasks(path: &Path) -> Result<Vec<Task>, FileError> {
    read_table(path, &["cpu_milli", "memory_mib", "num_gpu", "gpu_milli"], |row| {
        let devices = count(row, "num_gpu", 64)?;
        let share = count(row, "gpu_milli", 1000)?;
        let (cpus, memory) = cpus_and_memory(row)?;
        if devices > 1 && share < 1000 {
            return Err(row.error("gpu_milli", "must be 1000 for a task with several GPUs"));
        }
        let models = row
            .text("gpu_spec")
            .into_iter()
            .flat_map(|models| models.split('|'))
            .map(str::to_lowercase)
            .collect();
        Ok(Task { shape: Shape { nodes: 1, gpus: Gpus::from_milli(devices * share), cpus, memory }, models })
    })
}

/// The tasks in random order, followed by random repeats. The sequence ends before the total request would
/// exceed `demand` thousandths of a GPU.
fn arrivals(tasks: &[Task], demand: u64, seed: u64) -> Vec<&Task> {
    let mut random = ChaCha8Rng::seed_from_u64(seed);
    let mut shuffled: Vec<_> = tasks.iter().collect();
    shuffled.shuffle(&mut random);
    let copies = std::iter::from_fn(|| tasks.choose(&mut random));
    let mut asked = 0;
    let within_demand = |task: &&Task| {
        asked += task.shape.gpus.milli();
        asked <= demand
    };
    shuffled.into_iter().chain(copies).take_while(within_demand).collect()
}

fn run() -> Result<(), Box<dyn Error>> {
    let [_, nodes, tasks] = <[_; 3]>::try_from(std::env::args().collect::<Vec<_>>())
        .map_err(|_| "usage: pack NODES.csv PODS.csv")?;
    let fleet = read_fleet(nodes.as_ref())?;
    let tasks = read_tasks(tasks.as_ref())?;
    let capacity: u64 = fleet.nodes.iter().map(|(_, hardware)| u64::from(hardware.gpus) * 1000).sum();
    if capacity == 0 || tasks.iter().all(|task| task.shape.gpus.milli() == 0) {
        return Err("the nodes must have GPUs, and some task must ask for one".into());
    }
    let largest = fleet.nodes.iter().map(|(_, hardware)| hardware.gpus).max().unwrap_or_default();
    let cluster = topology::Cluster { gpus_per_node: largest, ..document::from_json(CLUSTER.as_bytes())? };
    let mut total = 0.0;
    for seed in 0..SEEDS {
        let mut packer = Packer::new(&cluster, &fleet.nodes);
        let began = Instant::now();
        let mut fits = |task: &&Task| {
            packer
                .place(task.shape, |node| task.models.is_empty() || task.models.contains(&fleet.models[node]))
                .is_some()
        };
        let placed = arrivals(&tasks, (capacity as f64 * DEMAND) as u64, seed).into_iter().filter(&mut fits);
        let percent =
            100.0 * placed.map(|task| task.shape.gpus.milli()).sum::<u64>() as f64 / capacity as f64;
        println!("seed {seed}: {percent:.2}% in {:.1?}", began.elapsed());
        total += percent;
    }
    println!("{:.2}", total / SEEDS as f64);
    Ok(())
}

fn main() -> ExitCode {
    if let Err(error) = run() {
        eprintln!("error: {error}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}
