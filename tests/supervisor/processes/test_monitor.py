"""On Python 3.11, `asyncio.wait_for` swallows a cancellation that comes with the answer."""

import asyncio
from types import SimpleNamespace as Stub

from pdserve.supervisor.current import Current
from pdserve.supervisor.processes.monitor import ProcessMonitor
from pdserve.topology.model import Health


def test_an_audit_that_is_cancelled_as_its_answer_arrives_ends():
    async def cancel_it():
        async def at_once():
            assert not answered.is_set(), "it went on after it was cancelled"
            asyncio.get_running_loop().call_soon(audit.cancel)
            answered.set()
            return "tiny", "weights"

        workers = {"decode-0": Stub(template=Stub(model="tiny"))}
        allocation = Stub(workers=workers, topology=Stub(health=Health(reconcile=0.001)))
        life, answered = (
            ProcessMonitor(Stub(current=Current(allocation)), "decode-0", 1, None),
            asyncio.Event(),
        )
        audit = asyncio.create_task(life._audit(Stub(identity=at_once), "weights"))
        await asyncio.wait([audit], timeout=5)
        return audit.cancelled()

    assert asyncio.run(cancel_it())
