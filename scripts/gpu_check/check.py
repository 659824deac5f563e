"""Tests Sunward on this machine's real GPUs, and prints a table. See docs/operating/hardware.md.

It starts a fleet of two regions on loopback. Each has one node, and both nodes offer all of the GPUs.
"""

import argparse
import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

REGIONS = ["east", "west"]
TIMEOUT = 120
JOB = Path(__file__).with_name("job.py")


class Failed(Exception):
    """A check has failed, for the reason that is its message."""


class Skipped(Exception):
    """A check cannot be made on this machine, for the reason that is its message."""


def require(condition: object, problem: str) -> None:
    if not condition:
        raise Failed(problem)


def capture(command: str | list[str], **options: Any) -> subprocess.CompletedProcess[str]:
    return subprocess.run(command, capture_output=True, text=True, check=False, **options)


def last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2]


def wait_for(what: str, is_so: Callable[[], object]) -> None:
    deadline = time.monotonic() + TIMEOUT
    while not is_so():
        require(time.monotonic() < deadline, f"gave up waiting for {what}")
        time.sleep(0.2)


class Fleet:
    """A fleet in `folder`, and the commands of one of its users."""

    def __init__(self, binary: Path, folder: Path) -> None:
        self.binary, self.folder = binary, folder
        self.environment = os.environ | {"SUNWARD_CLIENT": str(folder / "fleet/client.json")}
        self.jobs: list[str] = []

    def attempt(self, *words: str) -> subprocess.CompletedProcess[str]:
        return capture([str(self.binary), *words], cwd=self.folder, env=self.environment, timeout=TIMEOUT)

    def run(self, *words: str) -> str:
        done = self.attempt(*words)
        require(done.returncode == 0, f"sunward {words[0]}: {last_line(done.stderr)}")
        return done.stdout.strip()

    def clusters(self) -> list[dict[str, Any]]:
        regions = json.loads(self.attempt("fleet", "--json").stdout or '{"regions": []}')["regions"]
        return [region["clusters"][0] for region in regions]

    def submit(self, script: str, *flags: str) -> str:
        self.jobs.append(self.run("submit", "--workdir", "job", *flags, "--", "sh", "-c", script))
        return self.jobs[-1]

    def await_log(self, job: str, words: str) -> str:
        def has_ended() -> bool:
            return bool(json.loads(self.run("status", job, "--json"))["terminal"])

        wait_for(f"{job} to start", lambda: words in self.run("logs", job) or has_ended())
        log = self.run("logs", job)
        require(words in log, f"{job}: {last_line(log)}")
        return log

    def cancel_all(self) -> None:
        for job in self.jobs:
            self.attempt("cancel", job)
        while self.jobs:
            self.attempt("wait", self.jobs.pop())

    @contextlib.contextmanager
    def running(self, gpus: int, model: str, port: int) -> Iterator[None]:
        cluster = f'purchase = "owned", gpu_model = {json.dumps(model)}, gpus_per_node = {gpus}, nodes = 1'
        regions = (
            f'[[region]]\nname = "{name}"\ntimezone = "UTC"\ncluster = [{{ name = "{name}-a", {cluster} }}]\n'
            for name in REGIONS
        )
        (self.folder / "topology.toml").write_text("".join(regions))
        (self.folder / "policy.toml").write_text("planner.enabled = false\n")
        (self.folder / "job").mkdir()
        shutil.copy(JOB, self.folder / "job")
        self.run(*f"init --topology topology.toml --policy policy.toml --out fleet --port {port}".split())
        sites = self.folder / "fleet/sites"
        commands = [(sites / name, ["nats-server", "-c", "nats.conf"]) for name in ["hub", *REGIONS]]
        for name in REGIONS:
            for role, site in [("region", sites / name), ("node", sites / name / "nodes" / f"{name}-a-0")]:
                state = self.folder / f"{name}-{role}"
                commands.append((site, [str(self.binary), role, "--site", str(site), "--dir", str(state)]))
        with contextlib.ExitStack() as stack:
            log = stack.enter_context((self.folder / "agents.log").open("w"))
            for folder, command in commands:
                process = stack.enter_context(subprocess.Popen(command, cwd=folder, stdout=log, stderr=log))
                stack.callback(process.kill)
            stack.callback(self.cancel_all)
            wait_for("the nodes", lambda: sum(each["nodes_ready"] for each in self.clusters()) == 2)
            yield


