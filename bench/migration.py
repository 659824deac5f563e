"""Measures moving a job with a large checkpoint to another region, and back with unchanged files."""

import os
import statistics
import time
from pathlib import Path
from typing import NamedTuple

from bench import table
from bench.fleet import Fleet
from bench.lab import Lab, files_in

MEGABYTES = 1000
RUNS = 3


class Move(NamedTuple):
    pause: float
    megabytes: float
    seconds: float


def chunks(store: Path) -> list[os.stat_result]:
    return [file for folder in store.glob("v1/*/chunks") for file in files_in(folder)]


def plain_copy_seconds(lab: Lab, store: Path) -> float:
    """Times `cp` of the store, including a sync, because a store also syncs its chunks."""
    os.sync()
    began = time.monotonic()
    lab.run(["cp", "--recursive", "--reflink=never", store, "copy"])
    os.sync()
    return time.monotonic() - began


def move(fleet: Fleet, job: str, target: str) -> Move:
    os.sync()
    fleet.cli("migrate", job, "--to", target)
    stopped_at = fleet.lab.next_stamp()
    resumed_at = fleet.lab.next_stamp()
    written = [file for file in chunks(fleet.store / target) if file.st_mtime > stopped_at]
    times = [file.st_mtime for file in written] or [0]
    return Move(resumed_at - stopped_at, sum(file.st_size for file in written) / 1e6, max(times) - min(times))


def there_and_back(direct: bool) -> list[float]:
    with Lab() as lab:
        fleet = Fleet(lab, ["east", "west"], policy="planner.enabled = false", direct=direct)
        fleet.start_nodes()
        script = f"""cd $SUNWARD_CHECKPOINT_DIR
            [ -e weights ] || {{ head -c {MEGABYTES}MB /dev/urandom >weights; sync; }}
            trap '{lab.stamp}; exit 0' TERM; {lab.stamp}; sleep inf & wait"""
        job = fleet.cli("submit", "--resumable", "--checkpoints=explicit", "--", "bash", "-c", script)
        lab.next_stamp()
        there = move(fleet, job, "west")
        back = move(fleet, job, "east")
        plain_rate = MEGABYTES / plain_copy_seconds(lab, fleet.store / "east")
        return [there.pause, there.megabytes / there.seconds, plain_rate, back.pause, back.megabytes]


def run() -> None:
    columns = {
        "Pause": "s",
        "Store to store": "MB/s",
        "`cp` and `sync`": "MB/s",
        "Pause, unchanged": "s",
        "Moved, unchanged": "MB",
    }
    table.heading(f"A migration with {MEGABYTES:,} MB, median of {RUNS}", "", *columns)
    for title, direct in [("With `direct_store`", True), ("Through NATS", False)]:
        medians = map(statistics.median, zip(*(there_and_back(direct) for _ in range(RUNS)), strict=True))
        table.row(title, *map(table.figure, medians, columns.values()))
