//! Hints for users who type a Slurm command or flag.

use std::path::Path;

use clap::error::{ContextKind, ErrorKind};
use sunward_domain::Command;
use sunward_formats::document;

const COMMANDS: [(&[&str], &str); 7] = [
    (&["sbatch"], "use `sunward submit`"),
    (&["srun", "salloc"], "use `sunward run`"),
    (&["squeue", "queue"], "use `sunward list`"),
    (&["scancel"], "use `sunward cancel`"),
    (&["sinfo", "sshare"], "use `sunward fleet`"),
    (&["scontrol"], "use `sunward status`, `hold`, `release`, `update` or `drain`"),
    (&["sacct", "sreport"], "use `sunward list --all` or `sunward usage`"),
];
const FLAGS: [(&[&str], &str); 10] = [
    (
        &["--gres", "-G", "--gpus-per-node"],
        "use --gpus, as in --gpus 8 or --gpus h100:8; it is for each node",
    ),
    (
        &["-p", "--partition", "-q", "--qos"],
        "use --class for the kind of work, and --regions or --label for where",
    ),
    (&["-C", "--constraint"], "use --label NAME=VALUE"),
    (&["-A", "--account"], "your client file sets your team; use --project to divide its usage"),
    (&["-o", "--output", "--error"], "Sunward stores the output; read it with `sunward logs`"),
    (&["-n", "--ntasks", "--ntasks-per-node"], "the command runs once on each of --nodes"),
    (&["--requeue"], "Sunward always requeues a job that it preempts or moves"),
    (&["--mem-per-cpu", "--mem-per-gpu"], "use --mem; it is for each node"),
    (&["--wrap"], "put the command after --, as in -- sh -c 'a; b'"),
    (&["--mail-type", "--mail-user"], "your team is notified on NATS, and by the webhooks of the policy"),
];

/// Returns the Sunward equivalent of an unknown Slurm command or flag. It replaces the parser's
/// error, whose suggestion of a similar name would mislead.
pub fn hint(usage: &clap::Error, submits: bool) -> Option<String> {
    let (typed, known) = match usage.kind() {
        ErrorKind::InvalidSubcommand => (ContextKind::InvalidSubcommand, &COMMANDS[..]),
        ErrorKind::UnknownArgument if submits => (ContextKind::InvalidArg, &FLAGS[..]),
        _ => return None,
    };
    let typed = usage.get(typed)?.to_string();
    let (_, fix) = known.iter().find(|(words, _)| words.contains(&typed.as_str()))?;
    Some(format!("error: there is no {typed}; {fix}"))
}

/// Warns if the job's command names a local script that will not be uploaded, or that has `#SBATCH`
/// lines.
pub fn warn_of_script(Command(words): &Command, is_uploaded: bool) {
    let is_here = |word: &&String| Path::new(word).is_relative() && Path::new(word).is_file();
    let Some(script) = words.iter().take(2).find(is_here) else { return };
    let name = crate::terminal::plain(script);
    if !is_uploaded {
        note!("warning: {name} is in this folder, but the job starts in an empty one; add --workdir .");
    }
    if document::read_text(Path::new(script), 1 << 20).is_ok_and(|text| text.contains("\n#SBATCH")) {
        note!("warning: the #SBATCH lines of {name} are ignored; give them as flags, or in a job file");
    }
}
