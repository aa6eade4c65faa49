"""Whether this machine's engine and backend can run the workers."""

import re
from collections.abc import Iterator

from pdserve.diagnosis.catalogue import finding
from pdserve.engine import inspection, install
from pdserve.findings import Finding, Severity
from pdserve.host.extras import install_command
from pdserve.host.inventory import Inventory
from pdserve.preflight.subject import Launch, Subject
from pdserve.preflight.workers import Worker, one_of_each_role
from pdserve.topology.model import Role

# With these, a worker's Python may find other packages than ours does.
_OTHER_PACKAGES = ("PYTHONPATH", "PYTHONHOME")


def check(subject: Subject, launch: Launch, team: list[Worker]) -> Iterator[Finding]:
    topology = launch.topology
    on_cpu = topology.device == "cpu"
    if any(name in topology.env_for(w.role) for w in team for name in _OTHER_PACKAGES):
        yield finding("not-checked", "SGLang's version: `env` changes where packages are found")
    else:
        yield from engine(on_cpu=on_cpu)
    if install.engine_version() is None:
        return
    if not on_cpu:
        yield from driver(subject.inventory)
    for worker in one_of_each_role(team):
        try:
            if worker.role is not Role.DIRECT:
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


def driver(inventory: Inventory) -> Iterator[Finding]:
    offered = _release(inventory.cuda or "")
    if offered and (needed := install.torch_cuda()) and offered[0] < needed:
        evidence = f"the driver supports CUDA {inventory.cuda}, and PyTorch needs {needed}"
        yield finding("driver", evidence, severity=Severity.WARNING)


def _backend(launch: Launch, worker: Worker) -> Iterator[Finding]:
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
