"""How the parts of one model must fit together. `host_rules` has those that span the host."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from pdserve.topology import reserved
from pdserve.topology.model import Role, WorkerSpec
from pdserve.topology.schema import ModelSection
from pdserve.topology.yaml_file import KeyPath


@dataclass(frozen=True)
class Violation:
    path: KeyPath
    message: str
    fix: str = ""
    # Keys that the verdict rests on. If one was itself refused, this would be a mere consequence.
    rests_on: tuple[KeyPath, ...] = ()
    no_room: bool = False  # it is well formed, and would do on a larger or an emptier host


def of_roles(*keys: str) -> tuple[KeyPath, ...]:
    return tuple((str(role), key) for role in Role for key in keys)


def check(file: ModelSection, workers: Sequence[WorkerSpec]) -> Iterator[Violation]:
    yield from _roles(file)
    yield from _experts(file)
    yield from _rebalance(file)
    yield from _transfer(file, workers)
    yield from _arguments(file)
    yield from _agreement(file)
    yield from _environment(file)


def _roles(file: ModelSection) -> Iterator[Violation]:
    prefill, decode, direct = (file.role(role).count for role in Role)
    if not (prefill or decode or direct):
        fix = "Give a count of 1 or more to both prefill and decode, or to direct."
        yield Violation((), "no workers", fix, of_roles("count"))
    elif bool(prefill) != bool(decode):
        has, lacks = ("prefill", "decode") if prefill else ("decode", "prefill")
        yield Violation(
            (has, "count"),
            f"{has} workers cannot serve without a {lacks} worker",
            f"Add a {lacks} worker, or make these direct workers.",
            ((lacks, "count"),),
        )


def _experts(file: ModelSection) -> Iterator[Violation]:
    for role in Role:
        section, path = file.role(role), (str(role), "ep")
        if section.ep == "auto":
            continue
        if section.tp % section.ep:
            message = f"{section.ep} does not divide tp {section.tp}"
            yield Violation(path, message, "Experts are spread over its TP ranks.", ((role, "tp"),))
        if reserved.value_of(file.args + section.args, *reserved.EP_FLAGS) is not None:
            yield Violation(path, "is given in `args` too", "Keep one.")


def _rebalance(file: ModelSection) -> Iterator[Violation]:
    prefill, decode, bounds = file.role(Role.PREFILL), file.role(Role.DECODE), file.rebalance
    if bounds is None or not (prefill.count and decode.count):
        return
    rests_on = of_roles("count", "tp")
    if prefill.tp != decode.tp:
        message = f"needs one tp on both sides, but prefill has {prefill.tp}, decode {decode.tp}"
        yield Violation(("rebalance",), message, "A worker keeps its GPUs as it moves.", rests_on)
    for role, floor in ((Role.PREFILL, bounds.min_prefill), (Role.DECODE, bounds.min_decode)):
        if (count := file.role(role).count) < floor:
            message = f"is {floor}, but {role}.count is {count}"
            yield Violation(("rebalance", f"min_{role}"), message, "Start within it.", rests_on)


def some(numbers: Iterable[int]) -> str:
    words = [str(number) for number in numbers]
    return ", ".join(words if len(words) <= 16 else [*words[:16], "..."])


def _transfer(file: ModelSection, workers: Sequence[WorkerSpec]) -> Iterator[Violation]:
    transfer, path = file.transfer, ("transfer", "force_rdma")
    if transfer.force_rdma and not transfer.ib_device:
        fix = "Write auto, or name an RDMA device; `pdserve doctor` lists them."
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
                f"has no device for GPU {some(missing)}",
                "Map every prefill and decode GPU.",
                of_roles("count", "tp", "gpus"),
            )


def check_arguments(
    path: KeyPath, args: Sequence[str], owned: Mapping[str, str]
) -> Iterator[Violation]:
    if (args and not args[0].startswith("-")) or "--" in args:
        word = "--" if "--" in args else args[0]
        yield Violation(path, f"{word!r} is not a flag", "Write it as [--flag, value].")
    for index, flag, remedy in reserved.overrides(args, owned):
        written = args[index].partition("=")[0]
        spelled = flag if written == flag else f"{written} ({flag})"
        yield Violation((*path, index), f"{spelled} is owned by pdserve", remedy)


def _arguments(file: ModelSection) -> Iterator[Violation]:
    yield from check_arguments(("args",), file.args, reserved.WORKER_FLAGS)
    for role in Role:
        yield from check_arguments((str(role), "args"), file.role(role).args, reserved.WORKER_FLAGS)
        args = file.args + file.role(role).args
        replicas = reserved.value_of(args, "--dp-size", "--data-parallel-size")
        within_tp = reserved.value_of(args, "--enable-dp-attention") is not None
        if file.role(role).count and replicas not in (None, "1") and not within_tp:
            yield Violation(
                (str(role), "args") if file.role(role).args else ("args",),
                f"--dp-size {replicas} would take GPUs beyond those of a {role} worker",
                "Raise `count` for more replicas, or use --attn-dp-size for DP attention.",
            )


def kv_settings(args: Sequence[str]) -> dict[str, str | None]:
    dtype = reserved.value_of(args, "--kv-cache-dtype")
    if dtype in (None, "auto"):
        dtype = reserved.value_of(args, "--dtype")
    aliases = {"auto": None, "bf16": "bfloat16", "half": "float16", "float": "float32"}
    return {
        "page size (--page-size)": reserved.value_of(args, "--page-size"),
        "KV dtype (--kv-cache-dtype, else --dtype)": aliases.get(dtype or "auto", dtype),
        "context length (--context-length)": _context(args),
    }


def _context(args: Sequence[str]) -> str | None:
    """What is no number stays as it was written."""
    tokens = reserved.number_of(args, "--context-length")
    return f"{tokens:.15g}" if tokens else reserved.value_of(args, "--context-length")


def _agreement(file: ModelSection) -> Iterator[Violation]:
    prefill, decode = file.role(Role.PREFILL), file.role(Role.DECODE)
    if not (prefill.count and decode.count):
        return
    theirs = kv_settings(file.args + decode.args)
    shared = kv_settings(file.args)
    for setting, ours in kv_settings(file.args + prefill.args).items():
        if ours != theirs[setting]:
            yield Violation(
                ("prefill" if theirs[setting] == shared[setting] else "decode", "args"),
                f"{setting} differs: prefill has {ours or 'the default'}, "
                f"decode has {theirs[setting] or 'the default'}",
                "The KV cache must look the same on both sides. Set it once, for every worker.",
                (("args",), *of_roles("args")),
            )


def _environment(file: ModelSection) -> Iterator[Violation]:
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
