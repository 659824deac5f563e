"""Measures one real region process, with many emulated nodes and a long queue."""

import time

from bench import table
from bench.fleet import LOAD, Fleet, load
from bench.lab import Lab, cpu_seconds, resident_mib
from bench.systems import GPUS

SIZES = [(200, 100_000), (2000, 1_000_000)]
PROBE_SECONDS = 30
POLICY = 'team = [{ name = "research", users = ["user"], max_queued = 2_000_000 }]'


def measure(nodes: int, queued: int) -> list[str]:
    with Lab() as lab:
        fleet = Fleet(lab, nodes=nodes, policy=POLICY)
        region = fleet.pids["east region"]
        lab.start("nodes", [LOAD, "nodes", fleet.site("east") / "nodes"])
        fleet.await_nodes()
        began = time.monotonic()
        # Jobs finish while the queue is being filled, so repeat until it is long enough.
        while (missing := queued - fleet.overview()[0]["pending"]) > 0:
            load("submit", fleet.client_file, "--clients", 64, "--jobs", missing + 2 * nodes * GPUS)
        took = time.monotonic() - began
        cpu = cpu_seconds(region)
        times = load("probe", fleet.client_file, "--seconds", PROBE_SECONDS)
        (overview,) = fleet.overview()
        stopped = (lab.folder / "nodes.log").read_text().count("was stopped by the region")
        return [
            f"{nodes:,}",
            f"{overview['pending']:,} and {overview['running']:,}",
            f"{took:.0f} s, {cpu:.0f} s of CPU",
            table.figure(resident_mib(region, "VmHWM"), "MiB"),
            table.figure(resident_mib(fleet.pids["east nats"], "VmHWM"), "MiB"),
            *(table.figure(times[f"{request}_p99_ms"], "ms") for request in ["submit", "status", "list"]),
            f"{stopped + nodes - fleet.nodes_ready()}",
        ]


def run() -> None:
    columns = ["Nodes", "Queued and running", "Time to fill", "Peak memory", "NATS leaf's peak memory"]
    table.heading("One region", *columns, "submit, p99", "status, p99", "list, p99", "False timeouts")
    for nodes, queued in SIZES:
        table.row(*measure(nodes, queued))
