"""Puts the gateway's parts together, and runs them until it is told to stop."""

import asyncio
import logging
import signal
import socket
import time
from collections import Counter
from pathlib import Path

from pdserve.gateway.control import Control
from pdserve.gateway.handler import RequestHandler
from pdserve.gateway.http.server import HttpServer
from pdserve.gateway.listener import Listener
from pdserve.gateway.upstreams import Upstreams
from pdserve.status import gateway as wire
from pdserve.status.requests import RequestRecord

_log = logging.getLogger(__name__)


class GatewayProcess:
    def __init__(self, public: socket.socket, descriptors: int) -> None:
        self._control = Control()
        self._upstreams = Upstreams(self._control.send)
        self._handler = RequestHandler(self._upstreams)
        self._server = HttpServer(self._handler, descriptors)
        self._listener = Listener(public, self._server.connect)

    async def run(self, control_path: Path) -> None:
        told = asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, told.set)
        await self._control.listen(control_path, self._hear, self._note_presence)
        await told.wait()
        self._listener.close()
        self._handler.stopping = True
        _log.info("stopping, once %d open requests have ended", len(self._handler.open))
        await self._server.stop()

    def _note_presence(self, present: bool) -> None:
        self._upstreams.unsupervised_since = None if present else time.monotonic()

    async def _hear(self, message: wire.ToGateway) -> None:
        if isinstance(message, wire.Query):
            self._control.send(self._answer(message))
            return
        self._upstreams.apply(message)
        self._server.limits = message.limits
        if error := await self._listener.listen(message.tls):
            _log.error("%s", error)
        self._control.send(wire.Ack(sequence=message.sequence, error=error))
        self._upstreams.review(afresh=True)

    def _answer(self, query: wire.Query) -> wire.Answer:
        handler = self._handler
        names = [model.name for model in self._upstreams.directory.document.models]
        open_, held = Counter(dict.fromkeys(names, 0)), Counter(dict.fromkeys(names, 0))
        for exchange in handler.open:
            if exchange.model:
                open_[exchange.model] += 1
                held[exchange.model] += bool(exchange.waiting)
        metrics, demand = "", self._upstreams.gate.demand()
        requests: tuple[RequestRecord, ...] = ()
        if query.about == "metrics":
            queued = {name: each.queued for name, each in demand.items()}
            metrics = handler.metrics.render(len(self._server.clients), open_, held, queued)
        elif query.about == "requests":
            wanted = (each for each in handler.open if query.id in (None, each.id))
            requests = handler.records.select(query, (each.record() for each in wanted))
        return wire.Answer(
            number=query.number,
            open=len(handler.open),
            held=dict(held),
            demand=demand,
            metrics=metrics,
            requests=requests,
        )
