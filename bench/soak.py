"""Measures the resources that the agents use when idle, and during a long run of steady work."""

import time

from bench import table
from bench.fleet import Fleet
from bench.lab import Lab, cpu_seconds, files_in, resident_mib

IDLE_SECONDS = 30
ROWS = 6
# Short retention lets files and backups reach a steady size within the run. Job records keep growing, because
# they are retained for at least a week.
POLICY = """
jobs = { keep_files = "2m", keep_unused = "1m" }
backups = { every = "1m", keep = 3, keep_archive = "3m" }
"""


def idle() -> None:
    with Lab() as lab:
        fleet = Fleet(lab, ["east", "west"])
        fleet.start_nodes()
        before = {name: cpu_seconds(pid) for name, pid in fleet.pids.items()}
        time.sleep(IDLE_SECONDS)
        table.heading("An idle fleet", "", "CPU, of one core", "Resident", "Without mapped files")
        for name, pid in fleet.pids.items():
            share = (cpu_seconds(pid) - before[name]) / IDLE_SECONDS
            sizes = (table.figure(resident_mib(pid, field), "MiB") for field in ["VmRSS", "RssAnon"])
            table.row(name, f"{share:.2%}", *sizes)


def run(minutes: int) -> None:
    with Lab() as lab:
        fleet = Fleet(lab, policy=POLICY)
        fleet.start_nodes()
        agents = ["global", "east region", "east nats", "east-a-0"]
        folders = ["east/records", "store", "east/audit", "east-a-0"]
        table.heading(
            "Five jobs a second, in MiB", "Minute", "Jobs", *agents, *(f"`{name}`" for name in folders)
        )
        began = time.monotonic()
        jobs = 0
        for minute in (minutes * row / ROWS for row in range(1, ROWS + 1)):
            while time.monotonic() < began + minute * 60:
                fleet.cli(
                    "submit", "--", "sh", "-c", f"echo {jobs} | tee $SUNWARD_OUTPUT_DIR/result; sleep 1"
                )
                jobs += 1
                time.sleep(max(0, began + jobs / 5 - time.monotonic()))
            memory = [resident_mib(fleet.pids[name]) for name in agents]
            disk = [sum(file.st_blocks for file in files_in(lab.folder / name)) / 2048 for name in folders]
            table.row(f"{minute:.0f}", f"{jobs:,}", *(f"{size:.1f}" for size in memory + disk))
