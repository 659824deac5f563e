//! Tests of notifications, on NATS and through a webhook.

use std::sync::mpsc;
use std::time::Duration;

use futures::StreamExt;

use crate::api::{NO_MESSAGE_WAIT, User};
use crate::fleet::*;
use crate::http;

const WAIT_TIMEOUT: Duration = Duration::from_secs(60);

#[tokio::test]
async fn a_team_hears_of_its_jobs_and_nobody_else_can() {
    let fleet = Fleet::with_policy("planner.enabled = false\ntiming.plan_every = '200ms'");
    let own = User::of(&fleet, "research").await;
    let mut received = own.nats.subscribe("sunward.notify.v1.tokyo.research.>").await.unwrap();
    own.ask("fleet.status", "{}").await;
    let mut overheard = Vec::new();
    for client in ["product", "operator", "oslo/product.user"] {
        let other = User::of(&fleet, client).await;
        for subject in ["sunward.notify.v1.tokyo.research.>", "sunward.notify.v1.>", ">"] {
            overheard.push(other.nats.subscribe(subject).await.unwrap());
        }
        other.nats.publish("sunward.notify.v1.tokyo.research.user.failed", "forged".into()).await.unwrap();
        other.ask("fleet.status", "{}").await;
    }
    let mut next = async || tokio::time::timeout(WAIT_TIMEOUT, received.next()).await.unwrap().unwrap();

    let id = fleet.submit(
        "--regions oslo --time 1h --deadline 2h --name =1+1",
        "until [ -e $TEST/go ]; do sleep 0.05; done; exit 3",
    );
    eventually("it to run", || (fleet.attempts(&id) == "oslo running").then_some(()));
    fleet.ok(&format!("update {id} --deadline 5m"));
    let warning = next().await;
    fleet.write("go", "");
    let ending = next().await;

    assert_eq!(warning.subject.as_str(), "sunward.notify.v1.tokyo.research.user.at-risk");
    assert_eq!(ending.subject.as_str(), "sunward.notify.v1.tokyo.research.user.failed");
    let ending = json(&text(&ending.payload));
    assert_eq!(ending["text"], "Job tokyo-1 of research.user failed with code 3");
    assert_eq!(ending["version"], 1);
    assert_eq!(ending["job"]["name"], "=1+1");
    assert_eq!(ending["job"]["region"], "oslo");
    assert!(
        tokio::time::timeout(NO_MESSAGE_WAIT, futures::stream::select_all(overheard).next()).await.is_err()
    );
}

#[test]
fn a_webhook_is_tried_again_and_its_secret_address_is_in_no_log() {
    let (posted, posts) = mpsc::channel();
    let mut tries = 0;
    let server = http::serve(move |head, body| {
        tries += usize::from(head.starts_with("POST /chat/hunter2 "));
        _ = posted.send((head.lines().next().unwrap().to_owned(), json(body)["text"].clone()));
        (
            if head.contains("/gone") {
                404
            } else if tries == 1 {
                503
            } else {
                200
            },
            String::new(),
        )
    });
    let webhooks =
        format!("[[webhook]]\nname = 'chat'\n[[webhook]]\nname = 'old'\nurl = '{server}/gone/hunter2'");
    let fleet = Fleet::with_policy(&format!("planner.enabled = false\n{webhooks}"));
    fleet.write("fleet/sites/tokyo/secrets/chat", &format!("{server}/chat/hunter2\n"));

    fleet.run("", "true");

    let mut posts = [(); 3].map(|()| posts.recv_timeout(WAIT_TIMEOUT).unwrap());
    assert!(posts.iter().all(|(_, text)| text == "Job tokyo-1 of research.user succeeded"));
    posts.sort_by_key(|(line, _)| line.clone());
    assert_eq!(posts.map(|(line, _)| line[5..10].to_owned()), ["/chat", "/chat", "/gone"]);
    let log = fleet.read("fleet/logs/region-tokyo.log");
    assert!(log.contains("it answered 404 Not Found webhook=old"), "{log}");
    assert!(!log.contains("hunter2"), "{log}");
}
