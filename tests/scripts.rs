//! Tests of the ways in which users write commands, and of the errors for common mistakes.

use std::os::unix::fs::PermissionsExt;

use crate::fleet::*;

#[test]
fn a_block_runs_under_the_interpreter_of_its_first_line() {
    let fleet = Fleet::start();
    let blocks = [
        ("#!/bin/bash\n  echo VENV=on > activate\n  source ./activate\n  echo venv=$VENV", "venv=on\n"),
        ("#!/usr/bin/env python3\n  print(2 ** 10)", "1024\n"),
        ("#!/bin/bash -u\n  echo $-", "huB\n"),
    ];
    for (block, expected) in blocks {
        fleet.write("job.yaml", &format!("command: |\n  {block}\n"));

        assert_eq!(fleet.ok("run -f job.yaml"), expected);
    }
}

#[test]
fn a_script_with_windows_line_ends_is_told_so_however_it_is_run() {
    let fleet = Fleet::start();
    fleet.write("project/train.sh", "#!/bin/bash\r\ncd .\r\n");
    fleet.write("project/train.py", "#!/usr/bin/env python3\r\nprint('ran')\r\n");
    fleet.write("project/odd", "#!/no/such/shell\n");
    for name in ["train.sh", "train.py", "odd"] {
        std::fs::set_permissions(fleet.path("project").join(name), PermissionsExt::from_mode(0o755)).unwrap();
    }
    let run = |command| fleet.command(&format!("run --workdir project -- {command}")).output().unwrap();

    for command in ["./train.sh", "bash train.sh", "./train.py", "sh -c ./train.sh"] {
        let output = run(command);

        assert!(!output.status.success(), "{command}");
        assert!(text(&output.stderr).contains("(CRLF)"), "{command}");
        assert!(text(&output.stdout).contains("has Windows line ends (CRLF)"), "{command}");
    }
    assert_eq!(succeeded(run("python3 train.py")), "ran\n");
    assert!(text(&run("./odd").stdout).contains("there is no \"/no/such/shell\", which its #! line names"));
}

#[test]
fn a_death_by_signal_names_the_signal_and_a_crash_loop_says_that_it_is_one() {
    let fleet = Fleet::start();
    let reason = |id: &str| fleet.status(id)["reason"].as_str().unwrap().to_owned();
    let cases = [
        ("", "kill -9 $$", "was killed by SIGKILL"),
        (
            "",
            "bash -c 'kill -SEGV $$'; exit",
            "exited with code 139, as a shell does when its program is killed by SIGSEGV",
        ),
        (
            "--retries 2",
            "exit 4",
            "in a crash loop: 3 attempts in a row ended within a minute (exited with code 4)",
        ),
    ];
    for (flags, script, expected) in cases {
        let id = fleet.submit(flags, script);
        fleet.wait(&id);

        assert_eq!(reason(&id), expected);
    }
    let service = fleet.submit("--class inference", "exit 5");
    eventually("a crash loop", || {
        let reason = reason(&service);
        (reason.starts_with("in a crash loop: ") && reason.contains("code 5); the next attempt starts at"))
            .then_some(())
    });
}
