//! Tests of how nodes pull images, with a `docker` that has a registry of files and runs no container.

use crate::deployed::*;

/// The image `torch` has the digest in the file `registry`. Each pull takes a line from the file `errors`, if it has any.
const DOCKER: &str = r#"#!/bin/bash
cd "$(dirname "$0")/.."
image=${@: -1}
case $1 in
image) cat "pulled/$image" 2>/dev/null ;;
pull)
    echo "$image" >>pulls
    [ ! -s errors ] || { head -n 1 errors >&2; sed -i 1d errors; exit 1; }
    [[ $image == *@* ]] && echo "$image" >"pulled/$image" || echo "torch@sha256:$(cat registry)" >"pulled/$image"
    ;;
run)
    echo "$*" >>runs
    rm pulled/*
    echo newer >registry
    exit 3
    ;;
esac
"#;

fn fleet() -> Deployed {
    let mut fleet =
        Deployed::init(&format!("{TOKYO}{}", ONE_NODE.replace("nodes = 1", "nodes = 2")), NO_PLANNER);
    fleet.write_program("bin/docker", DOCKER);
    fleet.write("registry", "first");
    fleet.write("pulled/.keep", "");
    fleet.env.insert("PATH", format!("{}:{}", fleet.path("bin").display(), std::env::var("PATH").unwrap()));
    fleet.start_all();
    fleet
}

#[test]
fn a_pull_is_repeated_after_a_rate_limit_and_later_attempts_run_the_same_digest() {
    let fleet = fleet();
    fleet.write("errors", "toomanyrequests: You have reached your pull rate limit\n");

    let id = fleet.submit("--image torch --retries 1", "true");

    assert_eq!((fleet.wait(&id), fleet.read("pulls").as_str()), (3, "torch\ntorch\ntorch@sha256:first\n"));
    assert!(fleet.logs(&id).contains("cannot pull torch yet: toomanyrequests"));
    let runs = fleet.read("runs");
    assert!(runs.lines().nth(1).unwrap().contains(" torch@sha256:first "), "{runs}");
    assert!(runs.contains(" --pids-limit=-1 "), "{runs}");
}

#[test]
fn an_unknown_image_fails_at_once_and_a_gang_does_not_trust_an_old_tag() {
    let fleet = fleet();
    fleet.write("errors", "Error response from daemon: manifest for torch:9 not found: manifest unknown\n");
    assert!(fleet.refused("run --image torch:9 -- true").contains("manifest unknown"));
    fleet.write("pulled/torch", "torch@sha256:stale");

    fleet.wait(&fleet.submit("--image torch --nodes 2", "true"));

    assert!(fleet.read("pulls").starts_with("torch:9\ntorch\n"), "{}", fleet.read("pulls"));
}
