"""Measures simulations of large fleets."""

import subprocess
from pathlib import Path

from bench import table
from bench.fleet import load

# Each run's number of GPUs, initial backlog in each region, and simulated hours.
RUNS = [(10_000, 0, 24), (100_000, 0, 24), (10_000, 10_000, 1), (10_000, 30_000, 1), (100_000, 10_000, 1)]
TIMEOUT_SECONDS = 600


def run(scenario: Path | None) -> None:
    columns = ["GPUs", "Backlog in each region", "Hours", "Jobs", "GPUs in use", "Took", "Peak memory"]
    table.heading(
        "12 simulated regions", *columns, "Round, p99 and longest", "Longest plan", "Through the hub"
    )
    for gpus, backlog, hours in RUNS:
        sizes = ["--gpus", str(gpus), "--backlog", str(backlog), "--hours", str(hours)]
        try:
            figures = load("simulate", *sizes, *([scenario] if scenario else []), timeout=TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            table.row(f"{gpus:,}", f"{backlog:,}", f"{hours}", "", "", f"over {TIMEOUT_SECONDS} s")
            continue
        table.row(
            *(f"{number:,.0f}" for number in [gpus, backlog, hours, figures["jobs"]]),
            f"{figures['load']:.0%}",
            table.figure(figures["seconds"], "s"),
            table.figure(figures["peak_mib"], "MiB"),
            f"{figures['round_p99_ms']:.1f} and {figures['round_longest_ms']:.1f} ms",
            table.figure(figures["plan_longest_ms"], "ms"),
            table.figure(figures["hub_bytes"] / 1e6 / hours, "MB/h"),
        )
