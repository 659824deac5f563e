"""The types of a job and of its status. docs/reference/job-file.md explains each field of a job."""

from collections.abc import Mapping, Sequence
from typing import Literal, TypedDict

Class = Literal["inference", "development", "training", "tuning", "batch"]
State = Literal["pending", "running", "succeeded", "failed", "cancelled"]


class FileSet(TypedDict):
    root: str
    bytes: int


Job = TypedDict(
    "Job",
    {
        "command": Sequence[str] | str,
        "name": str,
        "env": Mapping[str, str],
        "secrets": Mapping[str, str],
        "image": str,
        "mounts": Mapping[str, str],
        "shared_memory": str,
        "gpus": float | str,
        "nodes": int | str,
        "gpu_memory": str,
        "labels": Mapping[str, str],
        "cpus": float,
        "memory": str,
        "class": Class,
        "project": str,
        "priority": int,
        "array": str,
        "after": Sequence[str],
        "start_after": str,
        "hold": bool,
        "time": str,
        "deadline": str,
        "resumable": bool,
        "checkpoints": Literal["auto", "explicit"],
        "settle": str,
        "exclusive": bool,
        "signal": str,
        "grace": str,
        "retries": int,
        "regions": Sequence[str],
        "residency": str,
        "datasets": Sequence[str],
        "max_latency": str,
        "inputs": FileSet,
    },
    total=False,
)


class Attempt(TypedDict):
    number: int
    region: str
    cluster: str
    nodes: int
    started_at: str
    ended_at: str | None
    outcome: str | None
    exit_code: int | None
    lost: str


class Status(TypedDict):
    """The most commonly used fields of `sunward status --json`."""

    id: str
    name: str | None
    state: State
    terminal: bool
    reason: str
    region: str
    exit_code: int | None
    is_array: bool
    tasks: dict[State, int] | None
    attempts: list[Attempt]


class LogPart(TypedDict):
    """A piece of one rank's output. It may end in the middle of a line."""

    attempt: int
    region: str
    rank: int
    text: str
