"""Starts a router on spare ports, to see whether it takes the user's arguments.

Parsing them is not enough: both routers check most values only as they start.
"""

import asyncio
import contextlib
import difflib
import os
import re
import secrets
from dataclasses import replace
from pathlib import Path

from pdserve.host import ports
from pdserve.process.handle import Child
from pdserve.process.spec import holders_of
from pdserve.process.tasks import first_of
from pdserve.router.command import router_process
from pdserve.topology import templates
from pdserve.topology.model import LOOPBACK, Topology

_PATIENCE = 30.0


async def refusal(topology: Topology) -> str | None:
    """The router's own words, if it ends instead of listening. One that is only slow passes."""
    with contextlib.closing(ports.PortBook(scatter=True)) as book:
        port = book.pick()
        spec = router_process(
            topology,
            implementation=topology.router_implementation,
            only=templates.sole_kind(topology),
            host=LOOPBACK,
            port=port,
            metrics_port=book.pick(),
            key=secrets.token_urlsafe(32),
            api_key=None,
            inherited={},
        )
        spec = replace(spec, withheld=holders_of(topology.key_variables))
        child = await Child.spawn(spec, Path(os.devnull))
        try:
            async with asyncio.timeout(_PATIENCE):
                end = await first_of(child.exited(), _listening(port))
        except TimeoutError:
            return None
        finally:
            await child.close()
    return _reason(end.tail) or f"it {end}" if end else None


async def _listening(port: int) -> None:
    while True:
        with contextlib.suppress(OSError):
            (await asyncio.open_connection(LOOPBACK, port))[1].close()
            return
        await asyncio.sleep(0.02)


def _reason(output: str) -> str:
    last = next((line for line in reversed(output.splitlines()) if line.strip()), "")
    said = last.rpartition(" error: ")[2].strip()
    if unknown := re.match(r"unrecognized arguments: (-[\w-]+)", said):  # its value may be secret
        known = re.findall(r"\[(--[\w-]+)", output)
        nearest = difflib.get_close_matches(unknown[1], known, n=1)
        return f"it has no flag {unknown[1]}" + (f". Did you mean {nearest[0]}?" if nearest else "")
    return said[:400]
