"""Takes the Batch API's jobs through their states. `background.py` does the work, as a child."""

import asyncio
import contextlib
import json
import os
import shutil
import signal
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any, NoReturn, Protocol

from pdserve.batch.record_store import Record, RecordStore
from pdserve.process.spec import inheritable, python_module

FINAL = ("completed", "failed", "expired", "cancelled")

_TICK = 0.5
_LIVES = 3  # of a child that dies without a word


class BatchTarget(Protocol):
    """The deployment that batches run on. It is read afresh twice a second while one does."""

    @property
    def url(self) -> str:
        """The router's."""

    @property
    def metrics_url(self) -> str:
        """A page whose count of requests shows when others need the workers."""

    @property
    def probe_interval(self) -> float:
        """Seconds between the supervisor's own requests to the router, for each model."""

    @property
    def api_key(self) -> str | None: ...

    def models(self) -> list[str]:
        """Those served now."""

    def worker_urls(self, model: str) -> list[str]:
        """The workers that take its traffic."""

    def weights(self, model: str) -> list[str]:
        """What its running workers have loaded, or are loading."""

    @property
    def withheld(self) -> Collection[str]:
        """Variables that children do not inherit."""


@dataclass
class ActiveJob:
    """A batch that has not ended."""

    record: Record
    private: Record  # the ids that its result files will have
    saving: asyncio.Lock = field(default_factory=asyncio.Lock)

    @property
    def stop(self) -> str | None:
        if self.record["cancelling_at"]:
            return "cancelled"
        late = time.time() >= self.record["expires_at"] and not self.record["finalizing_at"]
        return "expired" if late else None


class JobScheduler:
    def __init__(self, batches: RecordStore, home: str, target: BatchTarget) -> None:
        self.live: dict[str, ActiveJob] = {}  # oldest first
        self._batches = batches
        self._home = home
        self._target = target
        self._one_check = asyncio.Lock()

    async def enter(self, job: ActiveJob, status: str, **changes: object) -> None:
        """Nobody sees a state before it is on disk."""
        async with job.saving:
            if job.record["status"] in FINAL:
                return
            if job.record["status"] != "cancelling" or status in FINAL:
                changes |= {"status": status, f"{status}_at": int(time.time())}
            await asyncio.to_thread(self._batches.put, job.record | changes, **job.private)
            job.record |= changes

    async def run_job(self, job: ActiveJob) -> None:
        """Never raises, since it runs in the supervisor."""
        id_ = job.record["id"]
        try:
            await self._see_through(job)
            await asyncio.to_thread(self._tidy, id_)
        except Exception as error:
            # Most often a full disk, so its chunks and its stored record stay as they are.
            message = (
                f"{str(error) or type(error).__name__}. The deployment's next start resumes it."
            )
            said = {"code": "server_error", "message": message}
            errors = {"object": "list", "data": [said]}
            job.record |= {"status": "failed", "failed_at": int(time.time()), "errors": errors}
        else:
            del self.live[id_]

    def _tidy(self, id_: str) -> None:
        self._batches.content(id_).unlink(missing_ok=True)
        shutil.rmtree(self._batches.folder(id_) / "output.chunks", ignore_errors=True)

    async def _see_through(self, job: ActiveJob) -> None:
        if not job.record["request_counts"]["total"]:
            while not self._target.models() and not job.stop:
                await asyncio.sleep(_TICK)
            async with self._one_check:
                checked = await self._child(job, "check")
            if "errors" in checked:
                return await self.enter(job, "failed", **checked)
            await self.enter(job, "in_progress", **checked)
        while not job.stop and self._next() is not job:
            await asyncio.sleep(_TICK)
        outcome = await self._child(job, "run")
        status = outcome.pop("status")
        return await self.enter(job, "cancelled" if job.stop == "cancelled" else status, **outcome)

    def _next(self) -> ActiveJob:
        """One runs at a time: a second would be the first's interactive traffic."""
        return next(job for job in self.live.values() if job.record["status"] not in FINAL)

    async def _child(self, job: ActiveJob, verb: str) -> Record:
        said = ""
        for _ in range(_LIVES):
            process = await asyncio.create_subprocess_exec(
                *python_module("pdserve.batch.background", verb, self._home, job.record["id"]),
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                stderr=asyncio.subprocess.STDOUT,
                env=inheritable(self._target.withheld),
                start_new_session=True,  # Ctrl-C is for the supervisor, which then ends this
            )
            assert process.stdin
            assert process.stdout
            briefing = asyncio.create_task(self._brief(job, process.stdin.write))
            try:
                async for line in process.stdout:
                    if not line.startswith(b'{"news"'):
                        said = line.decode(errors="replace").strip() or said
                    elif (outcome := await self._hear(job, **json.loads(line))) is not None:
                        return outcome
            finally:
                briefing.cancel()
                process.stdin.close()
                if process.returncode is None:
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(
                            process.pid, signal.SIGKILL
                        )  # `kill()` would race the loop to reap it
                await process.communicate()
        raise RuntimeError(said or f"its process was killed {_LIVES} times")

    async def _hear(self, job: ActiveJob, news: str, data: Record) -> Record | None:
        if news == "progress":
            job.record["request_counts"] = data
        elif news == "finalizing" and not job.stop:
            await self.enter(job, "finalizing")
        return data if news == "outcome" else None

    async def _brief(self, job: ActiveJob, write: Callable[[bytes], object]) -> NoReturn:
        """By a pipe, which keeps the key out of `ps`, and ends the child if this process dies."""
        target = self._target
        last: dict[str, Any] = {}
        while True:
            brief = {
                "url": target.url,
                "api_key": target.api_key,
                "metrics_url": target.metrics_url,
                "probe_interval": target.probe_interval,
                "workers": {model: list(target.worker_urls(model)) for model in target.models()},
                "weights": {model: target.weights(model) for model in target.models()},
                "stop": job.stop,
            }
            if brief != last:
                write(json.dumps(last := brief).encode() + b"\n")
            await asyncio.sleep(_TICK)
