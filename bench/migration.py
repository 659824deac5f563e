"""A job with a large checkpoint moves to another region, and back with nothing changed."""

import os
import time
from pathlib import Path

from bench import table
from bench.fleet import Fleet
from bench.lab import Lab, files_in

MEGABYTES = 1000


def chunks(store: Path) -> list[os.stat_result]:
    return [file for folder in store.glob("v1/*/chunks") for file in files_in(folder)]


def plain_copy_seconds(lab: Lab, store: Path) -> float:
    """Synced, as a store's chunks are."""
    os.sync()
    began = time.monotonic()
    lab.run(["cp", "--recursive", "--reflink=never", store, "copy"])
    os.sync()
    return time.monotonic() - began


def run() -> None:
    with Lab() as lab:
        fleet = Fleet(lab, ["east", "west"], policy="planner.enabled = false")
        fleet.start_nodes()
        stores = {region: lab.folder / region / "store" for region in fleet.regions}
        script = f"""cd $SUNWARD_CHECKPOINT_DIR
            [ -e weights ] || {{ head -c {MEGABYTES}MB /dev/urandom >weights; sync; }}
            trap '{lab.stamp}; exit 0' TERM; {lab.stamp}; sleep inf & wait"""
        job = fleet.ask("submit", "--resumable", "--", "bash", "-c", script)
        lab.next_stamp()

        table.heading(f"A migration with {MEGABYTES:,} MB", "", "Pause", "Written to the target's store")
        for title, target in [("New content", "west"), ("Back, unchanged", "east")]:
            os.sync()
            fleet.ask("migrate", job, "--to", target)
            stopped_at, resumed_at = lab.next_stamp(), lab.next_stamp()
            written = [file for file in chunks(stores[target]) if file.st_mtime > stopped_at]
            size, times = sum(file.st_size for file in written) / 1e6, [file.st_mtime for file in written]
            rate = f" at {size / (max(times) - min(times)):.0f} MB/s" if size > 1 else ""
            table.row(title, table.figure(resumed_at - stopped_at, "s"), table.figure(size, "MB") + rate)
        rate = f"at {MEGABYTES / plain_copy_seconds(lab, stores['east']):.0f} MB/s"
        table.row("`cp` of the store, and `sync`", "", rate)
