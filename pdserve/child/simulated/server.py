"""The part of SGLang's HTTP API that the routers, the supervisor and clients use."""

import argparse
import asyncio
import contextlib
import functools
import json
import logging
import signal
import time
from typing import Any

from aiohttp import web
from aiohttp.http_exceptions import BadHttpMessage

from pdserve.child.simulated import dialects
from pdserve.child.simulated.engine import Engine, TransferError
from pdserve.child.simulated.faults import Faults

_ROUTES = {
    "/generate": dialects.Native,
    "/v1/completions": dialects.Completion,
    "/v1/chat/completions": dialects.Chat,
}


def _error(status: int, error: Exception) -> dict[str, Any]:
    return {"error": {"message": str(error), "code": status}}


class _Server:
    def __init__(self, engine: Engine) -> None:
        self.in_flight = 0
        self.ending = asyncio.Event()
        self._engine = engine
        self._settings = engine.settings
        self._info: dict[str, Any] = {}
        self._metrics = engine.metrics

    def app(self) -> web.Application:
        settings = self._settings
        info = self._info = {
            "model_path": settings.model_path,
            "served_model_name": settings.served_model_name,
            "is_generation": True,
            "disaggregation_mode": settings.mode,
            "disaggregation_bootstrap_port": settings.bootstrap_port,
            "page_size": settings.page_size,
            "kv_cache_dtype": settings.kv_cache_dtype,
            "max_total_num_tokens": settings.max_total_tokens,
            "max_req_input_len": settings.max_total_tokens - 6,
            "chunked_prefill_size": settings.chunked_prefill_size,
            "max_running_requests": settings.max_running_requests,
            "tp_size": settings.tp_size,
            "dp_size": 1,
            "version": "simulated",
        }
        model = {"id": settings.served_model_name, "object": "model", "owned_by": "sglang"}

        async def fixed(document: object, _: web.Request) -> web.Response:
            return web.json_response(document)

        app = web.Application(client_max_size=64 << 20)
        for path in ("/server_info", "/get_server_info", "/model_info", "/get_model_info"):
            app.router.add_get(path, functools.partial(fixed, info))
        app.router.add_get(
            "/v1/models", functools.partial(fixed, {"object": "list", "data": [model]})
        )
        app.router.add_get("/health", self._health)
        app.router.add_get("/v1/loads", self._loads)
        if settings.enable_metrics:
            app.router.add_get("/metrics", self._report)
        app.router.add_post("/simulate/fault", self._fault)
        app.router.add_post("/pd_role_switch", self._switch_role)
        app.router.add_post("/update_weights_from_disk", self._update_weights)
        for path in _ROUTES:
            app.router.add_post(path, self._generate)
        return app

    async def _health(self, _: web.Request) -> web.Response:
        return web.Response(status=503 if self.ending.is_set() else 200)

    async def _loads(self, _: web.Request) -> web.Response:
        return web.json_response({"version": "simulated", "loads": [self._engine.scheduler.load()]})

    async def _report(self, _: web.Request) -> web.Response:
        return web.Response(text="".join(f"{line}\n" for line in self._metrics.lines()))

    async def _fault(self, request: web.Request) -> web.Response:
        body = await request.json()
        try:
            self._engine.faults.inject(body["fault"], body.get("peer"))
        except ValueError as error:
            return web.json_response(_error(400, error), status=400)
        return web.json_response({})

    async def _switch_role(self, request: web.Request) -> web.Response:
        body = await request.json()
        role, refusal = body.get("new_role"), None
        if not self._settings.enable_pd_role_switch or self._engine.faults.has("no-switch"):
            refusal = "--enable-pd-role-switch is not set on this server"
        elif self.in_flight:
            refusal = "instance is not idle; drain all requests before switching"
        elif not body.get("prepare_only"):
            self._engine.switch_role(role)
            self._info["disaggregation_mode"] = role
        reply = {"success": not refusal, "message": refusal or "ok", "new_role": role}
        return web.json_response(reply, status=400 if refusal else 200)

    async def _update_weights(self, request: web.Request) -> web.Response:
        self._info["model_path"] = (await request.json())["model_path"]
        return web.json_response({"success": True})

    async def _generate(self, request: web.Request) -> web.StreamResponse:
        settings = self._settings
        try:
            talk = _ROUTES[request.path](await request.json(), settings.served_model_name)
            if settings.mode != "null" and talk.body.get("bootstrap_room") is None:
                raise ValueError("a disaggregated request needs a bootstrap room")
            if len(talk.prompt) + talk.count > settings.max_total_tokens:
                raise ValueError(f"the request exceeds {settings.max_total_tokens} tokens")
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            return web.json_response(_error(400, error), status=400)
        self.in_flight += 1
        try:
            return await self._answer(request, talk)
        finally:
            self.in_flight -= 1

    async def _answer(self, request: web.Request, talk: dialects.Native) -> web.StreamResponse:
        stream = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        streaming = talk.body.get("stream")

        async def send(*chunks: object) -> None:
            await stream.write("".join(f"data: {json.dumps(c)}\n\n" for c in chunks).encode())

        total = 1 if self._settings.mode == "prefill" else talk.count
        last = time.monotonic()
        with contextlib.suppress(ConnectionError):
            if streaming:
                await stream.prepare(request)
            try:
                made = self._engine.generate(talk.prompt, talk.count, talk.body)
                async with contextlib.aclosing(made):
                    async for token in made:
                        before, last = last, time.monotonic()
                        if self._settings.mode != "prefill":
                            self._metrics.observe(last - before, first=not talk.output)
                        talk.output.append(token)
                        if streaming:
                            await send(*talk.chunks(last=len(talk.output) == total))
                self._metrics.requests += 1
            except TransferError as error:
                if not streaming:
                    return web.json_response(_error(500, error), status=500)
                await send(_error(500, error))
            if not streaming:
                return web.json_response(talk.whole())
            await stream.write_eof(b"data: [DONE]\n\n")
        return stream


async def serve(settings: argparse.Namespace, faults: Faults) -> None:
    """Returns after SIGTERM, once the requests in flight have finished."""
    # The routers try gRPC on each new worker, and aiohttp logs a traceback for that.
    logging.getLogger("aiohttp.server").addFilter(
        lambda record: not (record.exc_info and isinstance(record.exc_info[1], BadHttpMessage))
    )
    engine = Engine(settings, faults)
    server = _Server(engine)
    sites = [(server.app(), settings.port)]
    if settings.mode == "prefill" or settings.enable_pd_role_switch:
        sites.insert(0, (engine.bootstrap_server(), settings.bootstrap_port))
    asyncio.get_running_loop().add_signal_handler(
        signal.SIGTERM, lambda: None if faults.has("ignore-term") else server.ending.set()
    )
    scheduling = asyncio.create_task(engine.scheduler.run())
    for app, port in sites:
        runner = web.AppRunner(app, access_log=None, handler_cancellation=True)
        await runner.setup()
        await web.TCPSite(runner, settings.host, port, backlog=2048).start()
    print(f"simulated engine: serving {settings.served_model_name} on port {settings.port}")
    await server.ending.wait()
    while True:
        await asyncio.sleep(0.02)  # the last reply is written after its handler returns
        if not server.in_flight:
            break
    await asyncio.sleep(0.02)
    scheduling.cancel()
