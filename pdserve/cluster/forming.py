"""Forms a Ray cluster from the nodes of an indexed job, for the length of one command.

Ray runs under a keeper, so none of it outlives this process, and nothing else on the host is
touched, as `ray stop` would. Followers wait on a socket for the command's exit code: if they took
a vanished leader for success, a scheduler that restarted it would not restart them.
"""

import asyncio
import contextlib
import json
import os
import secrets
import socket
import tempfile
import time
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn

from pdserve.cluster import connection
from pdserve.cluster.indexed_job import IndexedNode
from pdserve.cluster.node import MARK
from pdserve.engine import logs
from pdserve.errors import PdserveError, UsageError
from pdserve.host.files import LogReader, write_atomically
from pdserve.process.handle import Child
from pdserve.process.spec import ProcessSpec, python_module
from pdserve.process.tasks import first_of

_ENV = connection.SETTINGS | {"RAY_AUTH_MODE": "token"}
_STARTED = "Ray runtime started"
_TICK = 0.1


@dataclass
class ClusterFormation:
    member: IndexedNode
    command: Sequence[str]
    timeout: float
    say: Callable[[str], object]
    ray_args: Sequence[str] = ()
    _began: float = field(default_factory=time.monotonic)

    async def run(self) -> int:
        """The command's exit code, on every node."""
        connection.require_ray()
        return await (self._follow() if self.member.index else self._lead())

    async def _pause(self, waiting_for: str) -> None:
        if time.monotonic() - self._began > self.timeout:
            raise PdserveError(f"waited {self.timeout:g} s for {waiting_for}")
        await asyncio.sleep(_TICK)

    async def _addresses(self) -> tuple[str, str, str]:
        """The leader's, this node's on the way there, and Ray's. Cluster DNS can take a while."""
        leader, port = self.member.leader, self.member.port
        while True:
            try:
                found = await asyncio.get_running_loop().getaddrinfo(leader, port)
                family, *_, target = min(found, key=lambda each: each[0] != socket.AF_INET)
                with socket.socket(family, socket.SOCK_DGRAM) as probe:
                    probe.connect(target)  # which picks a route, and sends nothing
                    host = str(target[0])
                    ray = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
                    return host, host if host.startswith("127.") else probe.getsockname()[0], ray
            except (OSError, UnicodeError) as error:
                await self._pause(f"the name {leader} to lead somewhere: {error}")

    async def _lead(self) -> int:
        host, _, address = await self._addresses()
        # Debian gives a host's own name a loopback address, which other nodes cannot reach.
        named = host.startswith("127.") and not self.member.leader.startswith(("127.", "localh"))
        self._provide_token()
        args = ["--head", f"--port={self.member.port}", "--include-dashboard=false"]
        async with self._ray(args if named else [*args, f"--node-ip-address={host}"]) as ray:
            followers: list[asyncio.StreamWriter] = []
            try:
                porter = await asyncio.start_server(
                    lambda _, writer: followers.append(writer),
                    None if named else host,
                    self.member.port + 1,
                )
            except OSError as error:
                raise PdserveError(f"cannot listen on MASTER_PORT + 1: {error}") from None
            with contextlib.closing(porter):
                await first_of(self._gather(address), ray.ended())
                self.say(f"all {self.member.nodes} nodes have joined Ray at {address}")
                code = await first_of(self._command(address), ray.ended())
                for writer in followers:
                    with contextlib.closing(writer), contextlib.suppress(OSError):
                        writer.write(b"%d\n" % code)
                        await writer.drain()
        return code

    def _provide_token(self) -> None:
        path = connection.token_file()
        if not connection.has_token():
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            write_atomically(path, secrets.token_hex(32))
            self.say(f"made a token in {path}; other nodes need that file, or RAY_AUTH_TOKEN")
        self.say("Ray's token authentication is on. Its traffic is not encrypted.")

    async def _gather(self, address: str) -> None:
        missing = set(range(self.member.nodes))
        async with _kept("count", address) as census:
            while missing:
                for line in census.log.read():
                    if line.startswith("joined"):
                        missing = set(range(self.member.nodes)) - set(map(int, line.split()[1:]))
                if not census.child.running:
                    await census.ended()
                if missing:
                    which = ", ".join(map(str, sorted(missing)))
                    await self._pause(f"the nodes with index {which}; their own output says why")

    async def _command(self, address: str) -> int:
        if not self.command:
            self.say(f"use it with `pdserve batch run ... --ray {address}`; Ctrl-C ends it")
            await asyncio.Future()
        env = os.environ | _ENV | {"RAY_ADDRESS": address}
        try:
            process = await asyncio.create_subprocess_exec(*self.command, env=env)
        except OSError as error:
            raise UsageError(f"cannot run {self.command[0]}: {error.strerror}") from None
        try:
            code = await process.wait()
        except asyncio.CancelledError:
            with contextlib.suppress(ProcessLookupError):
                process.terminate()
                await asyncio.wait([asyncio.create_task(process.wait())], timeout=20)
                process.kill()
            raise
        return code if code >= 0 else 128 - code

    async def _follow(self) -> int:
        host, own, address = await self._addresses()
        while True:
            try:
                async with asyncio.timeout(5):
                    reader, writer = await asyncio.open_connection(host, self.member.port + 1)
                break
            except OSError as error:
                await self._pause(f"the leader at {address}: {str(error) or 'no answer'}")

        async def verdict() -> int:
            with contextlib.suppress(OSError, ValueError):
                return int(await reader.readline())
            raise PdserveError("the leader ended before the job did; its own output says why")

        async def take_part() -> NoReturn:
            while not connection.has_token():
                await self._pause(f"Ray's token, in RAY_AUTH_TOKEN or {connection.token_file()}")
            async with self._ray([f"--address={address}", f"--node-ip-address={own}"]) as ray:
                self.say(f"joined Ray at {address}, with token authentication on")
                await ray.ended()

        with contextlib.closing(writer):
            return await first_of(verdict(), take_part())

    @contextlib.asynccontextmanager
    async def _ray(self, args: list[str]) -> AsyncIterator["_RayProcess"]:
        mark = json.dumps({f"{MARK}{self.member.index}": 1})
        args += ["--block", "--disable-usage-stats", "--log-style=record", f"--resources={mark}"]
        async with _kept("start", *args, *self.ray_args) as ray:
            said: list[str] = []
            while not any(_STARTED in line for line in said):
                said = said[-100:] + ray.log.read()
                if not ray.child.running:
                    await ray.ended()
                await self._pause("\n  ".join(["Ray, which said:", *_last_words("\n".join(said))]))
            yield ray


@dataclass
class _RayProcess:
    child: Child
    log: LogReader

    async def ended(self) -> NoReturn:
        end = await self.child.exited()
        raise PdserveError("\n  ".join([f"Ray {end}. It said:", *_last_words(end.tail)]))


def _last_words(output: str) -> list[str]:
    """Without a traceback's frames, and with its error whole."""
    lines = (logs.plain(line) for line in output.splitlines())
    return [line[:1000] for line in lines if line[:1].strip() and "Traceback" not in line][-8:]


@contextlib.asynccontextmanager
async def _kept(*args: str) -> AsyncIterator[_RayProcess]:
    spec = ProcessSpec("ray", "ray", python_module("pdserve.cluster.node", *args), _ENV)
    with tempfile.TemporaryDirectory(prefix="pdserve-") as scratch:
        log = Path(scratch) / "log"
        child = await Child.spawn(spec, log)
        try:
            yield _RayProcess(child, LogReader(log, back=None))
        finally:
            await child.close()
