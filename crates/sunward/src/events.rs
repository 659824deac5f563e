//! `sunward events`: prints the fleet's recent scheduling decisions.

use std::time::Duration;

use clap::Args;
use sunward_protocol::api::Event;

use crate::connect::connect;
use crate::terminal::{exit_when_reader_closes, local_time, plain, with_local_times};

const POLL_INTERVAL: Duration = Duration::from_millis(500);

#[derive(Args)]
pub struct Options {
    /// Keep printing new events as they happen
    #[arg(long, short)]
    follow: bool,
    /// Print each event as one line of JSON
    #[arg(long)]
    json: bool,
}

pub async fn run(Options { follow, json }: Options) -> anyhow::Result<()> {
    let client = connect().await?;
    let mut cursor = None;
    let mut unreachable = Vec::new();
    let mut has_any = false;
    if follow {
        exit_when_reader_closes();
    }
    loop {
        let page = match client.events(cursor.clone()).await {
            Err(error) if follow && error.is_outage() => continue,
            page => page?,
        };
        page.gaps
            .iter()
            .for_each(|region| note!("warning: some events of {region} have expired and are not shown"));
        for region in page.unreachable.iter().filter(|region| !unreachable.contains(*region)) {
            note!("warning: {region} did not answer");
        }
        for event in &page.events {
            say!("{}", if json { serde_json::to_string(event)? } else { line(event) });
        }
        has_any |= !page.events.is_empty();
        cursor = Some(page.cursor);
        unreachable = page.unreachable;
        match (page.more, follow) {
            (true, _) => {}
            (false, true) => tokio::time::sleep(POLL_INTERVAL).await,
            (false, false) => break,
        }
    }
    if !has_any {
        note!("There are no events yet.");
    }
    Ok(())
}

fn line(Event { region, job, reason }: &Event) -> String {
    let job = job.as_ref().map(|job| format!("{job}: ")).unwrap_or_default();
    format!("{}  {region}  {job}{}", local_time(reason.at), plain(&with_local_times(&reason.text)))
}
