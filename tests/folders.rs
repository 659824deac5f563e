//! Tests that a job's folders have the same paths on every node, and that its temporary folders and
//! account are private to it.

use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use crate::deployed::*;
use crate::fleet::*;

/// A job script that saves absolute paths and links, fails, and follows them on its second attempt.
const STORES_PATHS: &str = r#"cd $SUNWARD_CHECKPOINT_DIR
    if [ -e best ]; then
        cat latest/w $(cat best); echo weights > $SUNWARD_OUTPUT_DIR/w; ln -s $SUNWARD_OUTPUT_DIR/w $SUNWARD_OUTPUT_DIR/final; exit
    fi
    mkdir step-1; echo weights | tee step-1/w $OLDPWD/w > /dev/null; ln -s $PWD/step-1 latest; realpath $OLDPWD/w > best
    touch $SUNWARD_CHECKPOINT_READY; while [ -e $SUNWARD_CHECKPOINT_READY ]; do sleep 0.02; done; exit 1"#;

fn paths_hold_after_a_retry(fleet: &Fleet) {
    let id = fleet.submit("--resumable --retries 1", STORES_PATHS);

    assert_eq!((fleet.wait(&id), fleet.logs(&id).as_str()), (0, "weights\nweights\n"));
    assert_eq!(fleet.in_fetched(&id, "cat final"), "weights");
}

/// Returns whether this user can create a mount namespace, which Sunward needs to isolate jobs.
fn can_mount() -> bool {
    let flags = if nix::unistd::geteuid().is_root() { "-m" } else { "-Urm" };
    host_has(
        "mount namespaces",
        Command::new("unshare").args([flags, "true"]).status().is_ok_and(|status| status.success()),
    )
}

#[test]
fn paths_that_a_job_has_saved_hold_in_its_next_attempt_on_any_node_and_for_exec() {
    if !can_mount() {
        return;
    }
    let fleet = Fleet::start();
    paths_hold_after_a_retry(&fleet);
    let id = fleet.submit(
        "--resumable",
        "echo $SUNWARD_REGION > /tmp/place; pwd -P; echo in $SUNWARD_REGION; sleep 600",
    );
    fleet.await_log(&id, "in tokyo");

    fleet.ok(&format!("migrate {id} --to oslo"));

    fleet.await_log(&id, "in oslo");
    assert_eq!(fleet.logs(&id), format!("/sunward/{id}/work\nin tokyo\n/sunward/{id}/work\nin oslo\n"));
    assert_eq!(fleet.ok(&format!("exec {id} -- cat /tmp/place")), "oslo\n");
}

#[test]
fn temporary_folders_are_the_jobs_own_and_it_has_an_account() {
    if !(is_root() && can_mount()) {
        return;
    }
    let fleet = Fleet::start();
    let files =
        ["/tmp", "/var/tmp", "/dev/shm"].map(|folder| format!("{folder}/notes-{}", fleet.port)).join(" ");
    let id = fleet.submit("", &format!("echo private | tee {files}; sleep 600"));
    fleet.await_log(&id, "private");

    let seen = fleet.run(
        "",
        &format!(
            "cat {files} 2>/dev/null; whoami; id -gn; getent passwd $UID | cut -d : -f 6; echo $USER $HOME"
        ),
    );

    assert_eq!(seen, "user\nuser\n/sunward/tokyo-2/home\nuser /sunward/tokyo-2/home\n");
    assert_eq!(bash(&format!("cat {files} 2>/dev/null || true")), "");
}

#[test]
fn a_dataset_in_the_machines_tmp_is_still_there_for_its_job() {
    let data = tempfile::tempdir_in("/tmp").unwrap();
    std::fs::set_permissions(&data, PermissionsExt::from_mode(0o755)).unwrap();
    std::fs::write(data.path().join("shard"), "samples").unwrap();
    let dataset =
        format!("[[dataset]]\nname = 'images'\nsize = '1G'\nreplicas.tokyo = '{}'\n", data.path().display());
    let fleet =
        Fleet::with_files(&[("topology.toml", &format!("{TOKYO}{ONE_NODE}{dataset}")), ("policy.toml", "")]);

    assert_eq!(fleet.run("--dataset images", "cat $SUNWARD_DATASET_IMAGES/shard"), "samples");
}

/// Starts a fleet whose node agent runs under the command `wrapper`, in a mount namespace that the
/// script `prepare` has set up.
fn with_agent_under(prepare: &str, wrapper: &str) -> Deployed {
    let mut fleet = Deployed::init(&format!("{TOKYO}{ONE_NODE}"), "");
    let site = "fleet/sites/tokyo/nodes/tokyo-a-0";
    let home = fleet.path("").display().to_string();
    let script = format!(
        "cd {home}; cp {SUNWARD} sunward; cp -r {site} site; mkdir -p state/tokyo-a-0; {prepare}
        exec {wrapper} ./sunward node --site site --dir state/tokyo-a-0"
    );
    fleet.spawn("tokyo-a-0", Command::new("unshare").args(["-m", "bash", "-ec", &script]));
    fleet.start_all();
    fleet
}

#[test]
fn an_agent_that_is_not_root_gives_the_same_paths_and_a_private_tmp() {
    let allows_it = Command::new("setpriv").args(["--reuid=12345", "unshare", "-Ur", "true"]).output();
    if !(is_root() && host_has("user namespaces", allows_it.is_ok_and(|output| output.status.success()))) {
        return;
    }
    let as_user = "setpriv --reuid=12345 --regid=12345 --clear-groups env PATH=/usr/bin:/bin";
    let fleet = with_agent_under("chown -R 12345 site state/tokyo-a-0; chmod 755 state", as_user);

    paths_hold_after_a_retry(&fleet);
    let id = fleet.submit("", "id -u > /tmp/own; ls /tmp; sleep 600");
    fleet.await_log(&id, "own\n");
    assert_eq!([fleet.logs(&id), fleet.ok(&format!("exec {id} -- cat /tmp/own"))], ["own\n", "12345\n"]);
}

#[test]
fn an_agent_that_cannot_mount_as_in_a_pod_gives_the_same_paths_an_account_and_closed_files() {
    if !(is_root() && can_mount()) {
        return;
    }
    let own_machine = "mkdir -p /sunward jobs; mount --bind jobs /sunward; cp /etc/passwd .; mount --bind passwd /etc/passwd";
    let fleet = with_agent_under(own_machine, "setpriv --bounding-set=-sys_admin,-sys_ptrace");

    paths_hold_after_a_retry(&fleet);
    assert_eq!(fleet.run("", "whoami; umask; echo $TMPDIR"), "user\n0077\n/sunward/tokyo-2/tmp\n");
    eventually("the clean-up", || fleet.path("jobs").read_dir().unwrap().next().is_none().then_some(()));
}
