import asyncio
import json
import ssl
import uuid
from typing import Any

import nats

from bench.fleet import Fleet
from bench.lab import Lab, wait_until
from bench.systems import Job, System


class Sunward(System):
    name = "Sunward"

    def __init__(self, lab: Lab) -> None:
        super().__init__(lab)
        self.fleet = fleet = Fleet(lab)
        fleet.start_nodes()
        pids = fleet.pids
        self.servers = {
            "region": pids["east region"],
            "NATS leaf": pids["east nats"],
            "node": pids["east-a-0"],
        }
        self._loop = asyncio.new_event_loop()
        login = json.loads(fleet.client_file.read_text())
        self._prefix = login["subject_prefix"]
        fields = {name: login[name] for name in ["user", "password", "inbox_prefix"]}
        tls = ssl.create_default_context(cadata=login["ca"]) if "ca" in login else None
        self._nats = self._loop.run_until_complete(nats.connect(login["urls"], tls=tls, **fields))
        lab.on_exit(lambda: self._loop.run_until_complete(self._nats.close()))
        self.submit_methods = {
            "sunward submit": self._run,
            "NATS API": lambda job: self._submit(describe(job)),
        }

    def _call(self, verb: str, request: dict[str, Any]) -> Any:
        asking = self._nats.request(f"{self._prefix}.{verb}", json.dumps(request).encode(), timeout=10)
        reply = json.loads(self._loop.run_until_complete(asking).data)
        if "error" in reply:
            raise RuntimeError(reply["error"]["message"])
        return reply

    def _run(self, job: Job) -> str:
        flags = [f"--gpus={job.gpus}", f"--class={describe(job)['class']}", "--resumable"]
        return self.fleet.cli("submit", *flags, "--", *job.command)

    def _submit(self, job: dict[str, Any]) -> str:
        return str(self._call("job.submit", {"key": str(uuid.uuid4()), "job": job})["id"])

    def version(self) -> str:
        return self.fleet.cli("--version").split()[-1]

    def cancel(self, job: str) -> None:
        self._call("job.cancel", {"id": job})

    def is_idle(self) -> bool:
        page = self._call("job.list", {})
        return not (page["jobs"] or page.get("cursor"))

    def run_array(self, tasks: int) -> None:
        array = self._submit({"command": ["/bin/true"], "array": f"1-{tasks}"})
        wait_until("the array", lambda: self._call("job.status", {"id": array})["terminal"], every=0.05)
        if (status := self._call("job.status", {"id": array}))["state"] != "succeeded":
            raise RuntimeError(status["reason"])


def describe(job: Job) -> dict[str, Any]:
    kind = "training" if job.is_urgent else "batch"
    return {"command": job.command, "gpus": job.gpus, "class": kind, "resumable": True}
