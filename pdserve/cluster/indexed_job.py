"""A node's place in an indexed job, from the variables of Kubernetes or Slurm. Pure."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from pdserve.errors import UsageError

_DEFAULT_PORT = 6379
_MOST_NODES = 4096
_HOST = re.compile(r"\w[\w.-]{0,252}|[0-9a-fA-F:]+:[0-9a-fA-F:.]*", re.ASCII)


@dataclass(frozen=True)
class IndexedNode:
    index: int  # 0 leads
    nodes: int
    leader: str
    port: int  # Ray's. The leader tells the others how the job ended on the next one.


def first_host(nodelist: str) -> str:
    """Of Slurm's `gpu[03-05,07],login1`."""
    firsts = re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodelist)
    return firsts.partition(",")[0]


def read(env: Mapping[str, str]) -> IndexedNode:
    problems = []

    def number(names: tuple[str, ...], low: int, high: int, default: int | None = None) -> int:
        name = next((name for name in names if env.get(name, "").strip()), None)
        if name is None and default is None:
            problems.append(f"{names[0]} is not set, nor is Slurm's {names[1]}")
        elif name is None:
            return default or 0
        elif re.fullmatch(r"[0-9]{1,9}", text := env[name].strip()) and low <= int(text) <= high:
            return int(text)
        else:
            problems.append(f"{name} is {text!r}, but must be a number from {low} to {high}")
        return high

    nodes = number(("NUM_INSTANCES", "SLURM_NNODES", "SLURM_JOB_NUM_NODES"), 1, _MOST_NODES)
    index = number(("JOB_COMPLETION_INDEX", "SLURM_NODEID"), 0, nodes - 1)
    port = number(("MASTER_PORT",), 1, 65534, _DEFAULT_PORT)
    nodelist = env.get("SLURM_STEP_NODELIST") or env.get("SLURM_JOB_NODELIST", "")
    leader = env.get("MASTER_ADDR", "").strip().strip("[]") or first_host(nodelist)
    if not leader:
        problems.append("MASTER_ADDR is not set, nor is Slurm's SLURM_JOB_NODELIST")
    elif not _HOST.fullmatch(leader):
        problems.append(
            f"MASTER_ADDR is {leader!r}, but must be a name or an address, with no port"
        )
    if "JOB_COMPLETION_INDEX" not in env and env.get("SLURM_LOCALID", "0") != "0":
        problems.append("Slurm started several tasks on this node; use --ntasks-per-node=1")
    if problems:
        fix = "  launch/batch-job.yaml and launch/batch.sbatch set them all."
        raise UsageError("\n".join([*problems, fix]))
    return IndexedNode(index, nodes, leader, port)
