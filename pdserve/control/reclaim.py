"""Gets a card's memory back before a worker starts on it. Pure.

A prefill maps its decodes' KV pools by CUDA IPC, and the driver keeps a pool until every process
that mapped it has ended (ai-dynamo/nixl#1066). SGLang sizes a pool from what is free, so a decode
that restarted too early would get a fraction of its own. Each prefill is restarted at most once
for each process that has ended, so nothing here can loop.
"""

from collections.abc import Mapping, Sequence

from pdserve.control.gpu_memory import GpuProcess
from pdserve.control.messages import Action, Hold, Measure, Recycle, WriteOff
from pdserve.control.state import Desired, Observed, Unit
from pdserve.status.states import State
from pdserve.topology.model import Role

_FRESH = 2.0  # seconds for which a reading will do for a start
_POLL = 0.25
_SMALL_POOL = 0.8
_UP = (State.PROVING, State.READY)


def held_back(observed: Observed, id_: str, now: float) -> bool:
    """Whether its start must wait for its cards. A successor has its memory already."""
    unit, memory = observed.units[id_], observed.memory
    if not unit.gpus or unit.inherits:
        return False
    fresh = memory.is_current(unit.gpus) and now - memory.heard_at < _FRESH
    return not fresh or not unit.gpus.isdisjoint(memory.uncleared)


def steps(desired: Desired, observed: Observed, waiting: Sequence[Unit]) -> list[Action]:
    """`waiting` are the workers whose starts are held back."""
    memory = observed.memory
    changing = {
        gpu
        for unit in observed.workers
        if unit.inherits or (unit.alive and unit.state in (State.STARTING, State.STOPPING))
        for gpu in unit.gpus
    }
    settling = False
    for pid, gone in memory.ended.items():
        if gone.gpus & changing or not memory.is_current(gone.gpus):
            continue
        if not (excess := memory.excess(gone)):
            return [WriteOff(pid, f"{_cards(gone.gpus)}: the memory is back" if gone.held else "")]
        # The driver frees a large pool some moments after its last user has ended.
        late = memory.read_at - (gone.ended_at or 0) >= desired.health.hang / 2
        mappers = [unit for unit in observed.workers if unit.pid in gone.mapped_by]
        if not (late or (gone.held and mappers)):
            settling = True
        elif not mappers:
            cause = f"{_amount(excess)} did not come back after {gone.id} ended, and no worker "
            return [WriteOff(pid, f"{cause}of ours holds it: see `nvidia-smi`", lost=True)]
        elif not gone.held:
            who = ", ".join(unit.id for unit in mappers)
            return [Hold(pid, f"{_amount(excess)} stays mapped by {who} after {gone.id} ended")]
        elif release := _release(observed, gone, mappers, waiting):
            return [release]
    if memory.reading:
        return []
    unseen = not memory.is_current(frozenset(memory.due))
    if unseen or any(unit.gpus.isdisjoint(memory.uncleared) for unit in waiting):
        return [Measure()]
    return [Measure(_POLL)] if settling else []


def _release(
    observed: Observed, gone: GpuProcess, mappers: Sequence[Unit], waiting: Sequence[Unit]
) -> Recycle | None:
    """Those that take no traffic go at once, and the others in turn. The last that serves goes
    only if a worker needs the card.
    """
    needed = any(unit.gpus & gone.gpus for unit in waiting)
    for unit in mappers:
        if unit.state not in _UP or unit.fault or unit.leaving:
            continue
        others = [u for u in observed.workers if u is not unit and u.model == unit.model]
        alike = [u for u in others if (u.role, u.pool) == (unit.role, unit.pool)]
        returning = any(
            not (_serves(observed, u) or u.leaving or u in waiting)
            and u.state not in (State.PENDING, State.FAILED)
            for u in alike
        )
        cover = [*alike, *(u for u in others if u.role is Role.DIRECT)]
        covered = any(_serves(observed, u) and not u.leaving for u in cover)
        if unit.id not in observed.route or (not returning and (covered or needed)):
            return Recycle(unit.id, f"releases {_cards(gone.gpus)}, where it mapped {gone.id}")
    return None


def _serves(observed: Observed, unit: Unit) -> bool:
    return unit.state is State.READY and unit.usable and unit.id in observed.route


def wait_of(observed: Observed, unit: Unit) -> str | None:
    """What a worker that is not running waits for, in words."""
    held = (gone for gone in observed.memory.ended.values() if gone.held and gone.gpus & unit.gpus)
    idle = not unit.alive and unit.state in (State.PENDING, State.STOPPING, State.BACKOFF)
    if not (idle and (gone := next(held, None))):
        return None
    return f"waits for GPU memory: the prefills that mapped {gone.id} restart first"


def small_pool(observed: Observed, unit: Unit) -> str | None:
    if not unit.kv_tokens or unit.kv_tokens >= _SMALL_POOL * unit.most_kv_tokens:
        return None
    advice = (
        "On a shared GPU a worker takes its share of what the others have left."
        if unit.gpus and observed.gpus.sharers > 1
        else f"See what `nvidia-smi` lists on its GPUs, then `pdserve restart {unit.id}`."
    )
    sizes = f"{unit.kv_tokens:,} tokens, where it had {unit.most_kv_tokens:,}"
    return f"its KV pool holds {sizes}. {advice}"


def _cards(gpus: frozenset[int]) -> str:
    return f"GPU {','.join(map(str, sorted(gpus)))}"


def _amount(excess: Mapping[int, int]) -> str:
    return f"{sum(excess.values()) / 2**30:.1f} GiB of {_cards(frozenset(excess))}"
