//! `sunward audit`: prints the region's audit log.

use clap::Args;
use sunward_domain::Duration;
use sunward_protocol::api::{AuditEntry, AuditRequest};
use sunward_runtime::wall_clock;

use crate::connect::connect;
use crate::terminal::{local_time, plain, with_local_times};

#[derive(Args)]
pub struct Options {
    /// Show the entries of this most recent period
    #[arg(long, value_name = "TIME", default_value = "7d")]
    last: Duration,
    /// Print each entry as one line of JSON
    #[arg(long)]
    json: bool,
}

pub async fn run(Options { last, json }: Options) -> anyhow::Result<()> {
    let client = connect().await?;
    let mut request = AuditRequest { since: Some(wall_clock() - last), cursor: None };
    let mut has_any = false;
    loop {
        let page = client.audit(&request).await?;
        for entry in &page.entries {
            say!("{}", if json { serde_json::to_string(entry)? } else { line(entry) });
        }
        has_any |= !page.entries.is_empty();
        request.cursor = page.cursor;
        if request.cursor.is_none() {
            break;
        }
    }
    if !has_any {
        note!("There are no audit entries that you can see in the last {last}.");
    }
    Ok(())
}

fn line(AuditEntry { at, team, user, action, details, error }: &AuditEntry) -> String {
    let word = |value: serde_json::Value| value.as_str().map_or(value.to_string(), str::to_owned);
    let who = team.as_ref().map_or(format!("operator {user}"), |team| format!("{user} of {team}"));
    let details: String =
        details.iter().map(|(name, value)| format!(" {name}={}", word(value.clone()))).collect();
    let error =
        error.map(|code| format!("  not done: {}", word(serde_json::json!(code)))).unwrap_or_default();
    plain(&format!("{}  {who}  {action}{}{error}", local_time(*at), with_local_times(&details)))
}
