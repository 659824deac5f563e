//! Tests of `sunward import` and `sunward assess`.

use crate::fleet::*;

/// Returns `sacct` output for three days on one node. Each morning, `jobs` four-hour jobs each
/// request the whole node.
fn sacct(jobs: u32) -> String {
    let rows = (4..7).flat_map(|day| {
        (0..jobs).map(move |job| {
            let submit = format!("2027-01-0{day}T00:00:00");
            let start = format!("2027-01-0{day}T{:02}:00:00", 4 * job);
            format!("{day}{job}|\x1b[2J|nlp|COMPLETED|{submit}|{start}|04:00:00|05:00:00|1|gres/gpu=8\n")
        })
    });
    format!(
        "JobID|JobName|Account|State|Submit|Start|Elapsed|Timelimit|NNodes|AllocTRES\n{}",
        rows.collect::<String>()
    )
}

#[test]
fn a_gzipped_export_becomes_a_jobs_file_under_the_assumptions_given() {
    let folder = Fleet::unstarted(&[("jobs.txt", &sacct(1))]);
    bash(&format!(
        "cd {}; printf '41.0|\\xe9|nlp|||||||\\n' >> jobs.txt; gzip jobs.txt",
        folder.path("").display()
    ));

    let printed = json(
        &folder
            .ok("import jobs.txt.gz --out jobs.csv --timezone Asia/Tokyo --region tokyo --slack 1h --json"),
    );

    assert_eq!(printed["jobs"], 3, "{printed}");
    assert_eq!(printed["gpu_hours"], 96.0, "{printed}");
    assert_eq!(printed["skipped"][0]["kind"], "step", "{printed}");
    assert_eq!(
        folder.read("jobs.csv").lines().nth(1).unwrap(),
        "40,2027-01-03T15:00:00Z,tokyo,nlp,training,1,8,14400,18000,2027-01-03T21:00:00Z,,32,50"
    );
}

#[test]
fn a_file_that_will_not_do_is_refused_and_nothing_is_overwritten() {
    let cpus = sacct(1).replace("gres/gpu", "cpu");
    let wrong = sacct(1).replace("04:00:00", "\x1b[2J");
    let folder = Fleet::unstarted(&[("cpus.txt", &cpus), ("wrong.txt", &wrong), ("jobs.csv", "kept")]);

    for (file, error_text) in [
        ("cpus.txt", "AccountingStorageTRES"),
        ("wrong.txt", "wrong.txt: line 2: `elapsed`"),
        ("jobs.csv", "also an input"),
    ] {
        let printed = folder.refused(&format!("import {file} --out jobs.csv"));
        assert!(printed.contains(error_text), "{printed}");
        assert!(!printed.contains('\x1b'), "{printed}");
    }
    assert_eq!(folder.read("jobs.csv"), "kept");
}

#[test]
fn a_busy_site_and_a_quiet_one_give_a_saving_and_a_topology_to_start_from() {
    let folder = Fleet::unstarted(&[("tokyo.txt", &sacct(4)), ("oslo.txt", &sacct(1))]);
    let assess =
        "assess --site tokyo Asia/Tokyo tokyo.txt --site oslo America/Los_Angeles oslo.txt --out ours";

    let printed = folder.ok(assess);

    assert!(printed.contains("tokyo: 1 nodes of 8 GPUs"), "{printed}");
    assert!(printed.contains("A queue per region"), "{printed}");
    let runs =
        json(&folder.ok("simulate ours/scenario.toml --policy default --policy queue-per-region --json"));
    let spend = |run: usize| runs["runs"][run]["spend_usd"].as_f64().unwrap();
    assert!(spend(0) < spend(1) / 2.0, "{printed}");
    assert!(folder.read("ours/report.html").contains("Sites that only queue spend nothing"));
    folder.ok("simulate ours/scenario.toml --policy queues-alone --report again.html");
    assert!(folder.read("again.html").contains("would have spent $0 on"));
    assert!(printed.contains("Queues alone"));
    assert!(folder.read("again.html").contains("Assumed for 12 of the 12 jobs of tokyo: it may wait 4h"));
    folder.ok("init --topology ours/topology.toml --out fleet");
    assert!(folder.refused(assess).contains("may hold your changes"));
}

#[test]
fn sites_whose_days_do_not_meet_are_refused() {
    let folder = Fleet::unstarted(&[("a.txt", &sacct(1)), ("b.txt", &sacct(1).replace("2027", "2026"))]);

    assert!(
        folder.refused("assess --site a UTC a.txt --site b UTC b.txt --out ours").contains("the same days")
    );
}

#[test]
fn a_job_with_a_residency_can_run_at_its_own_site() {
    let jobs = "submit,runtime_s,gpus,residency\n2027-01-04 09:00,60,1,EU\n2027-01-05 09:00,60,1,";
    let folder = Fleet::unstarted(&[("jobs.csv", jobs)]);

    assert!(folder.ok("assess --site a UTC jobs.csv --out ours").contains("2 jobs in 1 region"));
}

#[test]
fn a_formula_or_an_escape_stays_text_in_the_files_that_are_written() {
    let jobs = "submit,runtime_s,gpus,residency\n2027-01-04 09:00,60,1,=1+1\n2027-01-05 09:00,60,1,";
    let folder = Fleet::unstarted(&[("jobs.csv", jobs)]);

    folder.ok("assess --site a UTC jobs.csv --out ours");
    let imported = folder.read("ours/jobs.csv");
    folder.write("ours/jobs.csv", &imported.replace("a.2,", "=1+1,").replace("a.3,", "\x1b[2J,"));
    folder.ok("simulate ours/scenario.toml --ledger ledger");

    assert!(imported.contains(",x-1-1,"), "{imported}");
    let ledger = folder.read("ledger/attempts.csv");
    assert!(ledger.contains("\n'=1+1,"), "{ledger}");
    assert!(ledger.contains("\n\\u{1b}[2J,"), "{ledger}");
}
