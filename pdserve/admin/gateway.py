"""Questions for the gateway."""

import asyncio

from pdserve.errors import PdserveError, UsageError
from pdserve.status import gateway as wire
from pdserve.supervisor.loop import Loop


async def ask(loop: Loop, query: wire.Query, patience: float) -> wire.Answer:
    if loop.gateway is None:
        raise UsageError(
            "this deployment keeps no record of requests, as it has no gateway\n"
            "  Remove `gateway: false`, and start it again."
        )
    try:
        async with asyncio.timeout(patience):
            return await loop.gateway.ask(query)
    except (TimeoutError, ConnectionError):
        raise PdserveError("the gateway does not answer\n  See `pdserve status`.") from None
