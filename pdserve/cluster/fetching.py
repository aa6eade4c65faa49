"""Brings a model's files to this host before any worker starts."""

import tempfile
from pathlib import Path

from pdserve import fetcher
from pdserve.batch.locations import is_url, printable
from pdserve.engine import model
from pdserve.process.spec import ProcessSpec, python_module
from pdserve.store import home
from pdserve.topology.model import SingleNodeTopology


async def fetch(topology: SingleNodeTopology, *, hub_too: bool) -> str | None:
    """The local folder, or None if there was nothing to fetch."""
    if is_url(topology.model_path):
        return await stage(topology.model_path, dict(topology.env))
    if hub_too and model.local_folder(topology) is None:
        return await _run(model.fetch_process(topology), topology.model_path)
    return None


async def stage(url: str, env: dict[str, str] | None = None) -> str:
    argv = python_module("pdserve.batch.staging", url, str(home() / ".models"))
    return await _run(ProcessSpec("model", "fetch", argv, env or {}), printable(url))


async def _run(spec: ProcessSpec, name: str) -> str:
    with tempfile.TemporaryDirectory(prefix="pdserve-") as scratch:
        return await fetcher.run(spec, Path(scratch) / "log", name)
