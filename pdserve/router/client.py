"""A router's HTTP API."""

from dataclasses import dataclass, field
from typing import Any

import aiohttp

from pdserve.host import http
from pdserve.topology.model import Role

_WORKER_TYPES = {Role.DIRECT: "regular"}  # the others go by their own names


@dataclass(frozen=True)
class Member:
    """A worker, as a router needs to know it."""

    url: str
    role: Role
    bootstrap_port: int | None


@dataclass(frozen=True)
class Entry:
    """A line of the router's own list."""

    id: str
    url: str
    bootstrap_port: int | None
    takes_traffic: bool
    leaving: bool


@dataclass(frozen=True)
class RouterClient:
    """`add` and `remove` only queue the change. `entries` shows when it has happened."""

    session: aiohttp.ClientSession
    url: str
    key: str = field(repr=False)
    api_key: str | None = field(default=None, repr=False)  # for inference

    async def _manage(self, method: str, path: str = "", body: object = None) -> Any:
        headers = {"Authorization": f"Bearer {self.key}"}
        url = f"{self.url}/workers{path}"
        async with self.session.request(method, url, json=body, headers=headers) as response:
            await http.check(response)
            return await response.json()

    async def entries(self) -> list[Entry]:
        return [
            Entry(
                id=worker["id"],
                url=worker["url"],
                bootstrap_port=worker.get("bootstrap_port"),
                takes_traffic=worker["is_healthy"],
                leaving=worker.get("status") == "draining",
            )
            for worker in (await self._manage("GET"))["workers"]
        ]

    async def add(self, member: Member) -> None:
        kind = _WORKER_TYPES.get(member.role, member.role.value)
        body: dict[str, object] = {"url": member.url, "worker_type": kind}
        # By default smg keeps a removed worker for 5 s. It counts it meanwhile when it divides
        # requests between direct and PD workers, and answers 503 for that share.
        body["health"] = {"drain_settle_secs": 0}
        if member.bootstrap_port:
            body["bootstrap_port"] = member.bootstrap_port
        await self._manage("POST", body=body)

    async def remove(self, entry: Entry) -> None:
        await self._manage("DELETE", f"/{entry.id}")

    async def complete(self, model: str, prompt: str, count: int, *, gateway: bool = False) -> int:
        """Send a request as a client would. Returns how many tokens came back."""
        body = {"model": model, "prompt": prompt, "max_tokens": count, "ignore_eos": True}
        headers = {"Authorization": f"Bearer {self.api_key}"} if self.api_key else {}
        headers |= {"x-pdserve-probe": self.key} if gateway else {}
        url = self.url + "/v1/completions"
        async with self.session.post(url, json=body, headers=headers) as response:
            await http.check(response)
            return int((await response.json())["usage"]["completion_tokens"])
