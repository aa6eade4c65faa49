"""The first warm-up request, which learns how the server wants to be asked."""

import dataclasses
import secrets
from dataclasses import dataclass

import uvloop

from pdserve.bench import target
from pdserve.bench.client.connection import ConnectionPool
from pdserve.bench.client.endpoint import OPTIONAL, Api, Endpoint
from pdserve.bench.client.messages import LoadJob
from pdserve.bench.client.record import Failure
from pdserve.bench.client.reply import StreamedReply
from pdserve.bench.workload.prompts import Prompts
from pdserve.bench.workload.spec import Turn
from pdserve.errors import PdserveError

_TURN = Turn(0, 16, 4, (("greeting", 16),))
_REFUSED = (400, 404, 405, 422, 501)
_MOST_OVERHEAD = 2048


@dataclass(frozen=True)
class Handshake:
    endpoint: Endpoint
    overhead: int = 0  # tokens that it adds to a prompt
    counts: bool = False  # it reports how many tokens it made
    notes: tuple[str, ...] = ()


def negotiate(job: LoadJob, apis: list[Api]) -> Handshake:
    """Tries each API in turn. Raises if the server would refuse every request of the run."""
    refusals = []
    for api in apis:
        endpoint, notes = dataclasses.replace(job.endpoint, api=api), []
        while (reply := uvloop.run(_ask(job, endpoint))).error in _REFUSED:
            if not (mended := _without_what_it_refuses(endpoint, reply.message)):
                break
            dropped = endpoint.fields.keys() - mended.fields.keys()
            notes += [f"the server refuses `{name}`, so it was left out." for name in dropped]
            endpoint = mended
        said = f"{endpoint.url} answered HTTP {reply.error}: {endpoint.masked(reply.message)}"
        if reply.error == Failure.CONNECT:
            raise target.unreachable(endpoint, reply.message)
        if reply.error in (401, 403):
            raise PdserveError(f"{said}\n  {target.KEY_FIX}")
        if reply.error not in _REFUSED:  # any other failure is the run's to count
            overhead = (reply.usage.prompt_tokens or 0) - _TURN.input_len
            overhead *= 0 < overhead <= _MOST_OVERHEAD
            counts = bool(reply.usage.completion_tokens)
            return Handshake(endpoint, overhead, counts, tuple(notes))
        refusals.append((reply.error in (404, 405), said))
    raise PdserveError(f"{min(refusals)[1]}\n  Check --url, --model and --api.")


def _without_what_it_refuses(endpoint: Endpoint, said: str) -> Endpoint | None:
    if named := [name for name in OPTIONAL if name in said and name in endpoint.fields]:
        fields = {name: value for name, value in endpoint.fields.items() if name not in named}
        return dataclasses.replace(endpoint, fields=fields)
    if "max_completion_tokens" in said and endpoint.limit_field == "max_tokens":
        return dataclasses.replace(endpoint, limit_field="max_completion_tokens")
    return None


async def _ask(job: LoadJob, endpoint: Endpoint) -> StreamedReply:
    prompts = Prompts(job.words, seed=0, salt=secrets.token_hex(8))
    pool = ConnectionPool(endpoint, job.timeout)
    try:
        said = prompts.messages(_TURN, 0, opening=True)
        return await pool.ask(endpoint.request(said, _TURN.output_len))
    finally:
        pool.close()
