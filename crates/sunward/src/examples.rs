//! The examples that end each command's help.

use clap::Command;

/// One to three examples for each command, keyed by the command's words. The tests split them at
/// spaces, so they cannot use quotes.
const EXAMPLES: &[(&str, &[&str])] = &[
    (
        "submit",
        &[
            "sunward submit --gpus 8 --time 12h --resumable --workdir . -- python3 train.py",
            "sunward submit --array 0-99%8 --after tokyo-42 -- python3 trial.py",
            "sunward submit -f job.yaml --dry-run",
        ],
    ),
    ("run", &["sunward run --gpus 2 --time 10m -- nvidia-smi", "sunward run -f job.yaml"]),
    ("resubmit", &["sunward resubmit tokyo-42 --time 12h", "sunward resubmit tokyo-43 --failed"]),
    ("status", &["sunward status tokyo-42", "sunward status tokyo-43.7 --json"]),
    ("list", &["sunward list --watch", "sunward list --all --json"]),
    (
        "logs",
        &["sunward logs -f --tail 20 tokyo-42", "sunward logs tokyo-42 --attempt 2 --rank 1 --timestamps"],
    ),
    ("wait", &["sunward wait tokyo-42"]),
    ("exec", &["sunward exec tokyo-42", "sunward exec tokyo-42 --rank 1 -- nvidia-smi"]),
    ("purge", &["sunward purge tokyo-42"]),
    ("cancel", &["sunward cancel tokyo-42 tokyo-43", "sunward cancel --name sweep --state pending"]),
    ("update", &["sunward update tokyo-42 --time 36h", "sunward update tokyo-42 --deadline 8h --priority 5"]),
    ("hold", &["sunward hold tokyo-42"]),
    ("release", &["sunward release tokyo-42"]),
    ("explain", &["sunward explain tokyo-42"]),
    ("migrate", &["sunward migrate tokyo-42 --to frankfurt"]),
    ("fetch", &["sunward fetch tokyo-42", "sunward fetch tokyo-42 --checkpoint --out latest"]),
    ("fleet", &["sunward fleet", "sunward fleet --json"]),
    ("drain", &["sunward drain tokyo-a-0", "sunward drain tokyo --force"]),
    ("undrain", &["sunward undrain tokyo-a-0"]),
    ("declare-lost", &["sunward declare-lost frankfurt"]),
    ("reclaim", &["sunward reclaim oregon-spot-1"]),
    (
        "price",
        &[
            "sunward price oregon-spot 4.50",
            "sunward price oregon-spot --nodes 0",
            "sunward price oregon-spot --reset",
        ],
    ),
    ("plan", &["sunward plan", "sunward plan --region tokyo", "sunward plan pause"]),
    ("plan pause", &["sunward plan pause"]),
    ("plan advise", &["sunward plan advise"]),
    ("plan resume", &["sunward plan resume"]),
    ("events", &["sunward events --follow"]),
    ("usage", &["sunward usage --by user,purchase", "sunward usage --month last --by team,region --csv"]),
    (
        "dashboard",
        &[
            "sunward dashboard",
            "sunward dashboard --clients fleet/clients/tokyo --listen 127.0.0.1:8080",
            "sunward dashboard --link https://sunward.example.com",
        ],
    ),
    ("reserve", &["sunward reserve jobs.csv --topology fleet.toml"]),
    ("up", &["sunward up", "sunward up --topology fleet.toml --policy policy.toml --dir trial --port 8000"]),
    ("demo", &["sunward demo"]),
    ("import", &["sunward import sacct.txt --timezone Asia/Tokyo --region tokyo --out jobs.csv"]),
    ("assess", &["sunward assess --site jp Asia/Tokyo jp.txt --site uk UTC uk.txt --out ours"]),
    (
        "simulate",
        &[
            "sunward simulate --report report.html",
            "sunward simulate scenario.toml --compare",
            "sunward simulate scenario.toml --nodes tokyo-a=60 --load 1.25",
        ],
    ),
    ("forecast", &["sunward forecast live tokyo", "sunward forecast predict gpus.csv --chart"]),
    (
        "forecast predict",
        &[
            "sunward forecast predict gpus.csv --timezone Asia/Tokyo --country JP",
            "sunward forecast predict gpus.csv --chart --svg week.svg",
        ],
    ),
    (
        "forecast backtest",
        &["sunward forecast backtest gpus.csv --test-from 2026-09-01T00:00Z --out all.csv"],
    ),
    ("forecast train", &["sunward forecast train gpus.csv --model prism --out prism.safetensors"]),
    ("forecast live", &["sunward forecast live", "sunward forecast live tokyo --svg load.svg"]),
    (
        "init",
        &[
            "sunward init --topology fleet.toml --policy policy.toml --out fleet",
            "sunward init --out fleet --renew",
        ],
    ),
    ("doctor", &["sunward doctor", "sunward doctor --site /etc/sunward/tokyo"]),
    ("record", &["sunward record backup tokyo --list"]),
    ("record backup", &["sunward record backup tokyo", "sunward record backup tokyo --list"]),
    ("record check", &["sunward record check --site /etc/sunward/oslo --dir /var/lib/sunward/oslo"]),
    ("record compact", &["sunward record compact --site /etc/sunward/oslo --dir /var/lib/sunward/oslo"]),
    ("record restore", &["sunward record restore --site /etc/sunward/oslo --dir /var/lib/sunward/oslo"]),
    ("record archive", &["sunward record archive --site /etc/sunward/oslo --dir /var/lib/sunward/oslo"]),
    ("audit", &["sunward audit --last 30d"]),
    ("global", &["sunward global --site /etc/sunward/global --metrics 127.0.0.1:9400"]),
    ("region", &["sunward region --site /etc/sunward/tokyo --dir /var/lib/sunward/tokyo"]),
    ("node", &["sunward node --site /etc/sunward/tokyo-a-0 --dir /var/lib/sunward/tokyo-a-0"]),
    ("schema", &["sunward schema", "sunward schema job"]),
    ("completions", &["sunward completions bash"]),
];

