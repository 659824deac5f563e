import http.client
import itertools
import json
from typing import Any

from bench.lab import Argv, Lab, wait_until
from bench.systems import GPUS, Job, System

# The amount of CPU that represents one GPU, because Nomad finds no real GPUs here.
MHZ_PER_GPU = 1000
# A command prefix that hides the cgroups, which Nomad's client would otherwise rearrange for the whole
# machine. The other schedulers under test do not use cgroups either.
WITHOUT_CGROUPS = ["unshare", "--mount", "sh", "-c", 'umount --recursive /sys/fs/cgroup && exec "$@"', "sh"]

COMMON = """
bind_addr = "127.0.0.1"
log_level = "error"
disable_update_check = true
advertise {
  http = "127.0.0.1"
  rpc = "127.0.0.1"
  serf = "127.0.0.1"
}
consul {
  auto_advertise = false
  server_auto_join = false
  client_auto_join = false
}
"""
SERVER = """
data_dir = "{folder}/server"
server {{
  enabled = true
  bootstrap_expect = 1
  default_scheduler_config {{
    preemption_config {{ batch_scheduler_enabled = true }}
  }}
}}
"""
CLIENT = """
data_dir = "{folder}/client"
ports {{ http = 4656 }}
client {{
  servers = ["127.0.0.1"]
  enabled = true
  network_interface = "lo"
  cpu_total_compute = {mhz}
  gc_disk_usage_threshold = 100
  options {{ "fingerprint.denylist" = "env_aws,env_azure,env_digitalocean,env_gce" }}
}}
plugin "raw_exec" {{
  config {{ enabled = true }}
}}
"""


class Nomad(System):
    name = "Nomad"

    def __init__(self, lab: Lab) -> None:
        super().__init__(lab)
        common = lab.write("common.hcl", COMMON)
        server = lab.write("server.hcl", SERVER.format(folder=lab.folder))
        self.servers = {
            "server": lab.start("server", ["nomad", "agent", "-config", common, "-config", server])
        }
        # Wait for the server's keys, because a client that connects earlier retries only after 30 seconds.
        keys = ["nomad", "operator", "root", "keyring", "list"]
        wait_until("Nomad's server", lambda: "active" in lab.run(keys, may_fail=True), every=0.3)
        client = lab.write("client.hcl", CLIENT.format(folder=lab.folder, mhz=GPUS * MHZ_PER_GPU))
        agent: Argv = ["nomad", "agent", "-config", common, "-config", client]
        self.servers["client"] = lab.start("client", [*WITHOUT_CGROUPS, *agent])
        nodes = ["nomad", "node", "status"]
        wait_until("Nomad's client", lambda: "ready" in lab.run(nodes, may_fail=True), every=0.3)
        self._http = http.client.HTTPConnection("127.0.0.1", 4646)
        self._numbers = itertools.count()
        self.submit_methods = {"nomad job run": self._run, "HTTP API": self._register}

    def _describe(self, job: Job, copies: int = 1) -> tuple[str, str]:
        name = f"job-{next(self._numbers)}"
        task = {
            "Name": "task",
            "Driver": "raw_exec",
            "Config": {"command": job.command[0], "args": job.command[1:]},
            "Resources": {"CPU": job.gpus * MHZ_PER_GPU, "MemoryMB": 32},
            "LogConfig": {"Disabled": True},
        }
        groups = [{"Name": "group", "Count": copies, "Tasks": [task]}]
        fields = {"ID": name, "Type": "batch", "Priority": 90 if job.is_urgent else 10, "TaskGroups": groups}
        return name, json.dumps({"Job": fields})

    def _call(self, method: str, path: str, body: str | None = None) -> Any:
        self._http.request(method, f"/v1/{path}", body)
        reply = self._http.getresponse()
        if reply.status != http.client.OK:
            raise RuntimeError(reply.read().decode())
        return json.load(reply)

    def _run(self, job: Job) -> str:
        name, body = self._describe(job)
        self.lab.run(["nomad", "job", "run", "-detach", "-json", self.lab.write("job.json", body)])
        return name

    def _register(self, job: Job, copies: int = 1) -> str:
        name, body = self._describe(job, copies)
        self._call("POST", "jobs", body)
        return name

    def version(self) -> str:
        return self.lab.run(["nomad", "version"]).split()[1]

    def cancel(self, job: str) -> None:
        self._call("DELETE", f"job/{job}")

    def is_idle(self) -> bool:
        return all(job["Status"] == "dead" for job in self._call("GET", "jobs"))

    def run_array(self, tasks: int) -> None:
        name = self._register(Job("true"), tasks)

        def completed() -> Any:
            return self._call("GET", f"job/{name}/summary")["Summary"]["group"]["Complete"]

        wait_until("the array", lambda: completed() == tasks, every=0.1, timeout=600)
