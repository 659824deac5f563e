//! Tests of the NATS API with a plain NATS client instead of Sunward's.

use std::os::unix::fs::PermissionsExt;
use std::process::Command;
use std::time::Duration;

use futures::StreamExt;
use serde_json::{Value, json};

use crate::fleet::*;

/// How long to wait before concluding that a message will not arrive.
pub const NO_MESSAGE_WAIT: Duration = Duration::from_millis(700);

pub struct User {
    pub nats: async_nats::Client,
    prefix: String,
    inbox: String,
}

impl User {
    pub async fn of(fleet: &Fleet, client: &str) -> Self {
        let file: Value = serde_json::from_str(&fleet.read(&format!("fleet/clients/{client}.json"))).unwrap();
        let field = |name: &str| file[name].as_str().unwrap().to_owned();
        let options = async_nats::ConnectOptions::with_user_and_password(field("user"), field("password"));
        let nats = options
            .custom_inbox_prefix(field("inbox_prefix"))
            .connect(file["urls"][0].as_str().unwrap())
            .await
            .unwrap();
        Self { nats, prefix: field("subject_prefix"), inbox: field("inbox_prefix") }
    }

    pub async fn ask(&self, verb: &str, body: impl ToString) -> Value {
        let reply =
            self.nats.request(format!("{}.{verb}", self.prefix), body.to_string().into()).await.unwrap();
        serde_json::from_slice(&reply.payload).unwrap()
    }
}

pub fn nats_py_client() -> Option<Command> {
    let mut client = crate::python::python()?;
    client.arg(repository().join("examples/nats_client.py"));
    Some(client)
}

#[test]
fn nats_py_submits_repeats_a_key_polls_and_cancels() {
    let Some(mut client) = nats_py_client() else { return };
    let fleet = Fleet::start();

    client.env("SUNWARD_CLIENT", fleet.path("fleet/client.json"));

    let expected =
        "submitted tokyo-1\nthe same key gives tokyo-1\ntokyo-1 is running in tokyo\ntokyo-1 is cancelled\n";
    assert_eq!(succeeded(client.output().unwrap()), expected);
}

#[tokio::test]
async fn a_key_gives_the_same_job_even_after_a_restart_and_only_to_its_own_user() {
    let fleet = Fleet::start();
    let user = User::of(&fleet, "research").await;
    let stranger = User::of(&fleet, "product").await;
    let request = json!({"key": "k", "job": {"command": ["true"], "deadline": "9h"}});
    let first = user.ask("job.submit", &request).await;

    fleet.signal("region/tokyo", nix::sys::signal::SIGKILL);
    fleet.wait(first["id"].as_str().unwrap());

    assert_eq!(user.ask("job.submit", &request).await, first);
    assert_eq!(
        user.ask("job.submit", json!({"key": "k", "job": {"command": ["false"]}})).await["error"]["code"],
        "key_conflict"
    );
    assert_eq!(stranger.ask("job.submit", &request).await, json!({"id": "tokyo-2"}));
}

