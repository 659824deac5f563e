//! Trains the built-in weights of every network on synthetic series, and writes them to a folder.
//!
//!     cargo run --release --example pretrain -- models

use std::error::Error;
use std::path::PathBuf;
use std::time::Instant;

use sunward_forecast::{Corpus, Device, DeviceChoice, Fitted, Kind, Training};

fn main() -> Result<(), Box<dyn Error>> {
    let folder = PathBuf::from(std::env::args_os().nth(1).ok_or("give the folder to write the weights to")?);
    std::fs::create_dir_all(&folder)?;
    let training = Training { device: &Device::open(DeviceChoice::Auto)?, seed: 1, progress: &|_| {} };
    let corpus = Corpus::generate(1.0, training)?;
    // With a seed each, the networks see the examples in different orders, so their errors cancel better.
    for (kind, seed) in Kind::NETWORKS.into_iter().zip(1..) {
        let began = Instant::now();
        let model = Fitted::pretrain_on(&corpus, kind, Training { seed, ..training })?;
        model.save(&folder.join(format!("{kind}.safetensors")))?;
        println!("{kind:14} took {:.0?}", began.elapsed());
    }
    Ok(())
}
