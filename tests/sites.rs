//! Tests of what `sunward init` writes, and of applying its changes to a running fleet.

use std::process::Command;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use nkeys::KeyPair;
use serde_json::{Value, json};

use crate::deployed::*;
use crate::fleet::*;

/// A job script that appends its region to its checkpoint, and exits promptly when signalled.
pub const RECORDS_REGION: &str =
    "echo $SUNWARD_REGION | tee -a $SUNWARD_CHECKPOINT_DIR/route; trap 'exit 0' TERM; sleep 600 & wait";
const OSLO: &str = "[[region]]\nname = 'oslo'\ntimezone = 'Europe/Oslo'\n\
    cluster = [{ name = 'oslo-a', purchase = 'owned', gpu_model = 'H100', gpus_per_node = 4, nodes = 1, node_names = ['fjord'] }]\n";

pub fn move_to(fleet: &Fleet, id: &str, region: &str) {
    fleet.ok(&format!("migrate {id} --to {region}"));
    eventually("the move", || fleet.logs(id).ends_with(&format!("{region}\n")).then_some(()));
}

#[test]
fn a_hub_of_three_carries_jobs_with_any_two() {
    let mut fleet = Deployed::started(
        &format!("hub.hosts = ['127.0.0.1', '127.0.0.2', '127.0.0.3']\n{TOKYO}{ONE_NODE}{OSLO}"),
        NO_PLANNER,
    );
    let id = fleet.submit("--resumable", RECORDS_REGION);
    fleet.await_log(&id, "tokyo");

    for (server, to) in [("nats-hub", "oslo"), ("nats-hub-2", "tokyo"), ("nats-hub-3", "oslo")] {
        fleet.kill(server);
        move_to(&fleet, &id, to);
        fleet.start_all();
    }

    assert_eq!(fleet.attempts(&id), "tokyo migrated, oslo migrated, tokyo migrated, oslo running");
}

#[test]
fn a_region_a_node_and_new_certificates_come_without_stopping_a_job() {
    let mut fleet = Deployed::started(&format!("{TOKYO}{ONE_NODE}"), NO_PLANNER);
    let id = fleet.submit("--resumable", RECORDS_REGION);
    fleet.await_log(&id, "tokyo");
    let kept = [
        "clients/tokyo/research.user.json",
        "sites/tokyo/nodes/tokyo-a-0/agent.json",
        "sites/tokyo/tls/cert.pem",
    ];
    let read = |fleet: &Deployed| kept.map(|file| fleet.read(&format!("fleet/{file}")));
    let before = read(&fleet);
    assert_eq!(fleet.init_again(""), [""; 0]);

    // Oslo is listed first, but Tokyo must keep its port.
    fleet.write("topology.toml", &format!("{OSLO}{TOKYO}{}", ONE_NODE.replace("nodes = 1", "nodes = 2")));
    assert_eq!(
        fleet.init_again(""),
        ["hub", "global", "oslo", "tokyo", "oslo/nodes/fjord", "tokyo/nodes/tokyo-a-1"]
    );
    assert_eq!(read(&fleet), before);
    assert_eq!(fleet.init_again("--renew"), ["hub", "oslo", "tokyo"]);
    ["nats-hub", "nats-tokyo", "tokyo"].into_iter().for_each(|changed| fleet.kill(changed));
    fleet.start_all();

    assert_ne!(read(&fleet)[2], before[2]);
    assert_eq!(fleet.attempts(&id), "tokyo running");
    move_to(&fleet, &id, "oslo");
}

#[test]
fn what_would_ruin_a_deployment_is_refused_before_anything_is_written() {
    let fleet = Deployed::init(TOKYO, "");
    let before = fleet.read("fleet/client.json");
    fleet.write("unprovided.toml", &format!("{TOKYO}host = 'tokyo.example.net'\n{SPOT}"));

    assert!(fleet.refused("up --dir fleet").contains("`up` would overwrite it"));
    assert!(
        fleet
            .refused("init --out fleet --topology unprovided.toml")
            .contains("`cluster spot: provider` is missing")
    );
    assert!(fleet.refused("init --out fleet --rotate reserch.user").contains("the nearest is"));
    std::fs::remove_file(fleet.path("fleet/logins.json")).unwrap();
    assert!(fleet.refused("init --out fleet").contains("has lost its logins.json"));
    assert_eq!(fleet.read("fleet/client.json"), before);
}

