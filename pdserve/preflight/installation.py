"""Whether this machine's engine and backend can run the workers."""

import os
import re
from collections.abc import Iterator, Mapping

from pdserve.diagnosis.catalogue import finding
from pdserve.engine import inspection, install
from pdserve.findings import Finding, Severity
from pdserve.host.extras import install_command
from pdserve.host.inventory import Inventory
from pdserve.preflight import toolchain
from pdserve.preflight.subject import ModelLaunch, Subject
from pdserve.preflight.workers import CheckedWorker, one_of_each_role
from pdserve.process import limits
from pdserve.topology.roles import SIDES

# With these, a worker's Python may find other packages than ours does.
_OTHER_PACKAGES = ("PYTHONPATH", "PYTHONHOME")
_FEW_FILES = 8192


def check(subject: Subject, launch: ModelLaunch, team: list[CheckedWorker]) -> Iterator[Finding]:
    topology = launch.topology
    on_cpu = topology.device == "cpu"
    if any(name in topology.env_for(w.role) for w in team for name in _OTHER_PACKAGES):
        yield finding("not-checked", "SGLang's version: `env` changes where packages are found")
    else:
        yield from engine(on_cpu=on_cpu)
    if install.engine_version() is None:
        return
    yield from open_files()
    if not on_cpu:
        # Roles nearly always share an environment, and each look at one takes seconds.
        for worker in {repr(topology.env_for(w.role)): w for w in team}.values():
            yield from cuda(subject.inventory, worker.env, topology.env_for(worker.role))
    for worker in one_of_each_role(team):
        try:
            if worker.role in SIDES:
                yield from _backend(launch, worker)
            skipped = {"unknown-flag", "flag-value"} <= set(subject.waive)
            if topology.args_for(worker.role) and not skipped:
                from pdserve.preflight import flags

                yield from flags.check(
                    inspection.flag_table(worker.env),
                    topology.args_for(worker.role),
                    worker.process.secrets(),
                )
        except inspection.InspectionError as error:
            evidence = f"the backend and the flags, since importing them failed: {error}"
            yield finding("not-checked", evidence, severity=Severity.WARNING)
            return


def engine(*, on_cpu: bool) -> Iterator[Finding]:
    version, tested = install.engine_version(), install.TESTED_VERSION
    if version is None:
        # On CUDA the workers need nothing of ours, so an SGLang elsewhere on PATH will do.
        if not on_cpu and (elsewhere := install.executable()) != "sglang":
            yield finding("not-checked", f"{elsewhere}, which belongs to another Python")
        else:
            fix = f"Run: {install_command('sglang', 'nixl')}"
            yield finding("engine-missing", "this Python has no `sglang` package", fix=fix)
        return
    release = _release(version)
    if release == _release(tested):
        return
    older = (0, 0, 0) < release < _release(tested)  # a build from source may call itself 0.0.0
    evidence = f"SGLang {version or 'of an unknown version'} is installed, and {tested} is tested"
    if release[:2] == (1, 0):
        evidence += "; 1.0.1 has had only a trial on the CPU"
    yield finding("engine-version", evidence, severity=None if older else Severity.WARNING)


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:3]))


def open_files() -> Iterator[Finding]:
    if (most := limits.most_open_files()) < _FEW_FILES:
        evidence = f"the hard limit is {most:,} files: about {most // 3:,} requests at a time"
        yield finding("open-files", evidence, severity=Severity.WARNING)


def cuda(
    inventory: Inventory, env: Mapping[str, str], chosen: Mapping[str, str]
) -> Iterator[Finding]:
    """The driver and the compilers, as a worker with `env` finds them."""
    yield from driver(inventory, env)
    if inventory.gpus and install.torch_cuda():
        yield from toolchain.check(env, chosen)


def driver(inventory: Inventory, env: Mapping[str, str] = os.environ) -> Iterator[Finding]:
    offered, needed = _release(inventory.cuda or ""), install.torch_cuda()
    if not offered or not needed or offered[0] >= needed:
        return
    evidence = f"the driver supports CUDA {inventory.cuda}, and PyTorch needs {needed}"
    try:  # a forward-compatibility package puts a newer library over an old kernel module
        if (inspection.driver_cuda(env) or 0) >= needed:
            return
    except inspection.InspectionError as error:
        evidence += f"; its library did not start: {error}"
    fix = (
        f"Update the driver to one for CUDA {needed}, and reboot. On a data-centre card, you may "
        f"instead install cuda-compat-{needed}-0 and put its `compat` folder on LD_LIBRARY_PATH."
    )
    yield finding("driver", evidence, fix=fix)


def _backend(launch: ModelLaunch, worker: CheckedWorker) -> Iterator[Finding]:
    backend = launch.backend
    error = inspection.import_error(backend, worker.env)
    if error and f"No module named '{backend}'" in error:
        on_cpu = launch.topology.device == "cpu"
        extra = "mooncake-cpu" if on_cpu and backend == "mooncake" else backend
        fix = f"Run: {install_command(extra)}"
        yield finding("backend-missing", f"{backend} is not installed", fix=fix)
    elif error:
        library = "shared object file" in error or "undefined symbol" in error
        code = "missing-library" if library else "backend-missing"
        yield finding(code, f"{backend} does not load: {error:.400}")
