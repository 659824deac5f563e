"""Starts a Sunward fleet from the files of `sunward init`, with TLS and a NATS server for each site."""

import itertools
import json
import os
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bench.lab import Argv, Lab, wait_until

BUILT = Path(os.environ.get("CARGO_TARGET_DIR", "target"), "release").resolve()
SUNWARD = Path(os.environ.get("SUNWARD_BINARY", BUILT / "sunward"))
LOAD = BUILT / "sunward-bench"

REGION = """
[[region]]
name = "{name}"
timezone = "UTC"
store = "{store}"
{standby}

[[region.cluster]]
name = "{name}-a"
purchase = "owned"
gpu_model = "H100"
gpus_per_node = 8
nodes = {nodes}
direct_store = {direct}
"""
LINK = """
[[link]]
from = "{}"
to = "{}"
usd_per_gb = 0
gbit_per_s = 10
direct_store = {direct}
"""


class Fleet:
    def __init__(
        self,
        lab: Lab,
        regions: Sequence[str] = ("east",),
        nodes: int = 1,
        policy: str = "",
        direct: bool = False,
        bucket: str = "",
        standby: bool = False,
    ) -> None:
        self.lab = lab
        self.regions = regions
        self.nodes = nodes
        self.pids: dict[str, int] = {}
        self.client_file = lab.folder / "fleet/client.json"
        self.store = lab.folder / "store"
        fields = {
            "store": bucket or self.store,
            "standby": 'standby = "127.0.0.1"' if standby else "",
            "nodes": nodes,
            "direct": json.dumps(direct),
        }
        topology = "".join(REGION.format(name=name, **fields) for name in regions)
        topology += "".join(LINK.format(*ends, **fields) for ends in itertools.permutations(regions, 2))
        files = ["--topology", lab.write("t.toml", topology), "--policy", lab.write("p.toml", policy)]
        lab.run([SUNWARD, "init", "--out", "fleet", *map(str, files)])
        lab.environment["SUNWARD_CLIENT"] = str(self.client_file)
        for site in sorted((lab.folder / "fleet").glob("**/nats.conf")):
            self._start(f"{site.parent.name} nats", ["nats-server", "-c", site.name], site.parent)
        self._start("global", [SUNWARD, "global", "--site", site_of_global(lab.folder)])
        for name in [*regions, *(f"{name}-standby" for name in regions if standby)]:
            self._start(f"{name} region", [SUNWARD, "region", "--site", self.site(name), "--dir", name])

    def _start(self, name: str, argv: Argv, cwd: Path | None = None) -> None:
        self.pids[name] = self.lab.start(name, argv, cwd)

    def site(self, region: str) -> Path:
        return self.lab.folder / "fleet/sites" / region

    def start_nodes(self) -> None:
        for region in self.regions:
            for site in (self.site(region) / "nodes").iterdir():
                self._start(site.name, [SUNWARD, "node", "--site", site, "--dir", site.name, "--emulate"])
        self.await_nodes()

    def await_nodes(self) -> None:
        wait_until("the nodes", lambda: self.nodes_ready() == self.nodes * len(self.regions), every=0.2)

    def overview(self) -> list[dict[str, Any]]:
        reply = self.lab.run([SUNWARD, "fleet", "--json"], may_fail=True)
        return list(json.loads(reply)["regions"]) if reply else []

    def nodes_ready(self) -> int:
        return sum(cluster["nodes_ready"] for region in self.overview() for cluster in region["clusters"])

    def cli(self, *argv: str) -> str:
        return self.lab.run([SUNWARD, *argv])


def site_of_global(folder: Path) -> Path:
    agents = (folder / "fleet/sites").glob("*/agent.json")
    return next(file.parent for file in agents if json.loads(file.read_text())["role"]["kind"] == "global")


def load(*argv: str | int | Path, timeout: float | None = None) -> dict[str, float]:
    """Runs the load generator `sunward-bench`, and returns the measurements that it prints."""
    figures: dict[str, float] = json.loads(subprocess.check_output([LOAD, *map(str, argv)], timeout=timeout))
    return figures
