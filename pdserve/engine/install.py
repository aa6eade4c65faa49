"""What is installed, found out without importing it here."""

import importlib.util
import os
import shutil
import subprocess
import sys
import sysconfig
from typing import Literal

from pdserve.host.spec import search_path
from pdserve.topology.model import SingleNodeTopology

Backend = Literal["nixl", "mooncake"]


def executable() -> str:
    """The `sglang` command of this Python, else the one on PATH."""
    path = os.pathsep.join((sysconfig.get_path("scripts"), search_path()))
    return shutil.which("sglang", path=path) or "sglang"


def _mooncake_error() -> str | None:
    """Its wheel installs anywhere, but loads only with the system's RDMA libraries."""
    argv = [sys.executable, "-P", "-c", "import mooncake.engine"]
    run = subprocess.run(argv, capture_output=True, text=True, errors="replace", check=False)
    return (run.stderr.strip().rpartition("\n")[2] or "it crashed") if run.returncode else None


def choose_backend(topology: SingleNodeTopology) -> Backend:
    """An idle NIXL worker spins a whole core, so a CPU takes Mooncake if it can."""
    if topology.transfer_backend != "auto":
        return topology.transfer_backend
    if topology.force_rdma:
        return "mooncake"
    on_cpu = topology.device == "cpu" and topology.engine == "sglang" and topology.prefill_workers
    return "mooncake" if on_cpu and not _mooncake_error() else "nixl"


def missing(topology: SingleNodeTopology, backend: Backend) -> list[str]:
    """What must be installed before this topology can start."""
    if topology.engine == "simulated":
        return []

    def install(extra: str) -> str:
        return f"In pdserve's checkout, run `make install` or `pip install '.[{extra}]'`."

    on_cpu = topology.device == "cpu"
    if not importlib.util.find_spec("sglang"):
        # On CUDA the workers need nothing of ours, so an SGLang elsewhere on PATH will do.
        elsewhere = not on_cpu and executable() != "sglang"
        return [] if elsewhere else [f"SGLang is not installed. {install('sglang,nixl')}"]
    if not topology.prefill_workers:
        return []
    if not importlib.util.find_spec(backend):
        extra = "mooncake-cpu" if on_cpu and backend == "mooncake" else backend
        return [f"the {backend} backend is not installed. {install(extra)}"]
    if on_cpu and topology.transfer_backend == "mooncake" and (error := _mooncake_error()):
        packages = "libibverbs1 librdmacm1 libnuma1 libcurl4"
        return [f"Mooncake does not load: {error}. On Debian, `apt-get install {packages}`."]
    return []
