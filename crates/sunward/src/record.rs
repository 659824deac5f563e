//! `sunward record`: backup and maintenance of a region's state database.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::bail;
use backon::BackoffBuilder;
use clap::{Args, Subcommand};
use sunward_connection::QUICK_BACKOFF;
use sunward_domain::{Bytes, RegionName};
use sunward_protocol::api::{Backup, BackupRequest};
use sunward_runtime::AgentConfig;
use sunward_runtime::admin::{Checked, RegionAdmin, Restored, Source};

use crate::connect::connect;
use crate::format::Format;
use crate::terminal::{headed_table, local_time, plain};

#[derive(Subcommand)]
pub enum Command {
    /// Back up a running region's state database now, in addition to its scheduled backups
    /// (operators only)
    Backup {
        /// The region to back up [default: the region of your client file]
        region: Option<RegionName>,
        /// List the existing backups without making one
        #[arg(long)]
        list: bool,
        #[command(flatten)]
        format: Format,
    },
    /// Check a stopped region's state database, backups and unfinished jobs' files for damage
    Check {
        #[command(flatten)]
        folders: RegionFolders,
        #[command(flatten)]
        format: Format,
    },
    /// Rewrite a stopped region's state database to free the disk space that old jobs used
    Compact(RegionFolders),
    /// Restore a stopped region's state database from its second copy or a backup. When started, the region adopts
    /// jobs that are still running
    Restore {
        #[command(flatten)]
        folders: RegionFolders,
        /// A file, or the name of a backup in the region's store [default: the second copy in
        /// other regions, and the newest undamaged backup]
        #[arg(long, value_name = "BACKUP")]
        from: Option<PathBuf>,
        /// Start from an empty database, and recover only what the nodes and other regions know
        #[arg(long, conflicts_with = "from")]
        empty: bool,
        /// Restore even if the current database is undamaged. It is moved aside, not deleted
        #[arg(long)]
        force: bool,
        #[command(flatten)]
        format: Format,
    },
    /// Print the jobs that a region has archived, one line of `status --json` for each
    Archive(RegionFolders),
}

/// A region's folders, given with the same flags as to `sunward region`.
#[derive(Args)]
pub struct RegionFolders {
    /// The configuration folder that `sunward init` wrote for the region
    #[arg(long)]
    site: PathBuf,
    /// The folder that holds the region's state database
    #[arg(long)]
    dir: PathBuf,
    /// Set this if the region runs with --emulate
    #[arg(long)]
    emulate: bool,
}

impl RegionFolders {
    fn open(&self) -> anyhow::Result<RegionAdmin> {
        Ok(RegionAdmin::open(&AgentConfig::load(&self.site, None)?, &self.dir, self.emulate)?)
    }
}

impl Command {
    pub fn site(&self) -> Option<&Path> {
        match self {
            Self::Backup { .. } => None,
            Self::Check { folders, .. }
            | Self::Restore { folders, .. }
            | Self::Compact(folders)
            | Self::Archive(folders) => Some(&folders.site),
        }
    }

    pub async fn run(self) -> anyhow::Result<ExitCode> {
        match self {
            Self::Backup { region, list, format } => {
                format.print(&back_up(region, list).await?, |backups| show_backups(backups))
            }
            Self::Check { folders, format } => {
                let checked = folders.open()?.check().await?;
                format.print(&checked, show_check);
                return Ok(if checked.faults.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE });
            }
            Self::Compact(folders) => {
                let [before, after] = folders.open()?.compact()?.map(|bytes| Bytes(bytes).rounded());
                say!("Compacted the state database from {before} to {after}");
            }
            Self::Restore { folders, from, empty, force, format } => {
                let source = if empty { Source::Nothing } else { from.map_or(Source::Newest, Source::Named) };
                format.print(&folders.open()?.restore(source, force).await?, show_restore);
            }
            Self::Archive(folders) => {
                folders.open()?.archive(|job| say!("{}", serde_json::json!(job))).await?
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}

async fn back_up(region: Option<RegionName>, only_lists: bool) -> anyhow::Result<Vec<Backup>> {
    let client = connect().await?;
    let mut delays = QUICK_BACKOFF.build();
    let first = client.backups(&BackupRequest { region: region.clone(), now: !only_lists }).await?;
    if only_lists {
        first.failure.iter().for_each(|failure| note!("The last backup failed: {}", plain(failure)));
        return Ok(first.backups);
    }
    loop {
        tokio::time::sleep(delays.next().expect("the back-off is unlimited")).await;
        let mut now = client.backups(&BackupRequest { region: region.clone(), now: false }).await?;
        let is_new = |backup: &Backup| backup.taken_at >= first.as_of && !first.backups.contains(backup);
        if let Some(newest) = now.backups.pop().filter(is_new) {
            return Ok(vec![newest]);
        }
        if let Some(failure) = now.failure {
            bail!("the backup failed: {failure}");
        }
    }
}

fn show_backups(backups: &[Backup]) {
    let row = |backup: &Backup| {
        [local_time(backup.taken_at), Bytes(backup.bytes).rounded().to_string(), backup.name.clone()]
    };
    headed_table(["TAKEN", "SIZE", "NAME"], backups.iter().map(row));
}

fn show_check(Checked { jobs, unfinished, file_sets, backups, faults }: &Checked) {
    say!("The state database is undamaged, with {jobs} jobs, of which {unfinished} are unfinished.");
    say!("Read {file_sets} sets of job files and {backups} backups: {} damaged or missing.", faults.len());
    faults.iter().for_each(|fault| say!("  {}", plain(fault)));
}

fn show_restore(Restored { taken_at, origin, jobs, skipped, set_aside }: &Restored) {
    skipped.iter().for_each(|backup| note!("Skipped {}", plain(backup)));
    match origin.as_ref().zip(*taken_at) {
        Some((origin, time)) => say!("Restored {jobs} jobs from {origin}, as of {}.", local_time(time)),
        None => say!("Created an empty state database."),
    }
    set_aside.iter().for_each(|folder| say!("Moved the previous database to {}.", folder.display()));
    say!(
        "Start the region. It accepts jobs once its nodes and the other regions have replied; `sunward fleet` lists those that have not."
    );
}
