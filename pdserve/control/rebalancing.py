"""Turns an imbalance between a model's two sides into a request to scale them."""

import contextlib

from pdserve.control import balance, changes
from pdserve.control import messages as m
from pdserve.control.requests import Request
from pdserve.control.state import ControlState, Unit
from pdserve.errors import UsageError
from pdserve.status.states import State
from pdserve.topology.roles import SIDES


def steady_workers(state: ControlState, model: str) -> list[Unit]:
    """None unless all of them serve: a fault or a change would skew the picture."""
    units = [u for u in state.observed.workers if u.model == model and u.role in SIDES]
    steady = all(unit.state is State.READY for unit in units)
    return units if steady and not state.changes.is_changing(model) else []


def lives(units: list[Unit]) -> tuple[tuple[str, int], ...]:
    return tuple((unit.id, unit.life) for unit in units)


def decide(state: ControlState) -> list[m.Action]:
    for model in state.desired.topology.models:
        name, history = model.model_name, state.loads.get(model.model_name)
        if not (model.rebalance and history and history.samples):
            continue
        shift = balance.decide(history.samples, model.rebalance, history.moved_at, history.moved_to)
        if shift and lives(steady_workers(state, name)) == history.lives:
            request = _request(name, history.samples[-1], shift)
            with contextlib.suppress(UsageError):
                changes.admit(state, request.edit)
                return [m.MoveWorker(request, name, shift.to)]
    return []


def request_id(model: str) -> str:
    return f"rebalance {model}"


def _request(model: str, last: balance.LoadSample, shift: balance.Shift) -> Request:
    counts = {
        role: count + (shift.count if role is shift.to else -shift.count)
        for role, count in zip(SIDES, (last.prefills, last.decodes), strict=True)
    }
    words = ", ".join(f"{count} {role}" for role, count in counts.items())
    cause = f"rebalancing {model} to {words} ({shift.reason})"
    return Request(request_id(model), lambda spec: spec.scale(model, counts), cause, (model,))
