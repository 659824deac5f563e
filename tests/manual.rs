//! Runs the shell blocks of the README and the manual exactly as written, one page at a time.

use std::fs;

use crate::fleet::*;

/// The shell prelude for each page. Commands that a reader would run in another terminal run in the
/// background, on the test's ports. `make` and `cargo` are stubbed because they would rebuild the
/// binary under test, and `sacct` because it needs Slurm.
const SHELL: &str = r#"
set -o pipefail
trap 'kill $(jobs -p) 2>/dev/null || true; wait' EXIT
until_there() { until [ -s "$1" ]; do kill -0 $!; sleep 0.05; done; }
sunward() {
    case "$*" in
    up*) "$SUNWARD" "$@" --port $PORT & until_there "$fleet/client.json" ;;
    dashboard*--clients*) "$SUNWARD" "${@/:8080/:0}" 2>served & until_there served; grep Serving served ;;
    *) "$SUNWARD" "$@" ;;
    esac
}
make() { command make --dry-run -C "$REPOSITORY" "$@"; }
cargo() { test -e "${@: -1}/Cargo.toml"; }
sacct() {
    echo 'JobID|Account|State|Submit|Start|Elapsed|Timelimit|NNodes|AllocTRES'
    for day in {04..12}; do echo "$day|nlp|COMPLETED|2027-01-${day}T09:00:00|2027-01-${day}T09:00:00|04:00:00|05:00:00|1|gres/gpu=8"; done
}
fleet=$XDG_STATE_HOME/sunward/fleet
mkdir work; cd work; ln -s "$REPOSITORY"/{crates,deploy} .; cp -r "$REPOSITORY/examples" .
"#;
const A_FLEET: &str = "sunward up";
const AN_OPERATOR: &str = "sunward up; export SUNWARD_CLIENT=$fleet/clients/operator.json";

/// The blocks to skip, as (page, start of the block). They need more than this machine, or are not
/// meant for a reader's shell.
const NOT_RUN_HERE: [(&str, &str); 10] = [
    // `runbooks.rs` runs these on a deployed fleet.
    ("docs/operating/runbooks.md", ""),
    // `installation.rs` runs the whole deployment guide, in containers.
    ("docs/operating/deploy.md", ""),
    // `gpus.rs` runs its script.
    ("docs/operating/hardware.md", "make gpu-check"),
    // The compose, container, Kubernetes and recovery tests run equivalent commands.
    ("docs/operating/fleet.md", "cd deploy"),
    ("docs/operating/nodes.md", "sunward submit --image"),
    ("docs/operating/providers.md", "kubectl"),
    ("docs/operating/recovery.md", "sudo"),
    ("docs/guides/python.md", "pip install"),
    ("docs/design/queue.md", "cargo run"),
    ("docs/development.md", "scripts/"),
];

fn blocks_of(page: &str) -> Vec<String> {
    let text = fs::read_to_string(repository().join(page)).unwrap();
    let blocks = text.split("```").skip(1).step_by(2).filter_map(|block| block.strip_prefix("sh\n"));
    let is_run =
        |block: &&str| !NOT_RUN_HERE.iter().any(|(own, start)| *own == page && block.starts_with(start));
    blocks.filter(is_run).map(str::to_owned).collect()
}

/// Runs a page's shell blocks, and returns their output. The script `before` sets up whatever the
/// page assumes.
#[track_caller]
fn follow(page: &str, before: &str) -> String {
    run(&format!("{before}\n{}", blocks_of(page).concat()))
}

#[track_caller]
fn run(script: &str) -> String {
    let workspace = Fleet::unstarted(&[]);
    let home = workspace.path("");
    let repository = repository();
    let port = workspace.port;
    bash(&format!(
        "unset SUNWARD_CLIENT; export XDG_STATE_HOME={0}; cd {0}; SUNWARD={SUNWARD} REPOSITORY={1} PORT={port}{SHELL}{script}",
        home.display(),
        repository.display()
    ))
}

/// Returns the paths of the README and every page under `docs/`, relative to the repository's root.
fn pages() -> Vec<String> {
    let mut pages = vec!["README.md".to_owned()];
    let mut folders = vec!["docs".to_owned()];
    while let Some(folder) = folders.pop() {
        for entry in fs::read_dir(repository().join(&folder)).unwrap().map(Result::unwrap) {
            let path = format!("{folder}/{}", entry.file_name().display());
            if entry.path().is_dir() {
                folders.push(path);
            } else if path.ends_with(".md") {
                pages.push(path);
            }
        }
    }
    pages
}

#[test]
fn every_page_with_commands_is_followed_by_a_test() {
    let tests = include_str!("manual.rs").split_once("#[test]").unwrap().1;

    for page in pages().iter().filter(|page| !blocks_of(page).is_empty()) {
        assert!(tests.contains(&format!("(\"{page}\"")), "{page}");
    }
}

