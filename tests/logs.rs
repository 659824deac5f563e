//! Tests that a job's output arrives complete and unchanged, and while the job is running.

use std::io::Read;
use std::process::Stdio;

use crate::fleet::*;

#[test]
fn a_filter_that_lags_passes_on_its_last_lines() {
    let fleet = Fleet::start();

    let log = fleet.run("", "exec > >(while read line; do sleep 0.3; echo $line; done); sleep 600 & seq 5");

    assert_eq!(log, "1\n2\n3\n4\n5\n");
}

#[test]
fn bytes_pass_through_a_pipe_unchanged_from_any_region() {
    let fleet = Fleet::start();
    let written: Vec<u8> = (0..=255).cycle().take(1 << 20).collect();
    std::fs::write(fleet.path("bytes"), &written).unwrap();

    for (flags, option) in [("--regions oslo", ""), ("--nodes 2", "--rank 1")] {
        let id = fleet.submit(flags, "cat $TEST/bytes");
        assert_eq!(fleet.wait(&id), 0);

        assert!(fleet.command(&format!("logs {id} {option}")).output().unwrap().stdout == written, "{flags}");
    }
}

#[test]
fn a_gangs_progress_bar_shows_before_its_line_ends() {
    let fleet = Fleet::start();
    let id = fleet.submit("--nodes 2", r"[ $NODE_RANK = 0 ] || printf '\rstep 1\rstep 2'; sleep 600");
    let mut logs = fleet.command(&format!("logs -f {id}")).stdout(Stdio::piped()).spawn().unwrap();

    let mut shown = [0; 22];
    logs.stdout.take().unwrap().read_exact(&mut shown).unwrap();

    assert_eq!(text(&shown), "\r[1] step 1\r[1] step 2");
    logs.wait().unwrap();
}

#[test]
fn a_log_stays_live_past_its_limit() {
    let fleet = Fleet::with_policy("jobs.log_limit = '100K'");
    let id = fleet.submit(
        "",
        "seq 1000000; echo still here; until [ -e $TEST/go ]; do sleep 0.05; done; echo and here; sleep 600",
    );

    fleet.await_log(&id, "1000000\nstill here\n");
    fleet.write("go", "");

    fleet.await_log(&id, "still here\nand here\n");
    assert!(fleet.logs(&id).len() < 120 << 10);
}

#[test]
fn logs_are_chosen_by_attempt_rank_and_last_lines_and_have_their_times() {
    let fleet = Fleet::start();
    let script = "for line in a b c; do echo $SUNWARD_ATTEMPT$NODE_RANK$line; sleep 0.7; done; [ $SUNWARD_ATTEMPT = 2 ]";
    let id = fleet.submit("--nodes 2 --retries 1", script);
    assert_eq!(fleet.wait(&id), 0);
    let logs = |options| fleet.ok(&format!("logs {id} {options}"));

    assert_eq!(logs("--attempt 1 --rank 1"), "11a\n11b\n11c\n");
    assert_eq!(logs("--tail 4 --rank 0"), "10c\n20a\n20b\n20c\n");
    assert_eq!(logs("--tail 1"), "[0] 20c\n[1] 21c\n");
    assert_eq!(logs("--tail 0 -f"), "");
    let timed = logs("--attempt 2 --rank 0 --timestamps");
    let lines: Vec<_> = timed
        .lines()
        .map(|line| chrono::NaiveDateTime::parse_and_remainder(line, "%F %T").unwrap())
        .collect();
    assert_eq!(lines.iter().map(|(_, rest)| *rest).collect::<String>(), " 20a 20b 20c");
    assert!(lines[0].0 < lines[2].0, "{timed}");
    assert!(fleet.refused(&format!("logs {id} --attempt 3")).contains("has no attempt 3; it has made 2"));
    assert!(fleet.refused(&format!("logs {id} --rank 2")).contains("its ranks are 0 to 1"));
}
