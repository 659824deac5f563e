//! Tests of `sunward usage` across regions.

use nix::sys::signal::Signal;

use crate::fleet::*;

#[test]
fn usage_adds_up_the_regions_shows_each_role_its_part_and_fails_if_one_is_missing() {
    let fleet = Fleet::start();
    fleet.run("--gpus 8 --deadline 2d", "sleep 1");
    fleet.run("--gpus 4 --regions lima --time 5m", "sleep 1");
    succeeded(fleet.command_as("product", "run -- true").output().unwrap());

    let csv = fleet.ok("usage --by region,purchase,user --csv");
    let rows: Vec<Vec<_>> = csv.lines().map(|line| line.split(',').collect()).collect();
    assert_eq!(rows[0][..5], ["team", "user", "region", "purchase", "gpu_hours"]);
    let groups: Vec<_> = rows[1..].iter().map(|row| row[..4].join(" ")).collect();
    assert_eq!(groups, ["research user lima spot", "research user tokyo owned"]);
    let own = &json(&fleet.ok("usage --json"))["rows"][0];
    let gpu_seconds = own["gpu_hours"].as_f64().unwrap() * 3600.0;
    assert!(gpu_seconds >= 12.0, "{own}");
    assert!(own["gpu_usd"].as_f64() >= Some(2.0 * 4.0 / 3600.0), "{own}");
    assert_eq!(own["jobs_started"], 2, "{own}");
    assert_eq!(own["deadlines"], 1, "{own}");
    assert_eq!(own["deadlines_met"], 1, "{own}");
    let table = fleet.operate("usage");
    let teams: Vec<_> = table.lines().skip(2).filter_map(|line| line.split(' ').next()).collect();
    assert_eq!(teams, ["TEAM", "-", "product", "research", "total"]);
    assert_eq!(json(&fleet.ok("usage --month 2001-02 --json"))["to"], "2001-02-28");
    assert!(fleet.refused("usage --from 2001-02-02 --to 2001-02-01").contains("is after 2001-02-01"));

    fleet.signal("region/lima", Signal::SIGSTOP);
    assert!(fleet.refused_to("research", "usage --csv").contains("lima did not answer"));
}

#[test]
#[ignore = "SKIPPED: runs over a thousand jobs; run `make test-full`"]
fn more_rows_than_a_page_holds_come_whole_and_once() {
    let projects: Vec<_> = (0..1100).map(|number| format!("p{number} = 1")).collect();
    let fleet = Fleet::with_policy(&format!(
        "planner.enabled = false\n[[team]]\nname = 'research'\nprojects = {{ {} }}",
        projects.join(", ")
    ));
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
        for (client, numbers) in [("tokyo/research.user", 0..1050), ("oslo/research.user", 1000..1100)] {
            let user = crate::api::User::of(&fleet, client).await;
            let job =
                |number| serde_json::json!({"job": {"command": ["true"], "gpus": 0, "project": format!("p{number}")}});
            for number in numbers { user.ask("job.submit", job(number)).await; }
        }
    });

    let started = eventually("all to start", || {
        let rows = json(&fleet.ok("usage --by project --json"))["rows"].as_array()?.clone();
        let started: Vec<_> = rows.iter().map(|row| row["jobs_started"].as_u64().unwrap()).collect();
        (started.iter().sum::<u64>() == 1150).then_some(started)
    });

    assert_eq!((started.len(), started.iter().filter(|jobs| **jobs == 2).count()), (1100, 50));
}
