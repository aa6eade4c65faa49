"""What is installed, found out without importing it here."""

import importlib.util
import os
import re
import shutil
import sysconfig
from pathlib import Path
from typing import Literal

from pdserve.engine import inspection
from pdserve.process.spec import search_path
from pdserve.topology.model import SingleNodeTopology

Backend = Literal["nixl", "mooncake"]
TESTED_VERSION = "0.5.23"


def executable() -> str:
    """The `sglang` command of this Python, else the one on PATH."""
    path = os.pathsep.join((sysconfig.get_path("scripts"), search_path()))
    return shutil.which("sglang", path=path) or "sglang"


def engine_version() -> str | None:
    """Of the SGLang that this Python would import. Empty if it does not say."""
    spec = importlib.util.find_spec("sglang")
    if not spec or not spec.origin:
        return None
    beside = list(Path(spec.origin).parents[1].glob("sglang-*.dist-info"))
    if len(beside) == 1:
        return beside[0].stem.removeprefix("sglang-")
    from importlib import metadata  # slow to import, and only an editable install needs it

    try:
        return metadata.version("sglang")
    except metadata.PackageNotFoundError:
        return ""


def folders_of(package: str) -> list[Path]:
    """Several for a namespace package, such as `nvidia`."""
    spec = importlib.util.find_spec(package)
    return list(map(Path, spec.submodule_search_locations or ())) if spec else []


def torch_cuda() -> int | None:
    """The major version of the CUDA that PyTorch was built for."""
    spec = importlib.util.find_spec("torch")
    try:
        text = Path(spec.origin).with_name("version.py").read_text() if spec and spec.origin else ""
    except OSError:
        return None
    found = re.search(r"^cuda\b.*= ['\"](\d+)\.", text, re.M)
    return int(found[1]) if found else None


def _mooncake_error() -> str | None:
    """Its wheel installs anywhere, but loads only with the system's RDMA libraries."""
    try:
        return inspection.import_error("mooncake", os.environ)
    except inspection.InspectionError as error:
        return str(error)


def choose_backend(topology: SingleNodeTopology) -> Backend:
    """An idle NIXL worker spins a whole core, so a CPU takes Mooncake if it can."""
    if topology.transfer_backend != "auto":
        return topology.transfer_backend
    if topology.force_rdma:
        return "mooncake"
    on_cpu = topology.device == "cpu" and topology.engine == "sglang"
    return "mooncake" if on_cpu and not _mooncake_error() else "nixl"