class Checks:
    """The checks of a fleet on the GPUs with these `uuids`. Each returns what it has found, or raises."""

    def __init__(self, fleet: Fleet, uuids: list[str]) -> None:
        self.fleet, self.uuids = fleet, uuids

    def discovery(self) -> str:
        cluster = self.fleet.clusters()[0]
        require(not cluster["faults"], "; ".join(sorted({fault["why"] for fault in cluster["faults"]})))
        found = f"{cluster['gpus_ready']} of the {len(self.uuids)} GPUs that nvidia-smi lists"
        require(cluster["gpus_ready"] == len(self.uuids), f"only {found}")
        return f"{found}, and CUDA starts on each"

    def assignment(self) -> str:
        self.require_gpus()
        script = "python3 job.py devices && echo listed && sleep 600"
        jobs = [self.fleet.submit(script) for _ in self.uuids]
        seen = [self.fleet.await_log(job, "listed").split()[:-1] for job in jobs]
        require(sorted(seen) == sorted([uuid] for uuid in self.uuids), f"the jobs saw {seen}")
        return f"{len(jobs)} jobs at once, each on a GPU of its own"

    def isolation(self) -> str:
        self.require_gpus()
        if "gpus" in self.fleet.clusters()[0]["unenforced"]:
            raise Skipped("the agent cannot hide GPUs here; that needs root, and the right to mount")
        if len(self.uuids) == 1:
            raise Skipped("there is no second GPU to hide")
        script = "env -u CUDA_VISIBLE_DEVICES python3 job.py devices && nvidia-smi -L && echo listed"
        seen = re.findall(r"GPU-[0-9a-f-]+", self.fleet.await_log(self.fleet.submit(script), "listed"))
        require(len(seen) == 2 and seen[0] == seen[1], f"CUDA and nvidia-smi showed a job {seen}")
        return "CUDA and NVML show a job only its own GPU"

    def computation(self) -> str:
        job = self.start_computing()
        self.fleet.run("cancel", job)
        return last_line(self.fleet.await_log(job, "agrees with the CPU"))

    def utilisation(self) -> str:
        self.start_computing()
        wait_for("a busy GPU", lambda: (self.fleet.clusters()[0]["gpus_busy"] or 0) >= 0.5)
        return f"`sunward fleet` shows {self.fleet.clusters()[0]['gpus_busy']} GPUs busy"

    def migration(self) -> str:
        job = self.start_computing()
        self.fleet.run("migrate", job, "--to", REGIONS[1])
        code = self.fleet.attempt("wait", job).returncode
        log = self.fleet.run("logs", job)
        steps = re.findall(r"step (\d+)", log)
        require(code == 0 and len(steps) == 4 and steps[1] == steps[2], last_line(log))
        return f"saved at step {steps[1]}, resumed in another region, and agrees with the CPU"

    def require_gpus(self) -> None:
        if self.fleet.clusters()[0]["gpus_ready"] < len(self.uuids):
            raise Skipped("not every GPU is ready")

    def start_computing(self) -> str:
        self.require_gpus()
        job = self.fleet.submit("exec python3 job.py compute", "--resumable", "--checkpoints", "explicit")
        self.fleet.await_log(job, "computing from")
        time.sleep(1)
        return job


def check_forecaster(command: str) -> str:
    done = capture(f"({command}) 2>&1", shell=True)
    if "There is no nvcc" in done.stdout:
        raise Skipped("this needs the CUDA toolkit, or micromamba; only `region --device cuda` uses it")
    differences = re.findall(r"differ by at most (\S+)", done.stdout)
    errors = (line for line in done.stdout.splitlines() if "error" in line.lower())
    require(done.returncode == 0 and differences, next(errors, last_line(done.stdout)))
    return f"{len(differences)} models agree with the CPU to within {max(differences, key=float)} GPUs"


def report(name: str, check: Callable[[], str]) -> bool:
    """Runs a check and prints its row. Returns false if it has failed."""
    try:
        result, detail = "ok", check()
    except Skipped as why:
        result, detail = "SKIPPED", str(why)
    except (Failed, subprocess.TimeoutExpired) as why:
        result, detail = "FAILED", str(why)
    print(f"{name:13}{result:9}{detail}", flush=True)
    return result != "FAILED"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sunward", type=Path, required=True, help="the binary to test")
    parser.add_argument(
        "--forecaster", default="make cuda-check", help="the command that tests the forecaster"
    )
    parser.add_argument("--port", type=int, default=14700, help="the first of the fleet's ports")
    options = parser.parse_args()

    query = "nvidia-smi --query-gpu=uuid,name,driver_version --format=csv,noheader"
    listing = capture(query, shell=True)
    if listing.returncode or not listing.stdout:
        sys.exit(f"This machine has no usable GPU: {last_line(listing.stderr or listing.stdout)}")
    gpus = [line.split(", ") for line in listing.stdout.splitlines()]
    _, model, driver = gpus[0]
    print(f"{len(gpus)} x {model}, driver {driver}\n\n{'CHECK':13}{'RESULT':9}DETAIL", flush=True)

    fleet = Fleet(options.sunward.resolve(), Path(tempfile.mkdtemp(prefix="sunward-gpu-check-")))
    checks = Checks(fleet, [uuid for uuid, *_ in gpus])
    passed = []
    try:
        with fleet.running(len(gpus), model, options.port):
            for name in ["discovery", "assignment", "isolation", "computation", "utilisation", "migration"]:
                passed.append(report(name, getattr(checks, name)))
                fleet.cancel_all()
    except (Failed, FileNotFoundError) as why:
        sys.exit(f"The fleet did not start: {why}. Its files are in {fleet.folder}.")
    passed.append(report("forecaster", lambda: check_forecaster(options.forecaster)))
    if not all(passed):
        sys.exit(f"\nThe agents' log is {fleet.folder / 'agents.log'}.")
    shutil.rmtree(fleet.folder)


if __name__ == "__main__":
    main()
