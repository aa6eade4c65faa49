"""How the parts of a topology must fit together, for the builder and for files alike."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from pdserve.topology import reserved
from pdserve.topology.model import Role, WorkerSpec
from pdserve.topology.schema import TopologyFile
from pdserve.topology.yaml_file import KeyPath


@dataclass(frozen=True)
class Violation:
    path: KeyPath
    message: str
    fix: str = ""
    # Keys that the verdict rests on. If one was itself refused, this would be a mere consequence.
    rests_on: tuple[KeyPath, ...] = ()


def _of_roles(*keys: str) -> tuple[KeyPath, ...]:
    return tuple((str(role), key) for role in Role for key in keys)


def check(file: TopologyFile, workers: Sequence[WorkerSpec]) -> Iterator[Violation]:
    yield from _roles(file)
    yield from _budget(file)
    yield from _gpu_lists(file, workers)
    yield from _transfer(file, workers)
    yield from _ports(file, workers)
    yield from _arguments(file)
    yield from _agreement(file)
    yield from _environment(file)
    yield from _launch(file)


def _roles(file: TopologyFile) -> Iterator[Violation]:
    prefill, decode, direct = (file.role(role).count for role in Role)
    if not (prefill or decode or direct):
        fix = "Give a count of 1 or more to both prefill and decode, or to direct."
        yield Violation((), "no workers", fix, _of_roles("count"))
    elif bool(prefill) != bool(decode):
        has, lacks = ("prefill", "decode") if prefill else ("decode", "prefill")
        yield Violation(
            (has, "count"),
            f"{has} workers cannot serve without a {lacks} worker",
            f"Add a {lacks} worker, or make these direct workers.",
            ((lacks, "count"),),
        )


def _budget(file: TopologyFile) -> Iterator[Violation]:
    used = {role: section for role in Role if (section := file.role(role)).count}
    needed = sum(section.count * section.tp for section in used.values())
    if needed > file.gpu_budget:
        terms = " + ".join(f"{s.count} {role} x tp {s.tp}" for role, s in used.items())
        given = "gpu_budget" in file.model_fields_set
        yield Violation(
            ("gpu_budget",) if given else (str(list(used)[-1]),),
            f"{terms} = {needed} GPUs, over the budget of {file.gpu_budget}",
            "Lower a count or a tp, or raise the GPU budget if the host has more.",
            (("gpu_budget",),),
        )


def _gpu_lists(file: TopologyFile, workers: Sequence[WorkerSpec]) -> Iterator[Violation]:
    explicit = {gpu for role in Role for gpu in file.role(role).gpus or ()}
    free = [gpu for gpu in range(file.gpu_budget) if gpu not in explicit]
    fix = f"free GPUs: {_some(free) or 'none'}. Leave the list out to have them placed for you."
    owners: dict[int, str] = {}
    for role in Role:
        section, path = file.role(role), (str(role), "gpus")
        if section.gpus is None:
            continue
        if len(section.gpus) != section.count * section.tp:
            yield Violation(
                path,
                f"has {len(section.gpus)} GPU ids, but count {section.count} x tp {section.tp} "
                f"needs {section.count * section.tp}",
                "List tp ids for each worker, one worker after another.",
                ((role, "count"), (role, "tp")),
            )
        if outside := [gpu for gpu in section.gpus if not 0 <= gpu < file.gpu_budget]:
            yield Violation(
                path,
                f"GPU {_some(outside)} is outside the budget of {file.gpu_budget} "
                f"(ids 0 to {file.gpu_budget - 1})",
                fix,
                (("gpu_budget",),),
            )
        for worker in (worker for worker in workers if worker.role is role):
            for gpu in worker.gpu_ids:
                if gpu in owners:
                    message = f"GPU {gpu} of {worker.worker_id} is already used by {owners[gpu]}"
                    yield Violation(path, message, fix)
                owners.setdefault(gpu, worker.worker_id)


def _some(numbers: Iterable[int]) -> str:
    words = [str(number) for number in numbers]
    return ", ".join(words if len(words) <= 16 else [*words[:16], "..."])


def _transfer(file: TopologyFile, workers: Sequence[WorkerSpec]) -> Iterator[Violation]:
    transfer, path = file.transfer, ("transfer", "force_rdma")
    if transfer.force_rdma and not transfer.ib_device:
        fix = "Name an RDMA device; `ls /sys/class/infiniband` lists them."
        yield Violation(path, "needs ib_device", fix, (("transfer", "ib_device"),))
    if transfer.force_rdma and transfer.backend == "nixl":
        fix = "Use the mooncake backend: it alone can be made to fail rather than use TCP."
        yield Violation(path, "needs Mooncake, but the backend is nixl", fix)
    if transfer.ib_device and transfer.ib_device.startswith("{"):
        mapped = set(map(int, json.loads(transfer.ib_device)))
        used = {gpu for w in workers if w.role is not Role.DIRECT for gpu in w.gpu_ids}
        if missing := sorted(used - mapped):
            yield Violation(
                ("transfer", "ib_device"),
                f"has no device for GPU {_some(missing)}",
                "Map every prefill and decode GPU.",
                _of_roles("count", "tp", "gpus"),
            )


def _ports(file: TopologyFile, workers: Sequence[WorkerSpec]) -> Iterator[Violation]:
    uses: list[tuple[KeyPath, str, int]] = [(("router", "port"), "the router", file.router.port)]
    uses += [(("ports", str(w.role)), w.worker_id, w.port) for w in workers]
    uses += [
        (("ports", "bootstrap"), f"the bootstrap server of {w.worker_id}", w.bootstrap_port)
        for w in workers
        if w.bootstrap_port
    ]
    # Defaults come first, so that a collision is reported at a key that the user wrote.
    uses.sort(key=lambda use: use[0][1] in getattr(file, str(use[0][0])).model_fields_set)
    owners: dict[int, tuple[KeyPath, str]] = {}
    found: dict[KeyPath, Violation] = {}
    for path, user, port in uses:
        if port > 65535:
            message = f"port {port} of {user} is out of range (1 to 65535)"
            found.setdefault(path, Violation(path, message, "Lower the base."))
        elif port in owners:
            other, owner = owners[port]
            message = f"port {port} of {user} collides with {owner}"
            fix = "Each worker takes its base plus its ordinal. Move them apart."
            found.setdefault(path, Violation(path, message, fix, (other,)))
        owners.setdefault(port, (path, user))
    yield from found.values()


def _arguments(file: TopologyFile) -> Iterator[Violation]:
    lists: list[tuple[KeyPath, Sequence[str], dict[str, str]]] = [
        (("args",), file.args, reserved.WORKER_FLAGS),
        *(((str(role), "args"), file.role(role).args, reserved.WORKER_FLAGS) for role in Role),
        (("router", "args"), file.router.args, reserved.ROUTER_FLAGS),
    ]
    for path, args, owned in lists:
        if (args and not args[0].startswith("-")) or "--" in args:
            word = "--" if "--" in args else args[0]
            yield Violation(path, f"{word!r} is not a flag", "Write it as [--flag, value].")
        for index, flag, remedy in reserved.overrides(args, owned):
            written = args[index].partition("=")[0]
            spelled = flag if written == flag else f"{written} ({flag})"
            yield Violation((*path, index), f"{spelled} is owned by pdserve", remedy)
    for role in Role:
        args = file.args + file.role(role).args
        replicas = reserved.value_of(args, "--dp-size", "--data-parallel-size")
        within_tp = reserved.value_of(args, "--enable-dp-attention") is not None
        if file.role(role).count and replicas not in (None, "1") and not within_tp:
            yield Violation(
                (str(role), "args") if file.role(role).args else ("args",),
                f"--dp-size {replicas} would take GPUs beyond those of a {role} worker",
                "Raise `count` for more replicas, or use --attn-dp-size for DP attention.",
            )


def _kv_settings(args: Sequence[str]) -> dict[str, str | None]:
    dtype = reserved.value_of(args, "--kv-cache-dtype")
    if dtype in (None, "auto"):
        dtype = reserved.value_of(args, "--dtype")
    aliases = {"auto": None, "bf16": "bfloat16", "half": "float16", "float": "float32"}
    return {
        "page size (--page-size)": reserved.value_of(args, "--page-size"),
        "KV dtype (--kv-cache-dtype, else --dtype)": aliases.get(dtype or "auto", dtype),
        "context length (--context-length)": _count(reserved.value_of(args, "--context-length")),
    }


def _count(value: str | None) -> str | None:
    """SGLang reads `32k` as 32,000 and `32Ki` as 32,768."""
    units = {"k": 10**3, "M": 10**6, "Ki": 2**10, "Mi": 2**20}
    match = re.fullmatch(r"(\d{1,9})(k|M|Ki|Mi)", value or "")
    return str(int(match[1]) * units[match[2]]) if match else value


def _agreement(file: TopologyFile) -> Iterator[Violation]:
    prefill, decode = file.role(Role.PREFILL), file.role(Role.DECODE)
    if not (prefill.count and decode.count):
        return
    theirs = _kv_settings(file.args + decode.args)
    shared = _kv_settings(file.args)
    for setting, ours in _kv_settings(file.args + prefill.args).items():
        if ours != theirs[setting]:
            yield Violation(
                ("prefill" if theirs[setting] == shared[setting] else "decode", "args"),
                f"{setting} differs: prefill has {ours or 'the default'}, "
                f"decode has {theirs[setting] or 'the default'}",
                "The KV cache must look the same on both sides. Set it once, for every worker.",
                (("args",), *_of_roles("args")),
            )


def _environment(file: TopologyFile) -> Iterator[Violation]:
    sections: list[tuple[KeyPath, dict[str, str]]] = [(("env",), file.env)]
    sections += [((str(role), "env"), file.role(role).env) for role in Role]
    for path, env in sections:
        for key, value in env.items():
            if key in reserved.WORKER_VARIABLES:
                yield Violation((*path, key), "is owned by pdserve", reserved.WORKER_VARIABLES[key])
            elif file.transfer.force_rdma and (
                key in reserved.NOT_RDMA_VARIABLES
                or reserved.RDMA_VARIABLES.get(key, value) != value
            ):
                yield Violation((*path, key), "would defeat force_rdma", "Remove one of the two.")


def _launch(file: TopologyFile) -> Iterator[Violation]:
    if file.launcher == "fork" and file.device != "cpu":
        message = "fork is for the CPU only: forking is unsafe once CUDA has started"
        yield Violation(("launcher",), message, "Use exec.", (("device",),))
    mixed = file.role(Role.DIRECT).count and file.role(Role.DECODE).count
    if mixed and file.router.implementation == "sglang-router":
        yield Violation(
            ("router", "implementation"),
            "sglang-router cannot serve prefill/decode and direct workers together",
            "Leave it out, or use smg.",
            _of_roles("count"),
        )
