"""A topology file as `up`, `apply` and `doctor` read it: for a given host, with overrides."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from pdserve.errors import UsageError
from pdserve.host import gpus, host_file
from pdserve.topology.loader import load
from pdserve.topology.model import Topology

if TYPE_CHECKING:
    from pdserve.supervisor.status import Status


def read(
    file: Path,
    *,
    device: str | None,
    engine: str | None,
    env: Sequence[str] = (),
    waive: Sequence[str] = (),
    host: Path | None = None,
) -> Topology:
    cards = len(host_file.read(host).gpus) if host else 0
    return load(
        file,
        device=device,
        engine=engine,
        env=_variables(env),
        waive=waive,
        defaults={"gpu_budget": cards} if cards else None,
        count_gpus=None if host else lambda: len(gpus.visible()),
    )


def read_for(file: Path, running: "Status", env: Sequence[str]) -> Topology:
    """What the file leaves out of these is as it runs, so `up`'s overrides need no repeating."""
    kept = {"device": running.device, "engine": running.engine, "gpu_budget": running.gpu_budget}
    return load(file, device=None, engine=None, env=_variables(env), defaults=kept)


def _variables(words: Sequence[str]) -> dict[str, str]:
    if not all("=" in word for word in words):
        raise UsageError("--env takes NAME=value\n  Exported variables reach the workers anyway.")
    return dict(word.split("=", 1) for word in words)
