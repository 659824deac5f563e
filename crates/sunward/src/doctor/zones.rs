//! Compares the time zones that are built into Sunward with the system's, which are updated more often.

use std::path::PathBuf;

use chrono::Offset;
use sunward_domain::demand::Tz;
use sunward_domain::{Duration, Timestamp, Topology};
use sunward_runtime::diagnostics::Findings;
use sunward_runtime::wall_clock;

const CHECK: &str = "time zones";

pub(super) fn check(findings: &mut Findings, topology: &Topology) {
    let folder = std::env::var_os("TZDIR").map_or("/usr/share/zoneinfo".into(), PathBuf::from);
    let zones: std::collections::BTreeMap<_, _> =
        topology.regions.iter().map(|region| (region.timezone.name(), region.timezone)).collect();
    let before = findings.0.len();
    for (name, zone) in zones {
        let Some(system) =
            std::fs::read(folder.join(name)).ok().and_then(|data| tz::TimeZone::from_tz_data(&data).ok())
        else {
            findings.warn(
                CHECK,
                format!("this machine has no data for {name} to compare with"),
                "install the package tzdata",
            );
            continue;
        };
        if let Some((time, minutes)) = first_difference(zone, &system) {
            findings.warn(
                CHECK,
                format!("from {time}, Sunward and this machine differ by {minutes} minutes about {name}"),
                "update tzdata and Sunward; if they still differ, give the region a zone with the right offset, such as Etc/GMT+7",
            );
        }
    }
    if findings.0.len() == before {
        findings.ok(CHECK, "Sunward's time zone data matches this machine's for the next year");
    }
}

fn first_difference(ours: Tz, system: &tz::TimeZone) -> Option<(Timestamp, i32)> {
    let now = wall_clock();
    (0..366 * 24).map(|hour| now + Duration::hours(hour)).find_map(|time| {
        let theirs = system.find_local_time_type(time.millis() / 1000).ok()?.ut_offset();
        let difference = time.utc().with_timezone(&ours).offset().fix().local_minus_utc() - theirs;
        (difference != 0).then_some((time, difference.abs() / 60))
    })
}
