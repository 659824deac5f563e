//! Tests of each cloud's spot reclaim notice, served by a fake metadata service on loopback.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use crate::deployed::*;
use crate::fleet::*;

#[derive(Default)]
struct Service {
    requests: AtomicUsize,
    /// Whether a notice is pending. It is delivered to only one machine.
    has_notice: AtomicBool,
}

impl Service {
    fn start() -> (Arc<Self>, String) {
        let service = Arc::<Self>::default();
        let own = service.clone();
        (service, crate::http::serve(move |request, _| own.answer(request)))
    }

    fn answer(&self, request: &str) -> (u16, String) {
        self.requests.fetch_add(1, SeqCst);
        let is =
            |start: &str, header: &str| request.starts_with(start) && request.to_lowercase().contains(header);
        let notice = || self.has_notice.swap(false, SeqCst);
        let event = |kind, machine| {
            format!(
                r#"{{"EventType": "{kind}", "ResourceType": "VirtualMachine", "Resources": ["{machine}"]}}"#
            )
        };
        if is("PUT /latest/api/token ", "x-aws-ec2-metadata-token-ttl-seconds: ") {
            (200, "session".into())
        } else if is("GET /latest/meta-data/spot/instance-action ", "x-aws-ec2-metadata-token: session") {
            if notice() {
                (200, r#"{"action": "terminate", "time": "2027-01-01T00:02:00Z"}"#.into())
            } else {
                (404, String::new())
            }
        } else if is("GET /computeMetadata/v1/instance/preempted ", "metadata-flavor: google") {
            (200, if notice() { "TRUE" } else { "FALSE" }.into())
        } else if is("GET /metadata/instance/compute/name?", "metadata: true") {
            (200, "set_1".into())
        } else if is("GET /metadata/scheduledevents?api-version=2020-07-01 ", "metadata: true") {
            let own = event(if notice() { "Preempt" } else { "Freeze" }, "set_1");
            (
                200,
                format!(r#"{{"DocumentIncarnation": 1, "Events": [{}, {own}]}}"#, event("Preempt", "set_2")),
            )
        } else {
            (401, String::new())
        }
    }
}

fn watching(setting: &str) -> (Deployed, Arc<Service>, String) {
    let (service, url) = Service::start();
    let mut fleet = Deployed::init(&format!("{TOKYO}{SPOT}{setting}"), NO_PLANNER);
    fleet.env.insert("SUNWARD_METADATA", url);
    fleet.start_all();
    let script = "cd $SUNWARD_CHECKPOINT_DIR; [ -e state ] && exec cat state; trap 'echo saved > state; exit' TERM; echo ready; sleep 600 & wait";
    let id = fleet.submit("--resumable", script);
    fleet.await_log(&id, "ready");
    (fleet, service, id)
}

#[test]
fn a_notice_has_the_job_save_and_go_on_on_another_node() {
    for cloud in ["aws", "gcp", "azure"] {
        let (fleet, service, id) = watching(&format!("spot_notices = '{cloud}'"));
        eventually("a few questions", || (service.requests.load(SeqCst) > 2).then_some(()));
        assert_eq!(fleet.attempts(&id), "tokyo running", "{cloud}");

        service.has_notice.store(true, SeqCst);

        assert_eq!((fleet.wait(&id), fleet.logs(&id).as_str()), (0, "ready\nsaved\n"), "{cloud}");
        assert_eq!(fleet.attempts(&id), "tokyo reclaimed, tokyo succeeded");
        eventually("the node to be given back", || {
            (fleet.cluster(0)["leases"] == json(r#"["spot-2"]"#)).then_some(())
        });
    }
}

#[test]
fn nothing_is_asked_unless_the_cluster_says_so() {
    let (_fleet, service, _) = watching("");

    assert_eq!(service.requests.load(SeqCst), 0);
}
