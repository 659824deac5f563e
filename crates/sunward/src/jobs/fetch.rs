//! `sunward fetch`: downloads a job's results or its checkpoint.

use std::path::PathBuf;

use anyhow::{Context, bail, ensure};
use clap::Args;
use sunward_domain::{JobId, JobState};
use sunward_files::{CHECKPOINT, OUTPUT, WORKDIR};

use crate::connect::connect;
use crate::terminal::{self, plain};

#[derive(Args)]
pub struct Options {
    id: JobId,
    /// A new or empty folder [default: ./ID]
    #[arg(long, short, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Download the job's last checkpoint instead of its results
    #[arg(long)]
    checkpoint: bool,
}

pub async fn run(Options { id, out, checkpoint }: Options) -> anyhow::Result<()> {
    let client = connect().await?;
    let job = client.status(&id).await?;
    ensure!(!job.summary.is_array, "{id} is an array; name one of its tasks, such as {id}.0");
    ensure!(
        !job.files_expired,
        "the files of {id} have been purged, or have expired under the policy's `jobs.keep_files`"
    );
    let was_cut_short = job.summary.state != JobState::Succeeded;
    let has_later_files = !checkpoint && was_cut_short && job.outputs.is_some() && job.checkpoint.is_some();
    let (files, top) = if checkpoint {
        (job.checkpoint.with_context(|| format!("{id} has committed no checkpoint"))?, CHECKPOINT)
    } else {
        // A job that did not succeed may have no outputs, but its last checkpoint holds the results
        // so far.
        let files = if was_cut_short { job.outputs.or(job.checkpoint) } else { job.outputs };
        let why = if !job.summary.terminal {
            "it has not ended"
        } else if was_cut_short {
            "it wrote nothing to $SUNWARD_OUTPUT_DIR or its working directory, or `sunward status` says why that was not stored"
        } else {
            "it wrote nothing to $SUNWARD_OUTPUT_DIR or its working directory, apart from ignored files"
        };
        (files.with_context(|| format!("{id} has no outputs: {why}"))?, OUTPUT)
    };
    let folder = out.unwrap_or_else(|| id.to_string().into());
    let is_free = std::fs::read_dir(&folder).map_or(!folder.exists(), |mut entries| entries.next().is_none());
    ensure!(is_free, "the folder {} is not empty; name a new folder with --out", folder.display());
    // If the job committed no checkpoint, its results include its checkpoint folder as the job left
    // it.
    let mut beside = vec![(WORKDIR, "workdir")];
    beside.extend(job.checkpoint.is_none().then_some((CHECKPOINT, "checkpoint-uncommitted")));
    let fetched =
        client.download(&id, files, top, &beside, &folder, terminal::transfer_bar("Fetching")).await;
    let fetched = match fetched {
        Err(sunward_client::Error::Files(error @ sunward_files::Error::Missing(_))) => bail!(
            "{error}; the files of {id} have been lost with a store's disk, so run it again with `sunward resubmit`"
        ),
        fetched => fetched?,
    };
    for (top, name) in &fetched.beside {
        let what = match *top {
            WORKDIR => "what the job wrote to its working directory",
            _ => "the job's checkpoint folder, which may hold an unfinished save,",
        };
        note!("{what} is in {}", folder.join(name).display());
    }
    if !fetched.ignored.is_empty() {
        note!("left out by the ignore rules: {}", plain(&fetched.ignored.join(", ")));
    }
    if has_later_files {
        note!(
            "these files are as the job left them, perhaps during a save; use --checkpoint for its last complete save"
        );
    }
    let entries = fetched.entries;
    note!("fetched {entries} {}, into this folder:", if entries == 1 { "file" } else { "files and folders" });
    say!("{}", folder.display());
    Ok(())
}
