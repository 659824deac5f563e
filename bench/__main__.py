import argparse
import logging
import os
import platform
import resource
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from bench import durability, migration, peers, region, simulated, soak

DEFAULT_PARTS = ["peers", "region", "simulated", "migration", "durability", "idle"]


def isolate() -> int:
    """Reruns this program in new network and PID namespaces.

    The namespaces have only a loopback interface, and no process in them outlives the benchmark.
    """
    namespaces = ["unshare", "--net", "--pid", "--fork", "--mount-proc", "--kill-child"]
    # The folder cannot be under /tmp, because jobs write to it and each job has a private /tmp.
    with tempfile.TemporaryDirectory(dir="/var/cache") as folder:
        os.chmod(folder, 0o755)
        argv = [*namespaces, sys.executable, "-m", "bench", *sys.argv[1:]]
        # Without TQDM_DISABLE, HyperQueue would print progress bars among the results.
        return subprocess.call(argv, env={**os.environ, "TMPDIR": folder, "TQDM_DISABLE": "1"})


def main() -> int:
    parser = argparse.ArgumentParser(prog="bench", description="Benchmarks Sunward. Must be run as root.")
    parser.add_argument(
        "parts",
        nargs="*",
        help=f"the benchmarks to run: soak, finished, or any of the default {' '.join(DEFAULT_PARTS)}",
    )
    parser.add_argument("--alone", action="store_true", help="skip Slurm, Nomad and HyperQueue")
    parser.add_argument("--scenario", type=Path, help="the scenario from which simulated jobs are sampled")
    parser.add_argument("--minutes", type=int, default=60, help="the duration of the soak test")
    options = parser.parse_args()
    parts: dict[str, Callable[[], None]] = {
        "peers": lambda: peers.compare(peers.SYSTEMS[-1:] if options.alone else peers.SYSTEMS),
        "region": region.run,
        "simulated": lambda: simulated.run(options.scenario),
        "migration": migration.run,
        "durability": durability.costs,
        "finished": durability.finished,
        "idle": soak.idle,
        "soak": lambda: soak.run(options.minutes),
    }
    if unknown := set(options.parts) - set(parts):
        parser.error(f"there is no part {min(unknown)}; choose among {' '.join(parts)}")
    if os.geteuid() != 0:
        parser.error("run this as root, which Slurm, Nomad and the namespaces require")
    if os.getpid() != 1:
        return isolate()

    # Silence the warning that asyncio logs whenever a TLS connection closes.
    logging.getLogger("asyncio").setLevel(logging.ERROR)
    subprocess.check_call(["ip", "link", "set", "lo", "up"])
    # The resolver treats a machine whose only address is 127.0.0.1 as having no addresses.
    subprocess.check_call(["ip", "address", "add", "127.0.0.2/8", "dev", "lo"])
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    print(f"{os.cpu_count()} cores, Linux {platform.release()}, load {os.getloadavg()[0]:.1f} at the start")
    for part in options.parts or DEFAULT_PARTS:
        parts[part]()
    return 0


sys.exit(main())
