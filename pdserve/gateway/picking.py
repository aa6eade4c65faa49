"""Which workers take a call: the least loaded, and in turn among equals."""

import itertools
from collections.abc import Collection, Sequence

from pdserve.gateway.dialects import Via
from pdserve.gateway.workers import WorkerLife

Path = tuple[WorkerLife, ...]  # one worker, or a prefill and then a decode

_turns = itertools.count(1)


def pick(
    lives: Sequence[WorkerLife], via: Via, *, avoid: Collection[WorkerLife] = (), keep: Path = ()
) -> Path | None:
    """`lives` are of one model and may all be used. `avoid` is only a wish.

    `keep` is where the request's other calls went. They stay together, for the prefix cache and
    so that a poison request with many samples does not end many workers at once.
    """

    def best(among: Sequence[WorkerLife]) -> WorkerLife:
        return min(
            among,
            key=lambda life: (
                life in avoid,
                life not in keep,
                bool(life.trial),
                life.load,
                life.picked,
            ),
        )

    if not (answering := _answering(lives, via)):
        return None
    last = best(answering)
    path: Path = (last,)
    if last.worker.role == "decode" and via is not Via.ANY:
        path = (best(_prefills(lives, last.worker.pool)), last)
    for life in path:
        life.picked = next(_turns)
    return path


def has_path(lives: Sequence[WorkerLife], via: Via = Via.PAIR) -> bool:
    return bool(_answering(lives, via))


def _answering(lives: Sequence[WorkerLife], via: Via) -> Sequence[WorkerLife]:
    """Those whose reply could be the client's."""
    if via is Via.ANY:
        return lives
    direct = [life for life in lives if life.worker.role == "direct"]
    if via is Via.DIRECT:
        return direct
    prefills = [life for life in lives if life.worker.role == "prefill"]
    if via is Via.PREFILL:
        return direct or prefills
    pools = {life.worker.pool for life in prefills}
    return direct + [x for x in lives if x.worker.role == "decode" and x.worker.pool in pools]


def _prefills(lives: Sequence[WorkerLife], pool: str) -> list[WorkerLife]:
    return [life for life in lives if life.worker.role == "prefill" and life.worker.pool == pool]