#[test]
fn nobody_gets_in_without_tls_or_trusts_another_fleets_server() {
    let fleet = Deployed::started(TOKYO, "");
    let other = Deployed::init(TOKYO, "");
    let mut file = json(&fleet.read("fleet/client.json"));
    file["ca"] = other.path("fleet/authority/ca.pem").to_str().into();
    fleet.write("fleet/clients/stranger.json", &file.to_string());
    let port = file["urls"][0].as_str().unwrap().rsplit(':').next().unwrap();

    let greeting = bash(&format!("head -n 1 </dev/tcp/127.0.0.1/{port}"));

    assert!(greeting.contains(r#""tls_required":true"#), "{greeting}");
    assert!(fleet.refused_to("stranger", "list").contains("certificate"));
}

#[test]
fn it_runs_on_a_nats_server_of_the_operators_own() {
    let port = free_ports();
    let mut fleet = Deployed::init(
        &format!("nats.urls = ['nats://127.0.0.1:{port}']\n{TOKYO}{ONE_NODE}{OSLO}"),
        NO_PLANNER,
    );
    let config = format!(
        "listen: 127.0.0.1:{port}\ninclude fleet/nats/users.conf\naccounts {{ SUNWARD {{ users: $SUNWARD_USERS }} }}"
    );
    fleet.write("own.conf", &config);
    let mut nats = Command::new(sunward_executor::find_program("nats-server").unwrap());
    fleet.spawn("nats", nats.arg("-c").arg(fleet.path("own.conf")));
    fleet.start_all();
    let id = fleet.submit("--resumable", RECORDS_REGION);
    fleet.await_log(&id, "tokyo");

    move_to(&fleet, &id, "oslo");

    assert!(!fleet.path("fleet/sites/hub").exists());
    assert!(fleet.ok("doctor").contains("is refused others"));
}

/// Returns a signed JWT about `subject`, in the format that NATS's own tools write.
fn jwt(issuer: &KeyPair, subject: &KeyPair, mut nats: Value) -> String {
    nats["version"] = 2.into();
    let claims = json!({"iat": 1, "iss": issuer.public_key(), "sub": subject.public_key(), "nats": nats});
    let text = [json!({"typ": "JWT", "alg": "ed25519-nkey"}), claims]
        .map(|part| BASE64_URL_SAFE_NO_PAD.encode(part.to_string()))
        .join(".");
    format!("{text}.{}", BASE64_URL_SAFE_NO_PAD.encode(issuer.sign(text.as_bytes()).unwrap()))
}

#[test]
fn it_runs_on_a_nats_server_in_operator_mode() {
    let port = free_ports();
    let operator = KeyPair::new_operator();
    let account = KeyPair::new_account();
    let mut fleet =
        Deployed::init(&format!("nats.urls = ['nats://127.0.0.1:{port}']\n{TOKYO}{ONE_NODE}"), "");
    for (login, may) in json(&fleet.read("fleet/nats/permissions.json")).as_object().unwrap() {
        let user = KeyPair::new_user();
        let rights = json!({"type": "user", "pub": {"allow": may["publish"]}, "sub": {"allow": may["subscribe"]}, "subs": -1, "data": -1, "payload": -1});
        let parts =
            [("NATS USER JWT", jwt(&account, &user, rights)), ("USER NKEY SEED", user.seed().unwrap())];
        let creds = parts
            .map(|(kind, text)| format!("-----BEGIN {kind}-----\n{text}\n------END {kind}------\n"))
            .concat();
        fleet.write(&format!("fleet/nats/creds/{login}.creds"), &creds);
    }
    fleet.init_again("");
    let limits = json!({"type": "account", "limits": {"subs": -1, "data": -1, "payload": -1, "conn": -1}});
    let own = jwt(&operator, &operator, json!({"type": "operator"}));
    let accounts = format!("{}: {:?}", account.public_key(), jwt(&operator, &account, limits));
    fleet.write(
        "own.conf",
        &format!(
            "listen: 127.0.0.1:{port}\noperator: {own:?}\nresolver: MEMORY\nresolver_preload {{ {accounts} }}"
        ),
    );
    let mut nats = Command::new(sunward_executor::find_program("nats-server").unwrap());
    fleet.spawn("nats", nats.arg("-c").arg(fleet.path("own.conf")));
    fleet.start_all();

    assert_eq!(fleet.run("", "echo ran"), "ran\n");
    assert!(fleet.ok("doctor").contains("is refused others"));
    let Some(mut python) = crate::python::python() else { return };
    python.args([
        "-c",
        "from sunward.client import Client; print(Client('fleet/client.json').status('tokyo-1')['state'])",
    ]);
    assert_eq!(succeeded(python.current_dir(fleet.path("")).output().unwrap()), "succeeded\n");
}

#[test]
fn nats_py_connects_over_tls_with_a_client_file_alone() {
    let Some(mut client) = crate::api::nats_py_client() else { return };
    let fleet = Deployed::started(&format!("{TOKYO}{ONE_NODE}"), "");

    let printed = succeeded(client.env("SUNWARD_CLIENT", fleet.path("fleet/client.json")).output().unwrap());

    assert!(printed.ends_with("tokyo-1 is cancelled\n"), "{printed}");
}
