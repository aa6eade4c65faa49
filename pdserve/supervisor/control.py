"""The private socket through which commands reach a supervisor: one JSON line each way."""

import asyncio
import contextlib
import json
import os
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import Any

from pdserve.errors import NotRunningError, PdserveError, StartError, UsageError
from pdserve.supervisor.store import Store

Handler = Callable[[dict[str, Any]], Awaitable[Any]]

_ERRORS = {kind.__name__: kind for kind in (UsageError, NotRunningError, StartError)}


def error_to_json(error: PdserveError) -> dict[str, str]:
    kind = next((name for name, cls in _ERRORS.items() if isinstance(error, cls)), "")
    return {"error": str(error), "kind": kind}


def raise_if_error(message: dict[str, Any]) -> None:
    if "error" in message:
        raise _ERRORS.get(message["kind"], PdserveError)(message["error"])


@contextlib.contextmanager
def _address(store: Store) -> Iterator[str]:
    """A socket's path may have only 107 bytes, so it is reached through its open folder."""
    folder = os.open(store.folder, os.O_PATH)
    try:
        yield f"/proc/self/fd/{folder}/control.sock"
    finally:
        os.close(folder)


@contextlib.asynccontextmanager
async def listen(store: Store, handle: Handler) -> AsyncIterator[None]:
    """The caller owns the store, so a socket that is already there is a dead one."""
    clients: set[asyncio.Task[Any]] = set()

    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        task = asyncio.current_task()
        assert task
        clients.add(task)
        with contextlib.closing(writer), contextlib.suppress(OSError, ValueError, LookupError):
            try:
                request = json.loads(await asyncio.wait_for(reader.readline(), 2))
                reply: dict[str, Any] = {"result": await handle(request)}
            except PdserveError as error:
                reply = dict(error_to_json(error))
            finally:
                clients.discard(task)
            writer.write(json.dumps(reply).encode() + b"\n")
            await writer.drain()

    path = store.folder / "control.sock"
    path.unlink(missing_ok=True)
    with socket.socket(socket.AF_UNIX) as listener:
        with _address(store) as address:
            listener.bind(address)
        path.chmod(0o600)
        server = await asyncio.start_unix_server(answer, sock=listener)
        try:
            yield
        finally:
            server.close()
            await asyncio.gather(*clients, return_exceptions=True)
            with contextlib.suppress(OSError):
                path.unlink()


def ask(store: Store, request: dict[str, Any], timeout: float | None) -> Any:
    """Raises `NotRunningError` if nobody listens, or if the supervisor ends before it answers."""
    try:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(timeout)
            with _address(store) as address:
                connection.connect(address)
            connection.sendall(json.dumps(request).encode() + b"\n")
            with connection.makefile("rb") as replies:
                reply = json.loads(replies.readline())
    except TimeoutError:
        raise PdserveError(
            f"the supervisor of {store.name} does not answer\n  If it is suspended, resume it."
        ) from None
    except (OSError, ValueError):
        raise NotRunningError(
            f"the deployment {store.name} is not running\n  Start it with `pdserve up FILE`."
        ) from None
    raise_if_error(reply)
    return reply["result"]
