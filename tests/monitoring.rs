//! Tests of metrics, health checks and logs, and of the alert rules and Grafana panels that use
//! them.

use std::collections::BTreeSet;
use std::process::Stdio;

use nix::sys::signal::Signal;

use crate::fleet::*;
use crate::http;

fn monitored(policy: &str) -> Fleet {
    let mut fleet = Fleet::unstarted(&[("topology.toml", TOPOLOGY), ("policy.toml", policy)]);
    fleet.more_flags = "--metrics";
    fleet.bring_up();
    fleet
}

/// Returns each agent's name and metrics URL.
fn targets(fleet: &Fleet) -> Vec<(String, String)> {
    let listed = json(&fleet.read("fleet/targets.json"));
    let target = |it: &serde_json::Value| {
        (
            it["labels"]["instance"].as_str().unwrap().into(),
            format!("http://{}", it["targets"][0].as_str().unwrap()),
        )
    };
    listed.as_array().unwrap().iter().map(target).collect()
}

fn metric_names(text: &str) -> BTreeSet<&str> {
    let words = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    words.filter(|word| word.starts_with("sunward_")).collect()
}

#[test]
fn promtool_accepts_every_agents_metrics_and_the_rules_and_panels_name_only_those() {
    if !has_program("promtool") {
        return;
    }
    let fleet = monitored("webhook = [{ name = 'chat', on = ['at-risk'] }]");
    fleet.run("", "true");
    let id = fleet.submit("--gpus 3", "echo up; sleep 600");
    fleet.await_log(&id, "up");
    let mut all = String::new();
    let deploy = repository().join("deploy/monitoring");

    for (name, url) in targets(&fleet) {
        let metrics = http::get(&format!("{url}/metrics")).body;
        fleet.write(&name, &metrics);
        bash(&format!("promtool check metrics < {}", fleet.path(&name).display()));
        all += &metrics;
    }

    assert_eq!(all.matches("sunward_ready{").count(), 7);
    for sample in [
        r#"sunward_gpus_used{agent="region",region="tokyo",cluster="tokyo-a",purchase="owned"} 3"#,
        r#"sunward_notifications_total{agent="region",region="tokyo",kind="succeeded"} 1"#,
        r#"sunward_gpu_hour_usd{agent="region",region="lima",cluster="lima-spot",purchase="spot"} 2"#,
        r#"sunward_peer_reachable{agent="region",region="oslo",peer="lima"} 1"#,
    ] {
        assert!(all.lines().any(|line| line == sample), "{sample} is not in {all}");
    }
    let [alerts, panels] =
        ["alerts.yaml", "grafana.json"].map(|name| std::fs::read_to_string(deploy.join(name)).unwrap());
    let used = &metric_names(&alerts) | &metric_names(&panels);
    let served = metric_names(&all);
    // Emulated GPUs report no utilisation, and this fleet has no standby.
    let absent = ["sunward_gpu_utilisation", "sunward_standby_timestamp_seconds", "sunward_standing_by"];
    assert_eq!(Vec::from_iter(&used - &served), absent);
    let panels = json(&panels.replace("$__rate_interval", "1m"));
    let queries =
        panels["panels"].as_array().unwrap().iter().flat_map(|panel| panel["targets"].as_array().unwrap());
    let rules =
        queries.zip(0..).map(|(query, number)| format!("{{record: q{number}, expr: {}}},", query["expr"]));
    fleet
        .write("panels.yaml", &format!("groups: [{{name: panels, rules: [{}]}}]", rules.collect::<String>()));
    bash(&format!(
        "cd {}; cp {}/*.yaml fleet/targets.json .; promtool check config prometheus.yaml; promtool check rules panels.yaml
        promtool test rules {}",
        fleet.path("").display(),
        deploy.display(),
        repository().join("tests/monitoring/alerts.yaml").display()
    ));
}

#[test]
fn a_region_without_nats_is_alive_but_not_ready_and_one_that_is_cut_off_is_ready() {
    let fleet = monitored("");
    let (_, tokyo) = targets(&fleet).into_iter().find(|(name, _)| name == "tokyo").unwrap();
    let ask = |path: &str| http::get(&format!("{tokyo}/{path}"));

    fleet.signal("nats/hub", Signal::SIGSTOP);
    assert!(ask("metrics").body.contains("peer=\"oslo\"} 0"));
    assert_eq!(ask("readyz").status, 200);

    fleet.signal("nats/tokyo", Signal::SIGSTOP);
    let unready = eventually("it to notice", || Some(ask("readyz")).filter(|reply| reply.status == 503));
    assert_eq!((unready.body.as_str(), ask("healthz").status), ("it is not connected to NATS\n", 200));
}

#[test]
fn a_sites_environment_file_turns_on_metrics_and_json_logs() {
    let fleet = Fleet::unstarted(&[]);
    fleet.ok(&format!("init --out fleet --port {}", fleet.port));
    let address = format!("127.0.0.1:{}", fleet.port + 19);
    fleet.write(
        "fleet/sites/tokyo/environment",
        &format!("SUNWARD_LOG_FORMAT=json\nSUNWARD_METRICS={address}"),
    );
    let mut command = fleet.command("region --emulate --site fleet/sites/tokyo --dir state");
    let mut region = command.stderr(Stdio::piped()).spawn().unwrap();

    let alive = eventually("its endpoint", || http::ask("GET", &format!("http://{address}/healthz"), ""));
    let second = fleet.refused("region --emulate --site fleet/sites/tokyo --dir other");
    let mut first_line = String::new();
    std::io::BufRead::read_line(&mut std::io::BufReader::new(region.stderr.take().unwrap()), &mut first_line)
        .unwrap();
    region.kill().and_then(|()| region.wait()).unwrap();

    assert_eq!(alive.status, 200);
    assert!(second.contains(&format!("cannot serve metrics on {address}")), "{second}");
    let line = json(&first_line);
    assert!(
        ["timestamp", "level", "message", "target"].iter().all(|field| line[field].is_string()),
        "{line}"
    );
}
