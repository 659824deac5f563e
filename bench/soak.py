"""What the agents take when idle, and over a long stretch of steady work."""

import time

from bench import table
from bench.fleet import Fleet
from bench.lab import Lab, cpu_seconds, files_in, resident_mib

IDLE_SECONDS, ROWS = 30, 6
# Files and backups level off within the run. The jobs' records cannot: they are kept for a week at least.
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
        table.heading("An idle fleet", "", "Of a core", "Resident", "Less its files")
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
        began, jobs = time.monotonic(), 0
        for minute in (minutes * row / ROWS for row in range(1, ROWS + 1)):
            while time.monotonic() < began + minute * 60:
                fleet.ask(
                    "submit", "--", "sh", "-c", f"echo {jobs} | tee $SUNWARD_OUTPUT_DIR/result; sleep 1"
                )
                jobs += 1
                time.sleep(max(0, began + jobs / 5 - time.monotonic()))
            memory = [resident_mib(fleet.pids[name]) for name in agents]
            disk = [sum(file.st_blocks for file in files_in(lab.folder / name)) / 2048 for name in folders]
            table.row(f"{minute:.0f}", f"{jobs:,}", *(f"{size:.1f}" for size in memory + disk))
