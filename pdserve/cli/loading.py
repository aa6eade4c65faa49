"""A topology file as `up`, `apply` and `doctor` read it: for a given host, with overrides."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from pdserve.errors import UsageError
from pdserve.host import gpus, host_file
from pdserve.topology.loader import load
from pdserve.topology.model import DEFAULT_GPU_BUDGET, Topology

if TYPE_CHECKING:
    from pdserve.status.schema import Status


@dataclass(frozen=True)
class Overrides:
    device: str | None = None
    engine: str | None = None
    env: Sequence[str] = ()
    waive: Sequence[str] = ()
    host: Path | None = None


def read(file: Path, given: Overrides) -> Topology:
    cards = len(host_file.read(given.host).gpus) if given.host else 0
    return load(
        file,
        device=given.device,
        engine=given.engine,
        env=_variables(given.env),
        waive=given.waive,
        defaults={"gpu_budget": cards} if cards else None,
        count_gpus=None if given.host else lambda: len(gpus.visible()),
    )


def planned(model: str, given: Overrides) -> Topology:
    """The planner's first choice, which it names on standard error."""
    from pdserve.host.discovery import discover
    from pdserve.planner.choose import topology_for
    from pdserve.topology.document import from_document

    inventory = host_file.read(given.host) if given.host else discover()
    keys, why = topology_for(model, inventory, device=given.device)
    print(f"planned: {why}", file=sys.stderr)
    # A written plan states what it needs. A running one may as well grow into the rest.
    keys["gpu_budget"] = max(keys["gpu_budget"], len(inventory.gpus) or DEFAULT_GPU_BUDGET)
    keys["env"] = keys.get("env", {}) | _variables(given.env)
    more = {"engine": given.engine, "waive": ",".join(given.waive)}
    return from_document(keys | {key: value for key, value in more.items() if value})


def read_for(file: Path, running: "Status", env: Sequence[str]) -> Topology:
    """What the file leaves out of these is as it runs, so `up`'s overrides need no repeating."""
    kept = {"device": running.device, "engine": running.engine, "gpu_budget": running.gpu_budget}
    return load(file, device=None, engine=None, env=_variables(env), defaults=kept)


def _variables(words: Sequence[str]) -> dict[str, str]:
    if not all("=" in word for word in words):
        raise UsageError("--env takes NAME=value\n  Exported variables reach the workers anyway.")
    return dict(word.split("=", 1) for word in words)
