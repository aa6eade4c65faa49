"""`pdserve`, but only one row in twenty crosses HTTP, which is most of what a row costs here."""

import asyncio
import itertools

from batch_stub import BODY

from pdserve.batch.replies import RowReply
from pdserve.batch.sender import Sender
from pdserve.cli import main

_real, _numbers = Sender._exchange, itertools.count()


async def _exchange(self, url, body):
    if next(_numbers) % 20 == 0:
        return await _real(self, url, body)
    await asyncio.sleep(0)
    return RowReply.of(200, BODY)


Sender._exchange = _exchange
main()
