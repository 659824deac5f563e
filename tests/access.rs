//! Tests of roles, revoked logins, the audit log, and the limits on an agent's login.

use std::time::Duration;

use futures::StreamExt;
use serde_json::json;
use sunward_client::read_client_file;
use sunward_protocol::api::Login;

use crate::api::NO_MESSAGE_WAIT;
use crate::deployed::*;
use crate::fleet::*;

const AGENTS: &str = "sunward.agents.v1";
const TEAMS: &str = "operators = ['olga']\n[[team]]\nname = 'vision'\nusers = ['ana', 'ben', 'cho']\nadmins = ['cho']\n\
    [[team]]\nname = 'speech'\nusers = ['dev']\nadmins = ['dev']\n";

async fn connect(login: &Login) -> async_nats::Client {
    sunward_connection::connect_options(login).unwrap().connect(&login.urls).await.unwrap()
}

/// Publishes on each of `subjects` as `speaker`, and returns the subjects on which `listener`
/// received the message.
async fn received(speaker: &Login, listener: &Login, listens_to: &str, subjects: &[String]) -> Vec<String> {
    let speaker = connect(speaker).await;
    let listener = connect(listener).await;
    let mut messages = listener.subscribe(listens_to.to_owned()).await.unwrap();
    tokio::time::sleep(NO_MESSAGE_WAIT).await;
    for subject in subjects {
        speaker.publish(subject.clone(), "test".into()).await.unwrap();
    }
    let mut received = Vec::new();
    let listening = async {
        while let Some(message) = messages.next().await {
            received.extend((message.payload == "test").then(|| message.subject.to_string()));
        }
    };
    _ = tokio::time::timeout(NO_MESSAGE_WAIT, listening).await;
    received
}

#[test]
fn a_teams_admin_and_an_operator_may_cancel_and_the_audit_log_says_who_did() {
    let fleet = Fleet::with_policy(TEAMS);
    let ids = [(); 2].map(|()| fleet.submit("--env KEY=hunter2", "sleep 600"));
    let as_user = |user: &str, words: &str| {
        succeeded(fleet.command_as(&format!("tokyo/{user}"), words).output().unwrap())
    };

    assert!(fleet.refused_to("tokyo/vision.ben", &format!("cancel {}", ids[0])).contains("belongs to ana"));
    assert!(fleet.refused_to("tokyo/speech.dev", &format!("cancel {}", ids[0])).contains("there is no job"));
    assert!(fleet.refused_to("tokyo/vision.cho", "drain tokyo-a").contains("only an operator"));
    as_user("vision.cho", &format!("cancel {}", ids[0]));
    as_user("_admin.olga", &format!("cancel {}", ids[1]));

    let audit = |user| as_user(user, "audit").lines().map(|line| line[21..].to_owned()).collect::<Vec<_>>();
    let all = [
        "ana of vision  job.submit id=tokyo-1",
        "ana of vision  job.submit id=tokyo-2",
        "ben of vision  job.cancel id=tokyo-1  not done: forbidden",
        "dev of speech  job.cancel id=tokyo-1  not done: not_found",
        "cho of vision  fleet.drain force=false place=tokyo-a  not done: forbidden",
        "cho of vision  job.cancel id=tokyo-1",
        "operator olga  job.cancel id=tokyo-2",
    ];
    assert_eq!(audit("_admin.olga"), all);
    assert_eq!(audit("vision.cho"), [0, 1, 2, 4, 5].map(|line| all[line]));
    assert_eq!(audit("vision.ben"), [all[2]]);
}

#[tokio::test]
async fn a_revoked_user_is_cut_off_at_once_and_their_job_runs_on() {
    let fleet = Deployed::started(&format!("{TOKYO}{ONE_NODE}"), TEAMS);
    let id = fleet.submit("", "echo ready; sleep 600");
    fleet.await_log(&id, "ready");
    for user in ["ana", "ben"] {
        fleet.write(
            &format!("fleet/clients/old-{user}.json"),
            &fleet.read(&format!("fleet/clients/tokyo/vision.{user}.json")),
        );
    }
    let file = read_client_file(&fleet.path("fleet/clients/old-ana.json")).unwrap();
    let connected = sunward_client::Client::connect(&file).await.unwrap();
    assert_eq!(connected.list(false).await.unwrap().len(), 1);

    fleet.write("policy.toml", &TEAMS.replace("'ana'", "'eve'"));
    fleet.ok("init --out fleet --rotate vision.ben");
    fleet.reload("nats-tokyo");

    assert!(tokio::time::timeout(Duration::from_secs(2), connected.list(false)).await.is_err());
    for user in ["old-ana", "old-ben"] {
        assert!(fleet.refused_to(user, "list").contains("refused the login"));
    }
    assert!(!fleet.path("fleet/clients/tokyo/vision.ana.json").exists());
    assert_eq!(fleet.attempts(&id), "tokyo running");
    succeeded(fleet.command_as("tokyo/vision.ben", "list").output().unwrap());
}