#[tokio::test]
async fn a_bad_request_gets_a_typed_error_and_harms_nothing() {
    let fleet = Fleet::start();
    let user = User::of(&fleet, "research").await;
    let job = |fields: Value| {
        let mut job = json!({"command": ["true"]});
        job.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
        json!({"job": job}).to_string()
    };
    let cases = [
        ("job.submit", "{not json".into(), "invalid_request", "line 1"),
        ("job.submit", "[".repeat(100_000), "invalid_request", ""),
        ("job.submit", job(json!({"gpu": 1})), "invalid_request", "the nearest known one is `gpus`"),
        ("job.submit", job(json!({"gpus": -1})), "invalid_request", "`job.gpus`"),
        ("job.submit", job(json!({"nodes": 0})), "invalid_request", "`job.nodes`"),
        ("job.submit", job(json!({"command": []})), "invalid_request", "`command`"),
        ("job.submit", job(json!({"command": ["x".repeat(200_000)]})), "invalid_request", "64 KiB"),
        ("job.submit", job(json!({"command": ["x".repeat(900_000)]})), "invalid_request", "at most 256 KiB"),
        ("job.submit", format!(r#"{{"job": {}"#, "[".repeat(100_000)), "invalid_request", "at most 16 deep"),
        ("job.submit", job(json!({"array": "0-10000"})), "invalid_request", "up to 10000 tasks"),
        ("job.submit", job(json!({"class": "x".repeat(200_000)})), "invalid_request", "not a class"),
        ("job.submit", job(json!({"deadline": "0000-01-01T00:00:00Z"})), "invalid_request", "`deadline`"),
        ("job.submit", job(json!({"regions": ["olso"]})), "invalid_request", "the nearest name is oslo"),
        ("job.submit", job(json!({"workdir": "/etc"})), "invalid_request", "`workdir`"),
        (
            "job.submit",
            job(json!({"inputs": {"root": "0".repeat(64), "bytes": 1}})),
            "invalid_request",
            "`inputs`",
        ),
        (
            "job.submit",
            job(json!({"env": {"CUDA_VISIBLE_DEVICES": "7"}})),
            "invalid_request",
            "set by Sunward",
        ),
        ("job.submit", job(json!({"gpus": 9})), "unsatisfiable", "9 GPUs per node"),
        ("job.cancel", json!(["tokyo-1"]).to_string(), "invalid_request", "a JSON object"),
        ("job.status", json!({"id": "../x"}).to_string(), "invalid_request", "not a job id"),
        ("job.cancel", json!({"id": "oslo-7"}).to_string(), "not_found", "oslo-7"),
        ("job.logs", json!({"id": "mars-1"}).to_string(), "not_found", "mars-1"),
        ("job.list", json!({"cursor": "?"}).to_string(), "invalid_request", "`cursor`"),
        ("job.explode", String::new(), "invalid_request", "job.submit"),
        ("node.reclaim", json!({"node": "x"}).to_string(), "forbidden", "operator"),
    ];
    let pids = fleet.pids();

    for (verb, body, code, hint) in cases {
        let error = user.ask(verb, body).await["error"].clone();
        assert_eq!(error["code"], code, "{error}");
        assert_eq!(error["retryable"], false, "{error}");
        assert!(error["message"].as_str().unwrap().contains(hint), "{error}");
    }

    assert_eq!(user.ask("job.list", json!({"all": true})).await, json!({"jobs": [], "cursor": null}));
    assert_eq!(fleet.pids(), pids);
}

#[tokio::test]
async fn a_login_speaks_and_listens_only_for_its_own_team() {
    let fleet = Fleet::start();
    let id = fleet.submit("", "echo secret; sleep 600");
    let owner = User::of(&fleet, "research").await;
    let stranger = User::of(&fleet, "product").await;
    let mut owners_inbox = owner.nats.subscribe(format!("{}.bait", owner.inbox)).await.unwrap();
    let mut overheard = stranger.nats.subscribe("sunward.>").await.unwrap();
    owner.nats.flush().await.unwrap();

    for verb in ["job.status", "job.logs", "job.cancel", "job.explain"] {
        assert_eq!(stranger.ask(verb, json!({"id": id})).await["error"]["code"], "not_found");
    }
    for (verb, body) in [("cancel", json!({"id": id})), ("submit", json!({"job": {"command": ["true"]}}))] {
        let subject = format!("{}.job.{verb}", owner.prefix);
        let reply = format!("{}.bait", owner.inbox);
        stranger.nats.publish_with_reply(subject, reply, body.to_string().into()).await.unwrap();
    }
    stranger
        .nats
        .publish_with_reply(
            format!("{}.job.list", stranger.prefix),
            format!("{}.bait", owner.inbox),
            "".into(),
        )
        .await
        .unwrap();

    assert!(tokio::time::timeout(NO_MESSAGE_WAIT, owners_inbox.next()).await.is_err());
    assert!(tokio::time::timeout(Duration::ZERO, overheard.next()).await.is_err());
    assert_eq!(stranger.ask("job.list", "").await["jobs"], json!([]));
    assert_eq!((fleet.attempts(&id).as_str(), fleet.ok("list --all").lines().count()), ("tokyo running", 2));
}

#[tokio::test]
async fn a_long_list_comes_in_pages_and_the_service_can_be_discovered() {
    let fleet = Fleet::start();
    let user = User::of(&fleet, "research").await;
    let job =
        json!({"job": {"command": ["sleep", "600"], "nodes": 2, "gpus": 8, "name": "\u{1}".repeat(200)}});
    futures::future::join_all((0..600).map(|_| user.ask("job.submit", &job))).await;

    assert!(user.ask("job.list", "").await["cursor"].is_string());
    assert_eq!(fleet.ok("list").lines().count(), 601);
    let pong = user.nats.request("$SRV.PING.sunward", "".into()).await.unwrap();
    assert_eq!(serde_json::from_slice::<Value>(&pong.payload).unwrap()["name"], "sunward");
}

#[test]
fn passwords_are_generated_private_and_never_logged() {
    let [first, second] = [Fleet::start(), Fleet::start()];
    first.wait(&first.submit("--regions oslo", "env"));
    let passwords = |fleet: &Fleet| {
        serde_json::from_str::<Value>(&fleet.read("fleet/logins.json")).unwrap()["passwords"].clone()
    };

    let logs = std::fs::read_dir(first.path("fleet/logs"))
        .unwrap()
        .map(|log| std::fs::read_to_string(log.unwrap().path()).unwrap());
    let printed = logs.collect::<String>() + &first.read("up.log") + &first.logs("tokyo-1");

    for (user, password) in passwords(&first).as_object().unwrap() {
        assert!(!printed.contains(password.as_str().unwrap()), "{user}");
        assert!(passwords(&second)[user] != *password, "{user}");
    }
    assert_eq!(first.path("fleet/client.json").metadata().unwrap().permissions().mode() & 0o777, 0o600);
}
