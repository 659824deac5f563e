//! Load on the API, from clients that submit and query jobs.

use std::path::Path;
use std::time::Duration;

use futures::future::try_join_all;
use futures::{StreamExt, TryStreamExt, stream};
use serde_json::{Value, json};
use sunward_client::{Client, Error, read_client_file};
use sunward_domain::{Command, GpuRequest, Gpus, JobId, JobSpec};
use sunward_protocol::api::ListRequest;
use tokio::time::Instant;

use crate::quantile_ms;

const GPUS: [u64; 7] = [1, 1, 1, 2, 2, 4, 8];

/// A job that is unique to `number`. On an emulated node it runs for one to five minutes.
fn job(number: usize) -> JobSpec {
    let seconds = 60 + number * 31 % 240;
    JobSpec {
        name: Some(format!("trial-{number}")),
        command: Command(vec!["sleep".into(), seconds.to_string()]),
        gpus: GpuRequest { amount: Gpus::whole(GPUS[number % GPUS.len()]), models: None },
        time: Some(sunward_domain::Duration::hours(1 + number as i64 % 12)),
        ..JobSpec::default()
    }
}

pub async fn submit(file: &Path, clients: usize, jobs: usize, is_instant: bool) -> anyhow::Result<Value> {
    let file = read_client_file(file)?;
    let connections = try_join_all((0..clients).map(|_| Client::connect(&file))).await?;
    let began = Instant::now();
    let submit_share = async |(first, client): (usize, &Client)| {
        for number in (first..jobs).step_by(clients) {
            let mut job = job(number);
            if is_instant {
                job.command.0[1] = "0".into();
            }
            client.submit(job, None).await?;
        }
        Ok::<_, Error>(())
    };
    try_join_all(connections.iter().enumerate().map(submit_share)).await?;
    Ok(json!({ "per_second": jobs as f64 / began.elapsed().as_secs_f64() }))
}

pub async fn probe(file: &Path, seconds: u32) -> anyhow::Result<Value> {
    let client = Client::connect(&read_client_file(file)?).await?;
    let newest = client.submit(job(0), None).await?;
    let any_job =
        |number: usize| JobId { serial: 1 + number as u64 * 7919 % newest.serial, ..newest.clone() };
    let page = |number| ListRequest { cursor: Some(any_job(number).to_string()), ..ListRequest::default() };
    let (submit, status, list) = futures::try_join!(
        p99_ms(100, seconds, async |number| client.submit(job(number), None).await),
        p99_ms(100, seconds, async |number| client.status(&any_job(number)).await),
        p99_ms(4, seconds, async |number| client.list_page(&page(number * 101)).await),
    )?;
    Ok(json!({ "submit_p99_ms": submit, "status_p99_ms": status, "list_p99_ms": list }))
}

/// Sends requests at a fixed rate, and returns their p99 latency in milliseconds. Latency is measured from
/// each request's scheduled time, so a stall counts against every request that it delays.
async fn p99_ms<T>(
    per_second: u32,
    seconds: u32,
    request: impl AsyncFn(usize) -> Result<T, Error>,
) -> Result<f64, Error> {
    let began = Instant::now();
    let time = async |number: u32| {
        let due = began + Duration::from_secs(1) * number / per_second;
        tokio::time::sleep_until(due).await;
        request(number as usize).await.map(|_| due.elapsed())
    };
    let requests = stream::iter(0..per_second * seconds).map(time).buffer_unordered(per_second as usize);
    Ok(quantile_ms(&mut requests.try_collect::<Vec<_>>().await?, 0.99))
}