#[tokio::test]
async fn a_site_can_neither_speak_as_another_nor_hear_it() {
    let fleet = Deployed::started(TOPOLOGY, NO_PLANNER);
    let password = json(&fleet.read("fleet/logins.json"))["passwords"]["oslo.leaf"].as_str().unwrap().into();
    let oslo = Login { user: "oslo.leaf".into(), password, ..fleet.agent("global").nats };
    let lima = fleet.agent("lima").nats;
    let tokyo = fleet.agent("tokyo").nats;
    let to_lima = |from: &str| format!("{AGENTS}.lima.region.lima.{from}");

    for (from, arrives) in [
        ("oslo.region.oslo", 1),
        ("tokyo.region.tokyo", 0),
        ("global.global.global", 0),
        ("lima.node-lima-spot.1", 0),
    ] {
        assert_eq!(received(&oslo, &lima, &to_lima(from), &[to_lima(from)]).await.len(), arrives, "{from}");
    }
    let request = "sunward.v1.lima.research.user.job.submit";
    assert_eq!(received(&oslo, &lima, request, &[request.into()]).await, [""; 0]);
    let private = to_lima("tokyo.region.tokyo");
    assert_eq!(received(&tokyo, &oslo, &private, std::slice::from_ref(&private)).await, [""; 0]);
}

#[tokio::test]
async fn a_node_speaks_only_as_itself_and_gets_no_secret_of_a_job_elsewhere() {
    let two_nodes = ONE_NODE.replace("nodes = 1", "nodes = 2");
    let fleet = Deployed::started(
        &format!("{TOKYO}{two_nodes}{SPOT}[[secret]]\nname = 'token'\nteams = ['research']"),
        NO_PLANNER,
    );
    fleet.write("fleet/sites/tokyo/secrets/token", "hunter2");
    let id = fleet.submit("--secret token", "echo ready; sleep 600");
    fleet.await_log(&id, "ready");
    let login = |node: &str| fleet.agent(&format!("tokyo/nodes/{node}")).nats;
    let subjects = [
        "tokyo-a.tokyo.node-tokyo-a.0",
        "tokyo-a.tokyo.node-tokyo-a.1",
        "tokyo-a.tokyo.region.tokyo",
        "spot.tokyo.node-spot.7",
        "spot.tokyo.node-tokyo-a.1",
    ];
    let subjects = subjects.map(|rest| format!("{AGENTS}.tokyo.cluster.{rest}"));

    for (node, own) in [("tokyo-a-1", 1), ("spot", 3)] {
        let received = received(
            &login(node),
            &fleet.agent("tokyo").nats,
            &format!("{AGENTS}.tokyo.cluster.>"),
            &subjects,
        )
        .await;
        assert_eq!(received, [subjects[own].as_str()]);
    }
    let placed_at = &fleet.status(&id)["attempts"][0]["started_at"];
    let attempt = json!({"job": id, "number": 1, "placed_at": placed_at});
    for (number, is_told) in [(0, true), (1, false)] {
        let login = login(&format!("tokyo-a-{number}"));
        let options = sunward_connection::connect_options(&login)
            .unwrap()
            .custom_inbox_prefix(format!("{AGENTS}.tokyo.inbox.node-tokyo-a.{number}"));
        let mut headers = async_nats::HeaderMap::new();
        let call = json!({"secrets": {"owner": {"team": "research", "user": "user"}, "attempt": attempt}});
        headers.insert("Sunward-Call", call.to_string());
        let subject = format!("{AGENTS}.tokyo.relay.tokyo.tokyo.node-tokyo-a.{number}");
        let reply = options
            .connect(&login.urls)
            .await
            .unwrap()
            .request_with_headers(subject, headers, "".into())
            .await
            .unwrap();
        assert_eq!(text(&reply.payload).contains("hunter2"), is_told);
    }
}
