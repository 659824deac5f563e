import os
import socket
import stat

from bench.lab import Lab, wait_until
from bench.systems import GPUS, Job, System

# These settings make Slurm schedule on every event, with no pause between passes. The epilog makes the end of
# a job such an event.
SETTINGS = """
ClusterName=bench
SlurmUser=root
SlurmctldHost={host}(127.0.0.1)
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
SlurmctldDebug=error
SlurmdDebug=error
MailProg=/bin/true
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
GresTypes=gpu
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1,bf_interval=5,bf_continue
Epilog=/bin/true
MaxJobCount=100000
MaxArraySize=100000
MinJobAge=30
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName=node NodeHostname={host} NodeAddr=127.0.0.1 CPUs=32 Gres=gpu:{gpus}
PartitionName=usual Nodes=node PriorityTier=1 Default=YES
PartitionName=urgent Nodes=node PriorityTier=2 PreemptMode=OFF
"""


class Slurm(System):
    name = "Slurm"

    def __init__(self, lab: Lab) -> None:
        super().__init__(lab)
        folder = lab.folder
        host = socket.gethostname().partition(".")[0]
        for gpu in range(GPUS):
            os.mknod(folder / f"gpu{gpu}", stat.S_IFCHR | 0o666, os.stat(os.devnull).st_rdev)
        lab.write("gres.conf", f"Name=gpu File={folder}/gpu[0-{GPUS - 1}]\n")
        settings = lab.write("slurm.conf", SETTINGS.format(folder=folder, host=host, gpus=GPUS))
        lab.environment["SLURM_CONF"] = str(settings)
        lab.run(["mungekey", "--create", "--keyfile", "munge.key"])
        files = [
            f"--{flag}={folder}/munge.{flag.split('-')[0]}"
            for flag in ["socket", "key-file", "pid-file", "seed-file"]
        ]
        lab.start(
            "munge", ["munged", "--foreground", "--force", "--origin=127.0.0.1", "--num-threads=10", *files]
        )
        wait_until("munge", (folder / "munge.socket").exists)
        self.servers = {"slurmctld": lab.start("slurmctld", ["slurmctld", "-D"])}
        wait_until("slurmctld", lambda: "UP" in lab.run(["scontrol", "ping"], may_fail=True))
        self.servers["slurmd"] = lab.start("slurmd", ["slurmd", "-D", "-N", "node"])
        wait_until("slurmd", lambda: lab.run(["sinfo", "--noheader", "--format=%t"]) == "idle")
        self.submit_methods = {"sbatch": self._sbatch, "srun": self._srun}

    def _sbatch(self, job: Job, *more: str) -> str:
        partition = "urgent" if job.is_urgent else "usual"
        script = self.lab.write("job.sh", f"#!/bin/bash\n{job.script}\n")
        flags = ["--parsable", "--output=/dev/null", f"--gres=gpu:{job.gpus}", f"--partition={partition}"]
        return self.lab.run(["sbatch", *flags, *more, script])

    def _srun(self, job: Job) -> str:
        return self.lab.run(["srun", "--quiet", f"--gres=gpu:{job.gpus}", *job.command])

    def version(self) -> str:
        return self.lab.run(["sinfo", "--version"]).split()[-1]

    def cancel(self, job: str) -> None:
        self.lab.run(["scancel", job])

    def is_idle(self) -> bool:
        return not self.lab.run(["squeue", "--noheader"])

    def run_array(self, tasks: int) -> None:
        self._sbatch(Job("true"), f"--array=1-{tasks}")
        wait_until("the array", self.is_idle, every=0.25, timeout=600)

    def queue(self, jobs: int) -> None:
        for number in range(jobs):
            self._sbatch(Job(f"true {number}"))
