//! Tests of the Slurm provider against real Slurms, each in a container, as a user without a shell.

use crate::clouds::{await_no_leases, reachable_region, works};
use crate::containers::Container;
use crate::deployed::*;
use crate::fleet::*;
use crate::leases::SAVES_SLOWLY;

const POLICY: &str = "planner.enabled = false\nrenting.idle_release = '1s'\ntiming.heartbeat = '400ms'";
/// A script that starts a Slurm whose one node has 12 CPUs and 3 GPUs.
const BOOT: &str =
    "set -e; useradd --system --user-group --home-dir /var/lib/sunward --shell /usr/sbin/nologin sunward
cat > /etc/slurm/slurm.conf <<END
ClusterName=test
SlurmctldHost=$(hostname)
SlurmUser=root
StateSaveLocation=/var/spool
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
MailProg=/bin/true
GresTypes=gpu
SlurmdParameters=config_overrides
NodeName=$(hostname) CPUs=12 RealMemory=30000 Gres=gpu:h100:3
PartitionName=all Nodes=ALL Default=YES
END
echo 'Name=gpu Type=h100 File=/dev/gpu[0-2]' > /etc/slurm/gres.conf
case $(sinfo --version) in *22.05*) ;; *) echo CgroupPlugin=disabled > /etc/slurm/cgroup.conf ;; esac
for n in 0 1 2; do mknod /dev/gpu$n c 1 3; done
install -d -o munge /run/munge; runuser -u munge -- munged --force
slurmctld -D & exec slurmd -D";

fn a_slurm_job_becomes_a_node_and_saves_its_jobs_when_it_is_cancelled(suite: &str) {
    let image = bash(&format!("{}/scripts/local-base-images.sh slurm {suite}", repository().display()));
    let mut fleet = Deployed::init(TOKYO, POLICY);
    fleet.write("boot.sh", BOOT);
    let slurm = Container::start(&format!(
        "--init --ulimit memlock=1048576:1048576 -v {}:/boot.sh:ro -v {}/deploy/providers:/providers:ro {image} sh /boot.sh",
        fleet.path("boot.sh").display(),
        repository().display()
    ));
    let variables =
        "-e SUNWARD_FLEET -e SUNWARD_CLUSTER -e SUNWARD_NODE -e SUNWARD_GPUS -e SETUP -e STORE_KEY=hunter2";
    let as_sunward = format!("docker exec -i --user sunward {variables} {}", slurm.0);
    let verbs = ["create", "delete", "list"].map(|verb| {
        format!("{verb} = '{as_sunward} prlimit --memlock=65536 bash /providers/slurm.sh {verb}'\n")
    });
    let provider = format!(
        "[region.cluster.provider]\nkind = 'command'\n{}env.SETUP = 'test -z \"$STORE_KEY\" && export SUNWARD_EMULATE=true'",
        verbs.concat()
    );
    fleet.write("topology.toml", &format!("{}{SPOT}{provider}", reachable_region()));
    fleet.init_again("");
    let submit_stranger = format!(
        "docker exec {} sbatch -J other --gres gpu:1 --mem 1 -o /dev/null --wrap 'sleep 600'",
        slurm.0
    );
    eventually("Slurm", || works(&submit_stranger));
    fleet.start_all();
    let show = "echo $(id -un) $CUDA_VISIBLE_DEVICES $(ulimit -l)";

    let id = fleet.submit("--resumable --gpus 2", &format!("{show}; {SAVES_SLOWLY}"));

    fleet.await_log(&id, "ready");
    assert!(fleet.logs(&id).contains("sunward 1,2 1024\n"), "{}", fleet.logs(&id));
    assert_eq!(bash(&format!("{as_sunward} squeue -h -u sunward -o '%C %m'")), "7 18000M");
    bash(&format!("{as_sunward} scancel --user sunward"));
    assert_eq!((fleet.wait(&id), fleet.attempts(&id).as_str()), (0, "tokyo reclaimed, tokyo succeeded"));
    assert!(fleet.logs(&id).ends_with("\nsaved\n"), "{}", fleet.logs(&id));
    await_no_leases(&fleet);
    assert_eq!(bash(&format!("{as_sunward} squeue -h -o %j")), "other");
}

#[test]
#[ignore = "SKIPPED: needs Docker, root and debootstrap; run `make test-full`"]
fn the_slurm_of_debian_12_gives_nodes() {
    a_slurm_job_becomes_a_node_and_saves_its_jobs_when_it_is_cancelled("bookworm");
}

#[test]
#[ignore = "SKIPPED: needs Docker, root and debootstrap; run `make test-full`"]
fn the_slurm_of_debian_testing_gives_nodes() {
    a_slurm_job_becomes_a_node_and_saves_its_jobs_when_it_is_cancelled("testing");
}
