//! Tests that this build reads the files that earlier builds stored. `scripts/keep-formats.sh`
//! records those files, and they never change.

use crate::fleet::*;

fn unpacked() -> Vec<Fleet> {
    let kept = repository().join("tests/formats");
    let versions = (1..).map(|version| kept.join(version.to_string())).take_while(|path| path.is_dir());
    let fleets: Vec<_> = versions
        .map(|version| {
            let fleet = Fleet::unstarted(&[]);
            bash(&format!(
                "cd {}; cp {}/*.toml .; tar xzf {}/fleet.tar.gz",
                fleet.path("").display(),
                kept.display(),
                version.display()
            ));
            fleet
        })
        .collect();
    assert!(!fleets.is_empty());
    fleets
}

#[test]
fn a_fleet_that_lost_power_under_an_earlier_build_goes_on_under_this_one() {
    for mut fleet in unpacked() {
        fleet.bring_up();

        fleet.ok("fetch tokyo-1");
        assert_eq!([fleet.logs("tokyo-1"), fleet.read("tokyo-1/file")], ["said\n", "made\n"]);
        fleet.ok("release tokyo-2");
        assert_eq!((fleet.wait("tokyo-2"), fleet.logs("tokyo-2.1").as_str()), (0, "input\n"));
        assert!(fleet.refused("submit --key kept -- true").contains("was used for tokyo-2"));
        assert_eq!((fleet.wait("tokyo-3"), fleet.logs("tokyo-3").as_str()), (0, "ready\nsaved\n"));
        assert_eq!((fleet.wait("tokyo-4"), fleet.logs("tokyo-4").as_str()), (7, "ready\nunreported\n"));
        assert_eq!(fleet.submit("", "true"), "tokyo-5");
        assert!(fleet.ok("audit --last 3650d").contains("id=tokyo-1"));
        assert!(fleet.read("fleet/client.json").contains("not-a-secret"));
    }
}

#[test]
fn an_earlier_builds_backup_is_restored() {
    for fleet in unpacked() {
        fleet.ok("init --topology topology.toml --policy policy.toml --out sites");

        let restored =
            fleet.ok("record restore --force --json --site sites/sites/tokyo --dir fleet/state/tokyo");

        assert_eq!(json(&restored)["jobs"], 6);
    }
}

#[test]
fn what_a_newer_build_has_stored_is_refused_untouched() {
    let fleet = unpacked().remove(0);
    fleet.ok("init --topology topology.toml --policy policy.toml --out sites");
    let in_state = |script: &str| bash(&format!("cd {}; {script}", fleet.path("fleet").display()));
    in_state(r#"sed -i 's/"version":[12]/"version":9/' state/tokyo/format.json nodes/tokyo-a-0/runs/*"#);
    in_state(
        r#"echo '{"version":9,"region":"oslo"}' | gzip > state/oslo/store/backups/v1/2100-01-01T00_00_00Z.jsonl.gz"#,
    );
    let contents = || {
        in_state("find state/tokyo nodes -type f ! -name '*.lock' ! -path '*/ballast/*' | sort | xargs cksum")
    };
    let before = contents();

    let tokyo = "--site sites/sites/tokyo --dir fleet/state/tokyo";
    for words in [
        &format!("region {tokyo}"),
        &format!("record compact {tokyo}"),
        &format!("record restore --force {tokyo}"),
        "record restore --force --site sites/sites/oslo --dir fleet/state/oslo",
        "node --emulate --site sites/sites/tokyo/nodes/tokyo-a-0 --dir fleet/nodes/tokyo-a-0",
    ] {
        assert!(fleet.refused(words).contains(", not 9; upgrade Sunward"), "{words}");
    }

    assert_eq!(contents(), before);
}

#[test]
fn jobs_past_their_time_go_to_the_archive_and_are_in_it_once() {
    let mut fleet = unpacked().remove(0);
    fleet.write("policy.toml", "planner.enabled = false\njobs.keep_finished = '7d'");
    fleet.ok("init --topology topology.toml --policy policy.toml --out sites");
    let tokyo = "--site sites/sites/tokyo --dir fleet/state/tokyo";
    bash(&format!(
        r#"cd {}; zcat $(ls fleet/state/tokyo/store/backups/v1/* | tail -n 1) | sed 's/"ending":{{"at":"20../"ending":{{"at":"2001/' | gzip > old"#,
        fleet.path("").display()
    ));
    fleet.ok(&format!("record restore --force --from old {tokyo}"));
    fleet.bring_up();

    assert!(fleet.refused("status tokyo-1").contains("there is no job"));
    [(); 2].into_iter().for_each(|()| drop(fleet.operate("record backup")));

    let archived = json(&fleet.ok(&format!("record archive {tokyo}")));
    assert_eq!(archived["id"], "tokyo-1");
    assert_eq!(archived["state"], "succeeded");
    assert_eq!(
        bash(&format!("ls {} | wc -l", fleet.path("fleet/state/tokyo/store/archive/v1").display())),
        "1"
    );
}
