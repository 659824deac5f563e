//! Tests of `sunward exec`.

use std::io::{Read, Write};
use std::process::Stdio;

use crate::fleet::*;
use crate::sites::RECORDS_REGION;

/// Types `keys` into a shell inside the job, on a terminal of 30 rows and 100 columns. Returns the
/// output and the exit code.
pub fn at_a_shell(fleet: &Fleet, id: &str, keys: &[(&str, &str)]) -> (String, Option<i32>) {
    let size = nix::pty::Winsize { ws_row: 30, ws_col: 100, ws_xpixel: 0, ws_ypixel: 0 };
    let terminal = nix::pty::openpty(Some(&size), None).unwrap();
    let mut child = fleet
        .command(&format!("exec {id}"))
        .stdin(terminal.slave.try_clone().unwrap())
        .stdout(terminal.slave)
        .spawn()
        .unwrap();
    nix::fcntl::fcntl(&terminal.master, nix::fcntl::F_SETFL(nix::fcntl::OFlag::O_NONBLOCK)).unwrap();
    let mut master = std::fs::File::from(terminal.master);
    let mut shown = Vec::new();
    for (awaited, typed) in keys {
        eventually(awaited, || {
            _ = master.read_to_end(&mut shown);
            text(&shown).contains(awaited).then_some(())
        });
        master.write_all(typed.as_bytes()).unwrap();
    }
    (text(&shown), eventually("the shell's end", || child.try_wait().unwrap()).code())
}

#[test]
fn a_command_runs_as_the_job_wherever_that_is_and_its_streams_come_through_whole() {
    let fleet = Fleet::start();
    let id = fleet.submit("--regions oslo --gpus 2", "id > mine; echo ready; sleep 600");
    fleet.await_log(&id, "ready");
    let bytes: Vec<u8> = (0..3_000_000_u32).map(|index| (index % 251) as u8).collect();
    std::fs::write(fleet.path("input"), &bytes).unwrap();

    let mut command = fleet.command(&format!("exec {id} -- bash -c"));
    command.arg("id | cmp - mine >&2; cat; echo $SUNWARD_REGION $CUDA_VISIBLE_DEVICES >&2; exit 3");
    let output = command.stdin(std::fs::File::open(fleet.path("input")).unwrap()).output().unwrap();

    assert_eq!((text(&output.stderr).as_str(), output.status.code()), ("oslo 0,1\n", Some(3)));
    assert!(output.stdout == bytes);
    assert_eq!(
        fleet.command(&format!("exec {id} -- no-such-program")).output().unwrap().status.code(),
        Some(127)
    );
}

#[test]
fn a_shell_has_a_terminal_on_which_ctrl_c_stops_only_its_command() {
    let fleet = Fleet::start();
    let id = fleet.submit("", "echo ready; sleep 600");
    fleet.await_log(&id, "ready");

    let keys = [
        ("$ ", "stty size; sh -c 'echo $((6 * 7)) sleeps; sleep 600'\r"),
        ("42 sleeps", "\x03"),
        ("^C", "exit 5\r"),
    ];
    let (shown, code) = at_a_shell(&fleet, &id, &keys);

    assert!(shown.contains("30 100"), "{shown}");
    assert_eq!(code, Some(5), "{shown}");
    assert_eq!(fleet.attempts(&id), "tokyo running");
}

#[test]
fn only_its_owner_enters_a_job_and_only_while_it_runs() {
    let fleet = Fleet::with_policy("[[team]]\nname = 'vision'\nusers = ['ana', 'cho']\nadmins = ['cho']");
    let id = fleet.submit("--nodes 2", "echo ready; sleep 600");
    let held = fleet.submit("--hold", "true");
    fleet.await_log(&id, "[1] ready");

    assert_eq!(fleet.ok(&format!("exec {id} --rank 1 -- printenv NODE_RANK")), "1\n");
    assert!(fleet.refused(&format!("exec {id} --rank 2 -- true")).contains("ranks from 0 to 1"));
    assert!(fleet.refused(&format!("exec {held} -- true")).contains("is not running: held"));
    for other in ["tokyo/vision.cho", "operator"] {
        assert!(fleet.refused_to(other, &format!("exec {id} -- true")).contains("only they may enter it"));
    }
    assert_eq!(fleet.ok("audit").matches("job.exec").count(), 3);
}

#[test]
fn a_command_spoils_no_save_and_ends_with_its_job() {
    let fleet = Fleet::start();
    let id = fleet.submit("--resumable", RECORDS_REGION);
    fleet.await_log(&id, "tokyo");
    let mut command = fleet.command(&format!("exec {id} -- bash -c"));
    let visitor = command
        .arg("trap '' TERM; setsid sleep 600 & echo $! > $TEST/pid; wait")
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let pid = fleet.await_file("pid");

    crate::sites::move_to(&fleet, &id, "oslo");

    assert!(!is_alive(&pid));
    let output = visitor.wait_with_output().unwrap();
    assert!(!output.status.success());
    assert!(!output.stderr.is_empty());
    assert!(fleet.status(&id)["checkpoint"].is_object());
}
