//! Tests that a job's files can be fetched, whatever their names and however the job ends.

use crate::deployed::*;
use crate::fleet::*;

const ASK: &str =
    "touch $SUNWARD_CHECKPOINT_READY; while [ -e $SUNWARD_CHECKPOINT_READY ]; do sleep 0.02; done";

#[test]
fn what_a_job_writes_in_its_working_directory_is_fetched_though_git_ignores_it() {
    let fleet = Fleet::start();
    [("project/.gitignore", "outputs/"), ("project/train.py", "code"), ("project/config", "old")]
        .iter()
        .for_each(|(name, content)| fleet.write(name, content));
    let script = "mkdir outputs .venv; echo weights > outputs/model; echo new > config; touch .venv/python
        echo score > $SUNWARD_OUTPUT_DIR/score";

    for (ending, code) in [("true", 0), ("exit 3", 3)] {
        let id = fleet.submit("--workdir project", &format!("{script}; {ending}"));

        assert_eq!(fleet.wait(&id), code);
        assert_eq!(
            fleet.in_fetched(&id, "grep -r . | sort"),
            "score:score\nworkdir/config:new\nworkdir/outputs/model:weights"
        );
    }
}

#[test]
fn a_job_is_told_in_its_log_what_its_own_ignore_file_has_left_out() {
    let fleet = Fleet::start();
    fleet.write("project/.sunwardignore", "checkpoints/");

    let log = fleet
        .run("--workdir project", "mkdir checkpoints __pycache__; touch checkpoints/model __pycache__/x");

    assert_eq!(log, "sunward: not kept, as .sunwardignore names them: checkpoints\n");
}

#[test]
fn the_last_save_of_a_job_that_succeeds_is_its_checkpoint() {
    let fleet = Fleet::start();

    let id = fleet
        .submit("", &format!("cd $SUNWARD_CHECKPOINT_DIR; echo epoch1 > state; {ASK}; echo final > state"));

    assert_eq!(fleet.wait(&id), 0);
    assert_eq!(fleet.in_fetched(&format!("{id} --checkpoint"), "cat state"), "final");
}

#[test]
fn a_job_that_ends_with_no_checkpoint_has_its_checkpoint_folder_among_its_results() {
    let fleet = Fleet::start();

    let id = fleet.submit("--time 1s", "echo half > $SUNWARD_CHECKPOINT_DIR/state; sleep 600");

    assert_eq!(
        (fleet.wait(&id), fleet.in_fetched(&id, "grep -r .").as_str()),
        (143, "checkpoint-uncommitted/state:half")
    );
    assert!(fleet.refused(&format!("fetch {id} --checkpoint")).contains("has committed no checkpoint"));
}

#[test]
fn a_save_on_the_signal_at_the_limit_or_at_a_cancel_is_kept_and_resubmit_goes_on_from_it() {
    let fleet = Fleet::start();
    fleet.write("project/input", "uploaded");
    let script = "state=$SUNWARD_CHECKPOINT_DIR/state; [ ! -e $state ] || { cat input $(cat $state); exit; }
        trap 'echo $PWD/weights > $state; echo saved > weights; exit 0' TERM; echo ready; sleep 600 & wait";
    let late = fleet.submit("--resumable --workdir project --time 1s", script);
    let cancelled = fleet.submit("--resumable --workdir project --regions oslo --time 1h", script);
    fleet.await_log(&cancelled, "ready");
    assert!(fleet.refused(&format!("resubmit {cancelled}")).contains("has not ended"));
    fleet.ok(&format!("cancel {cancelled}"));

    for id in [late, cancelled] {
        assert_eq!(fleet.wait(&id), 1);
        assert_eq!(fleet.in_fetched(&format!("{id} --checkpoint"), "ls"), "state\nworkdir");
        let new = fleet.ok(&format!("resubmit {id} --time 5m")).trim().to_owned();

        assert_eq!((fleet.wait(&new), fleet.logs(&new).as_str()), (0, "uploadedsaved\n"));
        assert_eq!(fleet.status(&new)["time"], "5m");
    }
}

