"""Takes over the processes that the last supervisor left running."""

import asyncio
import time
from collections.abc import Sequence

from pdserve.control import messages as m
from pdserve.control.state import Observed, Unit
from pdserve.process.handle import Child
from pdserve.process.init_link import InitLink
from pdserve.status.states import State
from pdserve.supervisor.processes.monitor import Services
from pdserve.supervisor.processes.records import ChildRecord, Handover
from pdserve.supervisor.processes.table import ProcessTable


async def adopt(
    init: InitLink,
    records: Sequence[ChildRecord],
    observed: Observed,
    table: ProcessTable,
    services: Services,
) -> None:
    """None of them is disturbed. What has ended meanwhile is reported as if it just had."""
    children = await Child.adopt_all(init)
    for record in records:
        if (child := children.get(record.pid)) is None:
            continue
        child.known |= set(record.known)
        unit = observed.units.get(record.id)
        if record.stage == "finishing":
            table.let_finish(children.pop(record.pid), record.until - time.monotonic())
        elif unit and (unit.alive or (record.stage == "handed over" and unit.inherits)):
            switch = record.stage != "running"
            table.handovers[unit.id] = Handover(children.pop(record.pid), record.facts, switch)
    await asyncio.gather(*(stray.close() for stray in children.values()))
    for unit in observed.units.values():
        if unit.successor_of:
            table.name_successor(unit.id, unit.successor_of)
        if unit.alive:
            _carry_on(unit, table, services)
    services.router_sync.want(observed.route)
    for path, proof in observed.proofs.items():
        if len(path) == 2 and proof.ok:
            services.transports.recall(path)


def _carry_on(unit: Unit, table: ProcessTable, services: Services) -> None:
    ending = unit.state is State.STOPPING
    if unit.id in table.handovers or not (unit.pid or ending):
        table.start(services, unit.id, unit.life)
        table.lives[unit.id].resume(unit)
        return
    if not ending:
        services.post(m.Faulted(unit.id, unit.life, "ended while no supervisor watched"))
    services.post(m.Gone(unit.id, unit.life))
