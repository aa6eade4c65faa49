"""What an operator does while faults strike: changes and Batch API jobs, one after another."""

import asyncio
import collections
import contextlib
import itertools
import json
import time
from pathlib import Path

import openai
from arrangements import split
from load import simulated_answer

import pdserve

_ROWS, _TOKENS = 100, 16


def _insist(ask, *args, **keys):
    """The admin API is away while its supervisor is."""
    deadline = time.monotonic() + 120
    while True:
        try:
            return ask(*args, **keys)
        except openai.APIConnectionError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.2)


class Chores:
    def __init__(self, up, rng, *, restarts=False):
        self.done = collections.Counter()
        self.troubles = []
        self.bad_rows = 0
        self.in_batch = False
        self._up, self._over = up, False
        self._changes = [
            ("scale", lambda: up.admin("scale", prefill=2, decode=3)),
            ("role switch", lambda: up.admin("scale", prefill=3, decode=2)),
            ("apply", lambda: up.apply(**split(2, 2), env={"TURN": str(self.done["apply"])})),
            ("rollback", self._fail_a_change),
        ]
        if restarts:
            for name in ("gateway", "router", "supervisor"):
                self._changes.append((f"restart {name}", lambda n=name: up.admin("restart", n)))
        self._first = rng.randrange(len(self._changes))

    @contextlib.asynccontextmanager
    async def going_on(self):
        """Leaving waits for those under way."""
        status = await self._up.status()
        async with asyncio.TaskGroup() as group:
            group.create_task(self._change())
            group.create_task(asyncio.to_thread(self._batches, status))
            try:
                yield
            finally:
                self._over = True

    async def _fail_a_change(self):
        try:
            await self._up.apply(args="--sim-fault crash")
        except pdserve.ChangeError:
            return
        self.troubles.append("workers that crash were accepted")

    async def _change(self):
        for name, change in itertools.islice(itertools.cycle(self._changes), self._first, None):
            if self._over:
                return
            try:
                await change()
                self.done[name] += 1
            except pdserve.PdserveError as error:
                self.troubles.append(f"\n  {name}: {str(error).splitlines()[0]}")
                await asyncio.sleep(1)

    def _batches(self, status):
        token = Path(status.admin_token_file).read_text()
        with openai.OpenAI(base_url=f"{status.admin_url}/v1", api_key=token, max_retries=0) as api:
            while not self._over:
                self._batch(api, [f"{time.time_ns()} {number}" for number in range(_ROWS)])
                self.done["batch"] += 1

    def _batch(self, api, prompts):
        url, body = "/v1/completions", {"model": "m", "max_tokens": _TOKENS}
        rows = (
            {"custom_id": p, "method": "POST", "url": url, "body": body | {"prompt": p}}
            for p in prompts
        )
        data = "\n".join(map(json.dumps, rows)).encode()
        file = _insist(api.files.create, file=("rows.jsonl", data), purpose="batch")
        job = _insist(
            api.batches.create, input_file_id=file.id, endpoint=url, completion_window="24h"
        )
        self.in_batch, deadline = True, time.monotonic() + 300
        while job.status in ("validating", "in_progress", "finalizing"):
            if time.monotonic() > deadline:
                break
            time.sleep(0.5)
            job = _insist(api.batches.retrieve, job.id)
        self.in_batch = False
        if job.status != "completed":
            self.troubles.append(f"\n  a batch is {job.status}: {job.errors}")
        output = job.output_file_id and _insist(api.files.content, job.output_file_id).text
        got = collections.Counter(
            (row["custom_id"], row["response"]["body"]["choices"][0]["text"])
            for row in map(json.loads, (output or "").splitlines())
        )
        wanted = collections.Counter((p, simulated_answer(p, _TOKENS)) for p in prompts)
        self.bad_rows += len({id_ for id_, _ in (got - wanted) + (wanted - got)})