#[test]
fn resubmit_failed_runs_only_the_tasks_that_failed() {
    let fleet = Fleet::start();
    let id = fleet.submit("--array 0-5", "[ -e $TEST/mended ] || ((SUNWARD_ARRAY_INDEX % 3 != 1))");
    assert_eq!(fleet.wait(&id), 1);
    fleet.write("mended", "");

    let new = fleet.ok(&format!("resubmit {id} --failed --key again")).trim().to_owned();

    assert_eq!((fleet.wait(&new), &fleet.status(&new)["tasks"]), (0, &json(r#"{"succeeded": 2}"#)));
    assert_eq!([1, 4].map(|task| fleet.attempts(&format!("{new}.{task}"))), ["tokyo succeeded"; 2]);
    assert_eq!(fleet.ok(&format!("resubmit {id} --failed --key again")).trim(), new);
    assert!(fleet.refused(&format!("resubmit {new} --failed")).contains("has no task that failed"));
}

#[test]
fn odd_links_names_and_depths_and_a_gangs_clashes_lose_no_output() {
    let fleet = Fleet::start();
    let deep = "python3 -c \"import os\nfor _ in range(2100): os.mkdir('d'); os.chdir('d')\nopen('file', 'w').write('deep')\"";
    let clash = |file| {
        format!("if [ $NODE_RANK = {file} ]; then echo f > logs; else mkdir logs; echo d > logs/in; fi")
    };
    let cases = [
        ("", r"ln -s $'caf\xe9' latest".into(), "readlink latest | od -An -tx1", "63 61 66 e9 0a"),
        ("", deep.into(), r"find d -name file -execdir cat {} \;", "deep"),
        (
            "",
            r"echo kanji > $(printf '\x88\x9f%.0s' {1..127})".into(),
            r"cat $(printf '\x88\x9f%.0s' {1..127})",
            "kanji",
        ),
        ("", r"echo one > $'r\xff'; echo two > 'r\xff'".into(), r"cat $'r\xff' 'r\xff'", "one\ntwo"),
        ("--nodes 2", clash(0), "cat logs logs.rank-1/in", "f\nd"),
        ("--nodes 2", clash(1), "cat logs/in logs.rank-1", "d\nf"),
    ];
    for (flags, make, look, expected) in cases {
        let id = fleet.submit(flags, &format!("cd $SUNWARD_OUTPUT_DIR; echo weights > model; {make}"));

        assert_eq!(fleet.wait(&id), 0, "{make}");
        let look = format!("PATH=/usr/bin:/bin; grep -q weights model; {look}");
        assert_eq!(fleet.in_fetched(&id, &look), expected);
    }
}

fn many_files_come_back(make: &str, count: &str) {
    let fleet = Fleet::start();
    let id = fleet.submit("", &format!("cd $SUNWARD_OUTPUT_DIR; python3 -c \"import os\n{make}\""));

    fleet.ok(&format!("wait {id}"));

    assert_eq!(fleet.in_fetched(&id, "find . -type f | wc -l"), count);
}

#[test]
#[ignore = "SKIPPED: takes minutes; run `make test-full`"]
fn a_list_of_files_over_128_mib_and_a_million_files_come_back() {
    let long_paths = "for _ in range(15): os.mkdir('d' * 250); os.chdir('d' * 250)\nfor i in range(36000): open(str(i), 'w').close()";
    many_files_come_back(long_paths, "36000");
    let million =
        "for d in range(1000):\n os.mkdir(str(d))\n for i in range(1000): open(f'{d}/{i}', 'w').close()";
    many_files_come_back(million, "1000000");
}

#[test]
fn what_cannot_be_stored_stays_on_the_node_for_a_time_and_the_job_does_not_read_as_a_success() {
    let mut fleet = Deployed::started(&format!("{TOKYO}{ONE_NODE}"), "jobs.keep_unstored = '8s'");
    let too_deep = "import os\nfor _ in range(90): os.mkdir('d' * 200); os.chdir('d' * 200)\nopen('file', 'w').write('deep')";

    let id = fleet
        .submit("", &format!("echo weights > model; cd $SUNWARD_CHECKPOINT_DIR; python3 -c \"{too_deep}\""));

    assert_eq!(fleet.wait(&id), 1);
    let status = fleet.status(&id);
    let reason = status["reason"].as_str().unwrap();
    assert_eq!(status["state"], "failed", "{reason}");
    assert!(reason.starts_with("exited with code 0, but not all"), "{reason}");
    assert!(status["checkpoint"].is_null(), "a checkpoint must be whole");
    assert!(reason.contains("longer than 16 KiB; node tokyo-a-0 keeps them in "), "{reason}");
    let folder = reason.split(" keeps them in ").nth(1).unwrap().split(" until ").next().unwrap();
    assert_eq!(fleet.in_fetched(&id, "cat workdir/model"), "weights");
    fleet.kill("tokyo-a-0");
    fleet.start_all();
    assert_eq!(bash(&format!("find {folder}/files -name file -printf %s")), "4");
    eventually("the folder to go", || (!std::path::Path::new(folder).exists()).then_some(()));
}

#[test]
fn each_rank_of_a_gang_keeps_appending_to_its_own_output_through_many_moves() {
    let topology = TOPOLOGY.replace("nodes = 1", "nodes = 2");
    let fleet = Fleet::with_files(&[("topology.toml", &topology), ("policy.toml", NO_PLANNER)]);
    let script = "printf $NODE_RANK >> $SUNWARD_OUTPUT_DIR/metrics; [ $SUNWARD_ATTEMPT = 5 ] && exit
        trap 'exit 0' TERM; echo ready $SUNWARD_ATTEMPT; sleep 600 & wait";
    let id = fleet.submit("--nodes 2 --resumable --checkpoints explicit", script);

    for (to, attempt) in ["oslo", "tokyo", "oslo", "tokyo"].iter().zip(1..) {
        (0..2).for_each(|rank| fleet.await_log(&id, &format!("[{rank}] ready {attempt}")));
        fleet.ok(&format!("migrate {id} --to {to}"));
    }

    assert_eq!(fleet.wait(&id), 0);
    assert_eq!(fleet.in_fetched(&id, "grep . *"), "metrics:00000\nmetrics.rank-1:11111");
}

#[test]
fn an_upload_leaves_out_what_git_ignores_names_a_link_that_will_dangle_and_expands_a_tilde() {
    let fleet = Fleet::start();
    [
        ("project/.gitignore", ".env\n.venv/"),
        ("project/.env", "TOKEN=1"),
        ("project/.venv/x", ""),
        ("job.yaml", "{command: ls -A, workdir: ~/project}"),
    ]
    .iter()
    .for_each(|(name, content)| fleet.write(name, content));
    std::os::unix::fs::symlink("../shared", fleet.path("project/common")).unwrap();

    let run = fleet.command("run -f job.yaml").env("HOME", fleet.path("")).output().unwrap();

    let printed = text(&run.stderr);
    assert_eq!(succeeded(run), ".gitignore\ncommon\n");
    assert!(printed.contains(".sunwardignore: .env, .venv\n"), "{printed}");
    assert!(printed.contains("common -> ../shared"), "{printed}");
}
