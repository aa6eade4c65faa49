"""How the models of a topology must fit on their host, and beside each other."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from pdserve.topology import reserved
from pdserve.topology.layout import explicit_gpus
from pdserve.topology.model import Role, WorkerSpec
from pdserve.topology.rules import Violation, check_arguments, of_roles, some
from pdserve.topology.schema import ModelSection, TopologyFile
from pdserve.topology.yaml_file import KeyPath

MAX_NAME_BYTES = 160  # it is part of the name of a log file


@dataclass(frozen=True)
class Entry:
    at: KeyPath  # where its keys stand: () or ("models", index)
    model: ModelSection
    workers: Sequence[WorkerSpec]


def check(file: TopologyFile, entries: Sequence[Entry]) -> Iterator[Violation]:
    yield from _names(entries)
    yield from _budget(file, entries)
    yield from _gpu_lists(file, entries)
    yield from _ports(file, [worker for entry in entries for worker in entry.workers])
    yield from check_arguments(("router", "args"), file.router.args, reserved.ROUTER_FLAGS)
    yield from _launch(file, entries)


def needs_smg(entries: Sequence[Entry]) -> bool:
    """sglang-router ignores the model's name, and is either split or undivided."""
    kinds = {(e.at, worker.role is Role.DIRECT) for e in entries for worker in e.workers}
    return len(kinds) > 1


def _names(entries: Sequence[Entry]) -> Iterator[Violation]:
    seen = set()
    for entry in (entry for entry in entries if entry.at):
        name = entry.model.served_name
        path = (*entry.at, "name" if entry.model.name else "model")
        if name in seen:
            fix = "Give each its own `name`: requests are routed by it."
            yield Violation(path, f"two models are named {name}", fix, ((*entry.at, "model"),))
        if len(name.encode()) + 2 * (name.count("/") + name.count("%")) > MAX_NAME_BYTES:
            message = f"the served name is over the limit of {MAX_NAME_BYTES} bytes"
            yield Violation(path, message, "Give it a shorter `name`.")
        seen.add(name)


def _budget(file: TopologyFile, entries: Sequence[Entry]) -> Iterator[Violation]:
    used = [(e, role, s) for e in entries for role in Role if (s := e.model.role(role)).count]
    if file.share_gpus:
        for entry, role, section in used:
            if section.tp > file.gpu_budget:
                yield Violation(
                    (*entry.at, str(role), "tp"),
                    f"tp {section.tp} is over the budget of {file.gpu_budget}",
                    "Workers can share a GPU, but the ranks of one worker cannot.",
                    (("gpu_budget",),),
                    no_room=True,
                )
    elif (needed := sum(s.count * s.tp for _, _, s in used)) > file.gpu_budget:
        terms = " + ".join(
            f"{s.count} {entry.workers[0].prefix}{role} x tp {s.tp}" for entry, role, s in used
        )
        given = "gpu_budget" in file.model_fields_set
        yield Violation(
            ("gpu_budget",) if given else (*used[-1][0].at, str(used[-1][1])),
            f"{terms} = {needed} GPUs, over the budget of {file.gpu_budget}",
            "Lower a count or a tp, or raise the GPU budget if the host has more. "
            "To try it on fewer, set `share_gpus: true`.",
            (("gpu_budget",), ("share_gpus",)),
            no_room=True,
        )


def _gpu_lists(file: TopologyFile, entries: Sequence[Entry]) -> Iterator[Violation]:
    explicit = explicit_gpus([entry.model for entry in entries])
    free = [gpu for gpu in range(file.gpu_budget) if gpu not in explicit]
    fix = f"free GPUs: {some(free) or 'none'}. Leave the list out to have them placed for you."
    owners: dict[int, str] = {}
    for entry, role in ((entry, role) for entry in entries for role in Role):
        section, at = entry.model.role(role), (*entry.at, str(role))
        if section.gpus is None:
            continue
        if len(section.gpus) != section.count * section.tp:
            yield Violation(
                (*at, "gpus"),
                f"has {len(section.gpus)} GPU ids, but count {section.count} x tp {section.tp} "
                f"needs {section.count * section.tp}",
                "List tp ids for each worker, one worker after another.",
                ((*at, "count"), (*at, "tp")),
            )
        if outside := [gpu for gpu in section.gpus if not 0 <= gpu < file.gpu_budget]:
            yield Violation(
                (*at, "gpus"),
                f"GPU {some(outside)} is outside the budget of {file.gpu_budget} "
                f"(ids 0 to {file.gpu_budget - 1})",
                fix,
                (("gpu_budget",),),
                no_room=True,
            )
        for worker in (worker for worker in entry.workers if worker.role is role):
            if file.share_gpus:
                owners.clear()
            for gpu in worker.gpu_ids:
                if gpu in owners:
                    message = f"GPU {gpu} of {worker.worker_id} is already used by {owners[gpu]}"
                    yield Violation((*at, "gpus"), message, fix, (("share_gpus",),), no_room=True)
                owners.setdefault(gpu, worker.worker_id)


def _ports(file: TopologyFile, workers: Sequence[WorkerSpec]) -> Iterator[Violation]:
    uses: list[tuple[KeyPath, str, int]] = [(("router", "port"), "the router", file.router.port)]
    uses += [(("admin", "port"), "the admin API", file.admin.port)] if file.admin.port else []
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


def _launch(file: TopologyFile, entries: Sequence[Entry]) -> Iterator[Violation]:
    if file.launcher == "fork" and file.device != "cpu":
        message = "fork is for the CPU only: forking is unsafe once CUDA has started"
        yield Violation(("launcher",), message, "Use exec.", (("device",),))
    for entry, role in ((entry, role) for entry in entries for role in Role):
        section = entry.model.role(role)
        if (file.device, file.engine) == ("cpu", "sglang") and section.ep not in ("auto", 1):
            message = "SGLang's expert kernel for the CPU crashes under expert parallelism"
            yield Violation((*entry.at, str(role), "ep"), message, "Leave it out.", (("device",),))
    if file.router.implementation == "sglang-router" and needs_smg(entries):
        what = "several models" if len(entries) > 1 else "prefill/decode and direct workers"
        yield Violation(
            ("router", "implementation"),
            f"sglang-router cannot serve {what} together",
            "Leave it out, or use smg.",
            of_roles("count"),
            no_room=True,
        )