pub fn attach(root: Command) -> Command {
    attach_below(root, "")
}

fn attach_below(parent: Command, parents_path: &str) -> Command {
    parent.mut_subcommands(|command| {
        let path = format!("{parents_path} {}", command.get_name()).trim_start().to_owned();
        let command = attach_below(command, &path);
        let Some((_, examples)) = EXAMPLES.iter().find(|(own, _)| *own == path) else { return command };
        let heading = *command.get_styles().get_header();
        command.after_help(format!("{heading}Examples:{heading:#}\n  {}", examples.join("\n  ")))
    })
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;
    use crate::Cli;

    #[test]
    fn every_example_parses_as_the_command_that_shows_it() {
        for (path, examples) in EXAMPLES {
            assert!((1..=3).contains(&examples.len()), "{path}");
            for example in *examples {
                assert!(format!("{example} ").starts_with(&format!("sunward {path} ")), "{example}");
                assert_eq!(
                    Cli::try_parse_from(example.split(' ')).err().map(|error| error.to_string()),
                    None
                );
                assert!(example.len() <= 78, "{example} would wrap at 80 columns");
            }
        }
    }

    #[test]
    fn every_commands_help_ends_with_examples() {
        let root = attach(<Cli as clap::CommandFactory>::command());
        let mut commands: Vec<_> = root.get_subcommands().collect();

        while let Some(command) = commands.pop() {
            let help = command.clone().term_width(80).render_long_help().to_string();
            let ending = help.rsplit("\n\n").next().unwrap();
            assert!(ending.starts_with("Examples:\n  sunward "), "{} has none", command.get_name());
            commands.extend(command.get_subcommands());
        }
    }
}
