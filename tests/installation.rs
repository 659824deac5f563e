//! Tests of installing Sunward: from the package, with the deployment guide's commands, and from
//! git.

use std::process::Command;

use crate::containers::{Container, base_image};
use crate::fleet::*;

/// Each machine in the deployment guide, with its networks. The only network that sites share is
/// the hub's.
const MACHINES: [(&str, &[&str]); 8] = [
    ("desk", &["hub", "tokyo", "oslo", "lima"]),
    ("hub.example.net", &["hub"]),
    ("tokyo.example.net", &["tokyo", "hub"]),
    ("oslo.example.net", &["oslo", "hub"]),
    ("lima.example.net", &["lima", "hub"]),
    ("gpu-1.tokyo.example.net", &["tokyo"]),
    ("gpu-1.oslo.example.net", &["oslo"]),
    ("gpu-1.lima.example.net", &["lima"]),
];
/// A script that boots systemd in a container, with a cgroup hierarchy of its own.
const BOOT: &str = "umount -R /sys/fs/cgroup; mount -t cgroup2 none /sys/fs/cgroup; cp /files/lib*.so.1 /usr/lib
    mkdir -p /root/.ssh; cp /files/key /root/.ssh/id_ed25519; cp /files/key.pub /root/.ssh/authorized_keys
    echo StrictHostKeyChecking accept-new > /root/.ssh/config; echo 127.0.0.1 $(hostname) >> /etc/hosts
    systemctl mask -q systemd-sysctl systemd-binfmt systemd-modules-load getty.target; exec /lib/systemd/systemd";

struct Network(String);

impl Drop for Network {
    fn drop(&mut self) {
        _ = Command::new("docker").args(["network", "rm", &self.0]).output();
    }
}

/// Converts the deployment guide to a script. The script runs the shell blocks in order, and writes
/// each TOML block to the file that its first line names.
fn guide_as_script() -> String {
    let guide = std::fs::read_to_string(repository().join("docs/operating/deploy.md")).unwrap();
    let step = |block: &str| match block.split_once('\n').unwrap() {
        ("sh", commands) => commands.to_owned(),
        ("toml", text) => format!("cat > {} <<'END'\n{text}END\n", &text.lines().next().unwrap()[2..]),
        _ => String::new(),
    };
    guide.split("```").skip(1).step_by(2).map(step).collect()
}

#[test]
#[ignore = "SKIPPED: needs Docker, root and debootstrap; run `make test-full`"]
fn the_deployment_guide_leads_from_the_package_to_a_job_moved_between_secured_sites() {
    let workspace = Fleet::unstarted(&[("boot.sh", BOOT)]);
    let image = base_image();
    let repository = repository().display().to_string();
    let files = workspace.path("").display().to_string();
    crate::gpus::build_stand_ins(&workspace.path(""));
    bash(&format!(
        "cd {files}; ssh-keygen -q -t ed25519 -N '' -f key; DPKG_DEB_COMPRESSOR_TYPE=none {repository}/scripts/build-deb.sh {SUNWARD} sunward.deb"
    ));
    let network = |name: &str| format!("sunward-test-{}-{name}", std::process::id());
    let _networks = MACHINES[0]
        .1
        .iter()
        .map(|name| Network(bash(&format!("docker network create --internal {}", network(name)))))
        .collect::<Vec<_>>();
    let machines = MACHINES.map(|(host, networks)| {
        let options = "--cap-add SYS_ADMIN --cgroupns private --security-opt apparmor=unconfined --tmpfs /run --env container=docker";
        let machine = Container(bash(&format!(
            "docker create {options} --volume {files}:/files:ro --hostname {host} --network {} --network-alias {host} {image} sh /files/boot.sh", network(networks[0])
        )));
        networks[1..].iter().for_each(|name| _ = bash(&format!("docker network connect --alias {host} {} {}", network(name), machine.0)));
        bash(&format!("docker start {}", machine.0));
        machine
    });
    let run = |machine: usize, script: &str| {
        Command::new("docker")
            .args([
                "exec",
                "--workdir",
                "/root",
                &machines[machine].0,
                "timeout",
                "400",
                "bash",
                "-exc",
                script,
            ])
            .output()
            .unwrap()
    };
    (0..machines.len()).for_each(|machine| {
        eventually("sshd", || run(machine, "systemctl is-active ssh").status.success().then_some(()))
    });

    let printed = succeeded(run(0, &format!("cp /files/sunward.deb .\n{}", guide_as_script())));

    let status =
        json(&succeeded(run(0, "SUNWARD_CLIENT=fleet/clients/operator.json sunward status tokyo-2 --json")));
    assert_eq!(attempts_of(&status), "tokyo migrated, oslo succeeded");
    assert!(printed.contains("over TLS"), "{printed}");
    assert!(printed.lines().any(|line| line.starts_with("0,1")), "{printed}");
    assert!(printed.contains("resuming at step"), "{printed}");
    let install_again =
        "rm -rf again; cp -a /etc/sunward/*-0 again; reloads() { journalctl -q | grep -c 'Reloading'; }
        before=$(reloads); sh again/install.sh; journalctl --sync; [ $(reloads) = $before ]";
    succeeded(run(5, install_again));
    assert!(
        succeeded(run(0, "cd /; sunward simulate; test -s /usr/share/bash-completion/completions/sunward"))
            .contains("Deadlines")
    );
}

#[test]
#[ignore = "SKIPPED: builds the last commit anew; run `make test-full`"]
fn installed_from_a_git_url_it_runs_a_job_and_a_simulation() {
    let workspace = Fleet::unstarted(&[]);
    let repository = repository().display().to_string();
    // Share the checkout's target folder to reuse its dependencies. Clean Sunward's own crates
    // before and after, because Cargo would confuse the checkout's with the commit's.
    let script = format!(
        "cd {}; export XDG_STATE_HOME=$PWD CARGO_TARGET_DIR={repository}/target
        clean() {{ cargo clean --quiet --release --workspace --manifest-path {repository}/Cargo.toml; }}
        clean; cargo install --quiet --locked --git file://{repository} sunward --root . || {{ clean; exit 1; }}; clean
        bin/sunward up --port {} & trap 'kill $!; wait' EXIT
        until [ -e sunward/fleet/client.json ]; do kill -0 $!; sleep 0.1; done
        bin/sunward run -- printenv SUNWARD_REGION; bin/sunward simulate",
        workspace.path("").display(),
        workspace.port
    );

    let printed = bash(&script);

    assert!(printed.starts_with("tokyo\n"), "{printed}");
    assert!(printed.contains("Deadlines"), "{printed}");
}
