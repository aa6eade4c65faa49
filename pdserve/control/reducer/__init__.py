"""Enters what has happened, and what has been decided, into the state."""

from pdserve.control.reducer import goal
from pdserve.supervisor import ledger as processes
from pdserve.supervisor import messages as m
from pdserve.supervisor.state import ControlState


def reduce(state: ControlState, message: m.Event | m.Action, now: float) -> None:
    """It changes `state` in place, and nothing else."""
    if isinstance(message, m.ProcessEvent):
        processes.observe(state.observed, message, now)
    elif isinstance(message, m.ProcessAction):
        processes.record(state.observed, message, now)
    else:
        goal.reduce(state, message, now)
