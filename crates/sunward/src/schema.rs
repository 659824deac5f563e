//! `sunward schema`: JSON Schemas, generated from the types that parse the files, requests and
//! replies.

use anyhow::Context;
use clap::Args;
use schemars::{Schema, schema_for};
use sunward_domain::{JobSpec, Policy, Topology, validation};
use sunward_protocol::api;

use crate::terminal;

#[derive(Args)]
pub struct Options {
    /// A schema name, such as job, topology or job.submit.request. Omit it to list the names
    name: Option<String>,
}

fn schemas() -> Vec<(&'static str, Schema)> {
    vec![
        ("job", schema_for!(JobSpec)),
        ("topology", schema_for!(Topology)),
        ("policy", schema_for!(Policy)),
        ("client", schema_for!(api::ClientFile)),
        ("notification", schema_for!(api::Notification)),
        ("error", schema_for!(api::Failure)),
        ("job.submit.request", schema_for!(api::SubmitRequest)),
        ("job.submit.reply", schema_for!(api::Submitted)),
        ("job.resubmit.request", schema_for!(api::ResubmitRequest)),
        ("job.resubmit.reply", schema_for!(api::Submitted)),
        ("job.preview.request", schema_for!(api::SubmitRequest)),
        ("job.preview.reply", schema_for!(api::Preview)),
        ("job.update.request", schema_for!(api::UpdateRequest)),
        ("job.update.reply", schema_for!(api::JobStatus)),
        ("job.status.request", schema_for!(api::JobRequest)),
        ("job.status.reply", schema_for!(api::JobStatus)),
        ("job.list.request", schema_for!(api::ListRequest)),
        ("job.list.reply", schema_for!(api::JobPage)),
        ("job.logs.request", schema_for!(api::LogsRequest)),
        ("job.logs.reply", schema_for!(api::LogPage)),
        ("job.cancel.request", schema_for!(api::JobRequest)),
        ("job.cancel.reply", schema_for!(api::JobStatus)),
        ("job.purge.request", schema_for!(api::JobRequest)),
        ("job.purge.reply", schema_for!(api::JobStatus)),
        ("job.migrate.request", schema_for!(api::MigrateRequest)),
        ("job.migrate.reply", schema_for!(api::JobStatus)),
        ("job.explain.request", schema_for!(api::JobRequest)),
        ("job.explain.reply", schema_for!(api::Explanation)),
        ("job.exec.request", schema_for!(api::ExecRequest)),
        ("job.exec.reply", schema_for!(api::ExecReply)),
        ("audit.list.request", schema_for!(api::AuditRequest)),
        ("audit.list.reply", schema_for!(api::AuditPage)),
        ("fleet.status.request", schema_for!(api::FleetRequest)),
        ("fleet.status.reply", schema_for!(api::Fleet)),
        ("fleet.drain.request", schema_for!(api::Drain)),
        ("fleet.drain.reply", schema_for!(api::Drain)),
        ("fleet.undrain.request", schema_for!(api::Drain)),
        ("fleet.undrain.reply", schema_for!(api::Drain)),
        ("region.forecast.request", schema_for!(api::RegionRequest)),
        ("region.forecast.reply", schema_for!(api::RegionForecast)),
        ("region.lost.request", schema_for!(api::LostRequest)),
        ("region.lost.reply", schema_for!(api::Fleet)),
        ("region.backup.request", schema_for!(api::BackupRequest)),
        ("region.backup.reply", schema_for!(api::Backups)),
        ("node.reclaim.request", schema_for!(api::ReclaimRequest)),
        ("node.reclaim.reply", schema_for!(api::Reclaimed)),
        ("cluster.price.request", schema_for!(api::PriceRequest)),
        ("cluster.price.reply", schema_for!(api::ClusterStatus)),
        ("plan.status.request", schema_for!(api::RegionRequest)),
        ("plan.status.reply", schema_for!(api::FleetPlan)),
        ("plan.mode.request", schema_for!(api::ModeRequest)),
        ("plan.mode.reply", schema_for!(api::FleetPlan)),
        ("event.list.request", schema_for!(api::EventsRequest)),
        ("event.list.reply", schema_for!(api::EventPage)),
        ("usage.list.request", schema_for!(api::UsageRequest)),
        ("usage.list.reply", schema_for!(api::UsagePage)),
    ]
}

pub fn run(options: &Options) -> anyhow::Result<()> {
    let schemas = schemas();
    let names = || schemas.iter().map(|(name, _)| *name);
    let Some(wanted) = &options.name else {
        names().for_each(|name| say!("{name}"));
        return Ok(());
    };
    let unknown = || {
        format!(
            "there is no schema {wanted:?}; the nearest is {}",
            validation::nearest(wanted, names()).unwrap_or_default()
        )
    };
    terminal::json(&schemas.iter().find(|(name, _)| name == wanted).with_context(unknown)?.1);
    Ok(())
}
