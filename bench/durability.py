"""Measures what a region pays to outlive its machine, and what it needs to remember finished jobs."""

import shutil
import subprocess
import time
from functools import partial

from bench import table
from bench.fleet import LOAD, Fleet, load
from bench.lab import Lab, files_in, resident_mib, wait_until

FINISHED_JOBS = 1_000_000
JOBS_PER_BATCH = 2500
ROWS = 4
NODES = 50
S3 = "http://127.0.0.1:8333"


def succeeds(argv: list[str]) -> bool:
    return subprocess.call(argv) == 0


def start_s3(lab: Lab) -> str:
    """Starts SeaweedFS, and returns the URL of a bucket on it."""
    lab.environment.update(
        AWS_ENDPOINT=S3, AWS_ALLOW_HTTP="true", AWS_ACCESS_KEY_ID="id", AWS_SECRET_ACCESS_KEY="key"
    )
    volumes = ["-master.volumeSizeLimitMB=500", "-volume.max=20", "-dir=."]
    lab.start("s3", ["weed", "server", "-s3", "-ip=127.0.0.1", *volumes])
    signed = ["--aws-sigv4", "aws:amz:us-east-1:s3", "--user", "id:key"]
    signed += ["--header", "x-amz-content-sha256: UNSIGNED-PAYLOAD"]
    put = ["curl", "--silent", "--fail", "--max-time", "5", "--request", "PUT", *signed]
    for path in ["jobs", "jobs/first", "jobs/second"]:
        argv = [*put, *(["--data", "x"] if "/" in path else []), f"{S3}/{path}"]
        wait_until("SeaweedFS", partial(succeeds, argv), every=0.5)
    return "s3://jobs"


def commit_cost(regions: list[str], on_s3: bool, standby: bool) -> list[str]:
    with Lab() as lab:
        fleet = Fleet(lab, regions, bucket=start_s3(lab) if on_s3 else "", standby=standby)
        wait_until("the regions", lambda: len(fleet.overview()) == len(regions), every=0.2)
        # A standby first loads a backup.
        time.sleep(5)
        alone, many = (
            load("submit", fleet.client_file, "--clients", clients, "--jobs", jobs)["per_second"]
            for clients, jobs in [(1, 2000), (64, 30_000)]
        )
        return [table.figure(1000 / alone, "ms"), table.figure(many)]


def costs() -> None:
    table.heading("The cost of a commit", "", "One submit", "Submits a second, 64 clients")
    table.row("One disk", *commit_cost(["east"], on_s3=False, standby=False))
    table.row("Two second copies", *commit_cost(["east", "west", "north"], on_s3=False, standby=False))
    table.row("A standby, on a folder", *commit_cost(["east"], on_s3=False, standby=True))
    if shutil.which("weed"):
        table.row("A standby, on S3", *commit_cost(["east"], on_s3=True, standby=True))
    else:
        table.row("A standby, on S3", "SKIPPED: put SeaweedFS's `weed` on the PATH", "")


def milliseconds(fleet: Fleet, *argv: str) -> str:
    began = time.monotonic()
    fleet.cli(*argv)
    return table.figure((time.monotonic() - began) * 1000, "ms")


def finished() -> None:
    with Lab() as lab:
        fleet = Fleet(lab, nodes=NODES)
        lab.start("nodes", [LOAD, "nodes", fleet.site("east") / "nodes"])
        fleet.await_nodes()
        keyed = ["submit", "--key", "first", "--", "sleep", "0"]
        first = fleet.cli(*keyed)
        columns = ["Finished jobs", "Private memory", "Database on disk", "`status`", "A repeated key"]
        table.heading("Finished jobs", *columns, "A dependent job")

        def is_idle() -> bool:
            return all(region["pending"] + region["running"] == 0 for region in fleet.overview())

        done = 0
        for target in range(0, FINISHED_JOBS + 1, FINISHED_JOBS // ROWS):
            while done < target:
                load("submit", fleet.client_file, "--clients", 16, "--jobs", JOBS_PER_BATCH, "--instant")
                wait_until("the jobs", is_idle)
                done += JOBS_PER_BATCH
            time.sleep(2)
            memory = resident_mib(fleet.pids["east region"], "RssAnon")
            disk = sum(file.st_blocks for file in files_in(lab.folder / "east/records")) / 2048
            if fleet.cli(*keyed) != first:
                raise RuntimeError("a key was forgotten")
            table.row(
                f"{done:,}",
                table.figure(memory, "MiB"),
                table.figure(disk, "MiB"),
                milliseconds(fleet, "status", first),
                milliseconds(fleet, *keyed),
                milliseconds(fleet, "run", "--after", first, "--", "sleep", "0"),
            )
        began = time.monotonic()
        listed = fleet.cli("list", "--all").count("succeeded")
        print(f"\n`list --all` shows {listed:,} jobs in {time.monotonic() - began:.0f} s.")
