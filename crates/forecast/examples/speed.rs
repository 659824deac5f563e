//! Measures how long each model takes to train and to forecast on one core. With a GPU, it also times the
//! models there, and fails unless the same weights give the same forecast on both devices.
//!
//!     cargo run --release --example speed [-- SERIES.csv]

use std::error::Error;
use std::time::Instant;

use sunward_domain::Timestamp;
use sunward_domain::demand::{Quantiles, Step, Tz};
use sunward_forecast::{Calendar, Device, DeviceChoice, Fitted, Kind, Model, Past, Series, Training};

const FORECASTS: usize = 101;
/// The largest allowed difference between the CPU's and the GPU's forecasts, as a fraction of the largest
/// value.
const TOLERANCE: f32 = 1e-3;

type Outcome<T> = Result<T, Box<dyn Error>>;

fn main() -> Outcome<()> {
    let calendar = Calendar::new(Tz::UTC, None);
    let series = match std::env::args_os().nth(1) {
        Some(path) => Series::read(path.as_ref(), Step::Hour, &calendar)?.0,
        None => {
            let gpus = |hour: usize| (100 + hour % 24 * 5 + hour * hour % 37) as f32;
            Series::new(Timestamp::default(), Step::Hour, (0..8 * 168).map(gpus).collect(), &calendar)
        }
    };
    let gpu = cfg!(feature = "cuda").then(|| Device::open(DeviceChoice::Cuda)).transpose()?;
    if gpu.is_none() {
        println!(
            "*** SKIPPED on the GPU: this build has no CUDA; run `make cuda-check` on a machine with one ***"
        );
    }
    for (kind, name) in Kind::ALL {
        let on_cpu = measure(&format!("{name} on the CPU"), kind, series.past(), &Device::CPU)?;
        if let Some(gpu) = &gpu {
            measure(&format!("{name} on the GPU"), kind, series.past(), gpu)?;
            compare(&on_cpu, series.past(), gpu)?;
        }
    }
    Ok(())
}

fn measure(label: &str, kind: Kind, past: Past, device: &Device) -> Outcome<Fitted> {
    let began = Instant::now();
    let model = Fitted::train(kind, past, Training { device, seed: 1, progress: &|_| {} })?;
    let training = began.elapsed().as_secs_f32();
    let mut times = Vec::new();
    for _ in 0..FORECASTS {
        let began = Instant::now();
        model.forecast(past)?;
        times.push(began.elapsed());
    }
    times.sort();
    let forecast = times[FORECASTS / 2].as_secs_f32() * 1000.0;
    println!("{label:26} trains in {training:5.2} s, forecasts in {forecast:5.2} ms");
    Ok(model)
}

fn compare(on_cpu: &Fitted, past: Past, gpu: &Device) -> Outcome<()> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("model.safetensors");
    on_cpu.save(&path)?;
    let levels =
        |forecast: Vec<Quantiles>| forecast.into_iter().flat_map(Quantiles::levels).collect::<Vec<_>>();
    let expected = levels(on_cpu.forecast(past)?);
    let found = levels(Fitted::load(&path, gpu)?.forecast(past)?);
    let difference = expected.iter().zip(found).map(|(cpu, gpu)| (cpu - gpu).abs()).fold(0.0, f32::max);
    println!("{:26} the two differ by at most {difference:.6} GPUs", "");
    if difference > TOLERANCE * expected.into_iter().fold(0.0, f32::max) {
        return Err(format!("{} forecasts differently on the GPU", on_cpu.kind()).into());
    }
    Ok(())
}
