//! Tests of each fault that `sunward doctor` detects, and of the fix that it suggests.

use serde_json::Value;

use crate::deployed::*;
use crate::fleet::*;

/// Runs `sunward doctor`, and returns its warnings and faults in the form `verdict check: detail →
/// fix`.
pub fn problems(fleet: &Deployed, words: &str) -> String {
    let output = fleet.command(&format!("doctor --json {words}")).envs(&fleet.env).output().unwrap();
    let findings: Vec<Value> =
        serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{}", text(&output.stderr)));
    assert_eq!(output.status.success(), findings.iter().all(|finding| finding["verdict"] != "fault"));
    let line = |finding: &Value| {
        let [verdict, check, detail, mend] =
            ["verdict", "check", "detail", "mend"].map(|field| finding[field].as_str().unwrap());
        format!("{verdict} {check}: {detail} → {mend}\n")
    };
    findings.iter().filter(|finding| finding["verdict"] != "ok").map(line).collect()
}

#[track_caller]
fn assert_finds(problems: &str, wanted: &[&str]) {
    wanted.iter().for_each(|text| assert!(problems.contains(text), "{text:?} is not in:\n{problems}"));
}

#[test]
fn a_sound_fleet_has_no_fault_and_each_outage_is_named() {
    let mut fleet = Deployed::started(TOPOLOGY, "");
    for words in [
        "",
        "--site fleet/sites/tokyo --dir state/tokyo",
        "--site fleet/sites/hub",
        "--site fleet/sites/global",
    ] {
        assert!(!problems(&fleet, words).contains("fault"), "{}", problems(&fleet, words));
    }

    fleet.kill("oslo");
    assert_finds(&problems(&fleet, ""), &["fault regions: oslo does not answer"]);
    assert_finds(
        &problems(&fleet, "--site fleet/sites/oslo/nodes/oslo-a-0"),
        &["region oslo did not answer → start `sunward region`"],
    );
    for (process, folder, error_text) in [
        ("global", "global", "`sunward global` is not running"),
        ("tokyo-a-0", "tokyo/nodes/tokyo-a-0", "`sunward node` is not running"),
        ("nats-hub", "hub", "its NATS server does not listen"),
    ] {
        fleet.kill(process);
        assert_finds(&problems(&fleet, &format!("--site fleet/sites/{folder}")), &[error_text]);
    }
    fleet.kill("nats-tokyo");
    assert_finds(&problems(&fleet, ""), &["fault NATS: tls://127.0.0.1", "start its NATS server"]);
    assert_finds(&problems(&fleet, "--site fleet/sites/tokyo"), &["its NATS server does not listen"]);
}

#[test]
fn what_is_wrong_with_a_sites_files_is_named() {
    let provider = "provider = { kind = 'command', create = 'true', delete = 'true', list = 'echo no quota >&2; false' }";
    let rest = format!("{SPOT}{provider}\n[[secret]]\nname = 'token'\nteams = ['research']");
    let mut fleet = Deployed::started(&format!("{TOKYO}{rest}"), "");
    fleet.write("topology.toml", &format!("{TOKYO}store = 's3://bucket'\n{rest}"));
    fleet.init_again("--renew --valid-for 2d");
    let closed = format!(
        "AWS_ENDPOINT=http://127.0.0.1:{}\nAWS_ALLOW_HTTP=true\nAWS_ACCESS_KEY_ID=a\nAWS_SECRET_ACCESS_KEY=hunter2",
        free_ports()
    );
    fleet.write("fleet/sites/tokyo/environment", &closed);
    bash(&format!(
        "cd {}; chmod o+x . sites sites/tokyo; mkdir Asia; cp /usr/share/zoneinfo/Asia/Shanghai Asia/Tokyo",
        fleet.path("fleet").display()
    ));
    fleet.env.insert("TZDIR", fleet.path("fleet").display().to_string());

    let problems = problems(&fleet, "--site fleet/sites/tokyo");

    let wanted = [
        "warning certificates: this server's certificate expires at",
        "chmod o= fleet/sites/tokyo/environment",
        "differ by 60 minutes about Asia/Tokyo",
        "fault store: s3://bucket",
        "secrets/token",
        "fault providers: spot: its command ended with exit status: 1: no quota",
    ];
    assert_finds(&problems, &wanted);
    assert!(!problems.contains("hunter2"));
}

#[test]
fn a_login_with_too_much_or_too_little_is_found_out() {
    let fleet = Deployed::started(TOKYO, "");
    let config = fleet.read("fleet/sites/tokyo/nats.conf");

    for (own, other, error_text) in [
        ("sunward.v1.tokyo.research.user.>", ">", "may speak or listen as anyone"),
        ("_INBOX.tokyo.research.user.>", "nothing", "lacks one"),
        ("\"tokyo.research.user\"", "\"another\"", "the login was revoked"),
    ] {
        fleet.write("fleet/sites/tokyo/nats.conf", &config.replace(own, other));
        fleet.reload("nats-tokyo");
        assert_finds(&problems(&fleet, ""), &[error_text]);
    }
}

#[test]
fn a_clock_that_is_off_is_a_fault_and_a_slow_answer_is_not() {
    let mut findings = sunward_runtime::diagnostics::Findings::default();
    let now = sunward_runtime::wall_clock();
    let minutes = sunward_domain::Duration::minutes;

    for theirs in [now - minutes(1), now - minutes(7), now + minutes(60)] {
        findings.compare_clocks("oslo", theirs, now - minutes(2));
    }

    let details: Vec<_> = findings.0.iter().map(|finding| finding.detail.as_str()).collect();
    assert_eq!(details[..2], ["agrees with oslo", "oslo is 5m behind this machine"]);
    assert!(details[2].ends_with("ahead of this machine"));
}
