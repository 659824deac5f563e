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

from bench import migration, peers, region, simulated, soak

USUAL_PARTS = ["peers", "region", "simulated", "migration", "idle"]


def isolate() -> int:
    """Runs this again where there is only loopback, and whence no process gets out."""
    namespaces = ["unshare", "--net", "--pid", "--fork", "--mount-proc", "--kill-child"]
    # Jobs write there, and each has a /tmp of its own.
    with tempfile.TemporaryDirectory(dir="/var/cache") as folder:
        os.chmod(folder, 0o755)
        words = [*namespaces, sys.executable, "-m", "bench", *sys.argv[1:]]
        # HyperQueue would draw progress bars among the figures.
        return subprocess.call(words, env={**os.environ, "TMPDIR": folder, "TQDM_DISABLE": "1"})


def main() -> int:
    parser = argparse.ArgumentParser(prog="bench", description="Measures Sunward. Needs root.")
    parser.add_argument("parts", nargs="*", help=f"soak, or any of the usual ones: {' '.join(USUAL_PARTS)}")
    parser.add_argument("--alone", action="store_true", help="without the peers")
    parser.add_argument("--scenario", type=Path, help="whose jobs the simulated fleets draw on")
    parser.add_argument("--minutes", type=int, default=60, help="of the soak")
    options = parser.parse_args()
    parts: dict[str, Callable[[], None]] = {
        "peers": lambda: peers.compare(peers.SYSTEMS[-1:] if options.alone else peers.SYSTEMS),
        "region": region.run,
        "simulated": lambda: simulated.run(options.scenario),
        "migration": migration.run,
        "idle": soak.idle,
        "soak": lambda: soak.run(options.minutes),
    }
    if unknown := set(options.parts) - set(parts):
        parser.error(f"there is no part {min(unknown)}; choose among {' '.join(parts)}")
    if os.geteuid() != 0:
        parser.error("Slurm, Nomad and the namespaces need root")
    if os.getpid() != 1:
        return isolate()

    # It warns at the end of each TLS connection.
    logging.getLogger("asyncio").setLevel(logging.ERROR)
    subprocess.check_call(["ip", "link", "set", "lo", "up"])
    # The resolver takes a machine with nothing but 127.0.0.1 to have no addresses.
    subprocess.check_call(["ip", "address", "add", "127.0.0.2/8", "dev", "lo"])
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    print(f"{os.cpu_count()} cores, Linux {platform.release()}, load {os.getloadavg()[0]:.1f} at the start")
    for part in options.parts or USUAL_PARTS:
        parts[part]()
    return 0


sys.exit(main())
