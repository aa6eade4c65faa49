"""From the matrix of probe results to the one process that should restart."""

from pdserve.control.messages import Blame, Path
from pdserve.control.routing import router_is_on_trial
from pdserve.control.state import Observed, Proof, Unit
from pdserve.status.states import State
from pdserve.topology.ids import GATEWAY, ROUTER

# How long the other pairs of two suspects get to clear one of them.
EVIDENCE_WAIT = 4.0


def describe(path: Path, proof: Proof) -> str:
    if len(path) == 2:
        return f"the KV path {path[0]} -> {path[1]} is broken: {proof.error}"
    return f"a generation through {path[0]} failed: {proof.error}"


def judge(observed: Observed, now: float) -> Blame | None:
    """One verdict at a time, since each restart voids some of the evidence."""
    for path, proof in observed.proofs.items():
        if not proof.broken or not all(observed.units[id_].usable for id_ in path):
            continue
        if len(path) == 2:
            if verdict := _judge_pair(observed, path, now):
                return verdict
        elif path == (GATEWAY,):
            continue  # to restart it cuts requests, and it may only be holding the probe
        elif path != (ROUTER,) or router_is_on_trial(observed):
            return Blame(path[0], describe(path, proof))
    return None


def _judge_pair(observed: Observed, path: Path, now: float) -> Blame | None:
    proof = observed.proofs[path]
    pair = [observed.units[id_] for id_ in path]
    # What was serving before a change is not restarted for a newcomer's sake.
    if newcomers := [unit for unit in pair if unit.trial]:
        return Blame(newcomers[-1].id, describe(path, proof))
    if any(_awaits_peer(observed, unit) for unit in pair):
        return None
    cleared = {unit.id for unit in pair if _works_with_another(observed, unit, proof.failed_at)}
    pending = any(
        peer.usable and not other.broken for unit in pair for peer, other in observed.peers(unit)
    )
    if not cleared and pending and now < proof.failed_at + EVIDENCE_WAIT:
        return None

    def innocence(unit: Unit) -> tuple[bool, int, float]:
        failing = sum(other.ok is False for _, other in observed.peers(unit))
        # All else equal, the one that has run longer holds stale state about the newer one.
        return unit.id in cleared, -failing, unit.started_at

    suspect, peer = sorted(pair, key=innocence)
    cause = describe(path, proof)
    # A peer is restarted for a suspect once, so one bad worker cannot take down all the others.
    if suspect.blamed and not suspect.peer_restarted and not peer.blamed:
        cause = f"restarting {suspect.id} did not help: {cause}"
        return Blame(peer.id, cause, drain=peer.id in cleared, on_behalf_of=suspect.id)
    return Blame(suspect.id, cause, drain=suspect.id in cleared)


def _works_with_another(observed: Observed, unit: Unit, since: float) -> bool:
    passes = (proof.passed_at for _, proof in observed.peers(unit) if proof.ok)
    return any(at is not None and at >= since for at in passes)


def _awaits_peer(observed: Observed, unit: Unit) -> bool:
    """A peer has been restarted for its sake, and the two have not been tried together yet."""
    return any(
        peer.id == unit.peer_restarted and peer.state is not State.FAILED and proof.ok is None
        for peer, proof in observed.peers(unit)
    )