#[test]
fn every_link_leads_to_a_file_and_a_heading_and_the_readme_lists_every_page() {
    let read = |path: &std::path::Path| fs::read_to_string(path).unwrap();
    let anchor = |heading: &str| {
        let words = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
        words.replace(|c: char| !c.is_alphanumeric() && !"-_".contains(c), "")
    };
    for page in pages() {
        let path = repository().join(&page);
        let text = read(&path);
        for link in text.split("](").skip(1).map(|rest| rest.split_once(')').unwrap().0) {
            let (file, place) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { path.clone() } else { path.with_file_name(file) };
            assert!(link.starts_with("https://") || target.exists(), "{page}: {link}");
            let is_there =
                || read(&target).lines().any(|line| line.starts_with('#') && anchor(line) == place);
            assert!(place.is_empty() || is_there(), "{page}: {link}");
        }
        assert!(
            page == "README.md" || read(&repository().join("README.md")).contains(&format!("({page})")),
            "{page}"
        );
    }
}

#[test]
fn the_readme_moves_a_job_and_writes_a_report() {
    let printed = follow("README.md", "");

    for wanted in [
        "/?token=",
        "resuming at step",
        "in frankfurt",
        "handed off from tokyo to frankfurt",
        "GPU-HOURS",
        "report.html",
    ] {
        assert!(printed.contains(wanted), "{wanted} is not in {printed}");
    }
}

#[test]
fn the_pages_on_jobs() {
    let files = "echo 'command: echo trained' > job.yaml; echo 'echo $SUNWARD_JOB_ID' > train.sh";

    assert!(follow("docs/guides/jobs.md", &format!("{A_FLEET}; {files}")).contains("trained"));
    assert!(follow("docs/start/slurm.md", &format!("{A_FLEET}; {files}")).contains("succeeded"));
}

#[test]
fn the_page_on_checkpoints() {
    let save = format!(
        "echo 1 > $SUNWARD_CHECKPOINT_DIR/step\n{}sleep 600",
        blocks_of("docs/guides/checkpoints.md").concat()
    );

    let printed = run(&format!(
        "{A_FLEET}; sunward submit -- sh -c '{save}'; until sunward status tokyo-1 | grep ^checkpoint; do sleep 0.1; done"
    ));

    assert!(printed.contains("2 B, committed "), "{printed}");
}

#[test]
fn the_pages_for_operators() {
    assert!(
        follow("docs/operating/fleet.md", "export SUNWARD_CLIENT=$fleet/clients/operator.json")
            .contains("tokyo-a-0")
    );
    assert!(follow("docs/operating/spending.md", AN_OPERATOR).contains("$4.50"));
    let lose = r#"kill -STOP $(grep '"region/frankfurt"' $fleet/pids.json | tr -dc 0-9)"#;
    assert!(follow("docs/operating/recovery.md", &format!("{AN_OPERATOR}; {lose}")).contains("backups/v1"));
    assert!(follow("docs/guides/usage.md", &format!("{A_FLEET}; sunward run -- true")).contains("research"));
}

#[test]
fn the_page_on_the_dashboard() {
    let printed = follow("docs/guides/dashboard.md", &format!("{A_FLEET}; ln -s $fleet fleet"));

    assert!(printed.contains("Serving 3 logins"), "{printed}");
    assert!(printed.contains("https://sunward.example.com/?token="), "{printed}");
}

#[test]
fn the_page_on_monitoring() {
    if has_program("promtool") {
        let server = "prometheus() { promtool check config ${1#*=} && grep -q instance $(dirname ${1#*=})/targets.json; }";

        assert!(follow("docs/operating/monitoring.md", server).contains("SUCCESS"));
    }
}

#[test]
fn the_pages_on_histories_and_simulations() {
    let assess = blocks_of("docs/start/importing.md").concat();

    let printed =
        follow("docs/guides/simulation.md", &format!("sacct > oslo.txt; touch mine.toml\n{assess}"));

    assert!(printed.contains("Wrote jobs.csv"), "{printed}");
    assert!(printed.contains("What if: tokyo-owned had 60 nodes"), "{printed}");
}

#[test]
#[ignore = "SKIPPED: trains models; run `make test-full`"]
fn the_page_on_forecasting() {
    let series = "(echo time,gpus; for hour in {0..600}; do echo $((1786500000 + hour * 3600)),$((hour % 24)); done) > gpus.csv";
    let history = "echo 'planner.hour = \"1s\"' > fast.toml; sunward up --policy fast.toml; sleep 3";

    assert!(
        follow("docs/guides/forecasting.md", &format!("{series}; {history}")).contains("time,p10,p50,p90")
    );
}
