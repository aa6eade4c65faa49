"""Puts workloads on one server: warms it up once, and then runs each from a cold prefix cache."""

import dataclasses
import secrets
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from pdserve.bench import calibration, load_processes, metrics
from pdserve.bench.client.endpoint import OPTIONAL, Api
from pdserve.bench.client.messages import LoadJob
from pdserve.bench.gpu_use import GpuUse
from pdserve.bench.handshake import Handshake, negotiate
from pdserve.bench.report.progress import BenchProgress
from pdserve.bench.tally import Tally
from pdserve.bench.target import Target
from pdserve.bench.workload.sessions import sessions
from pdserve.bench.workload.spec import Workload
from pdserve.bench.workload.tokenizer import Tokenizer
from pdserve.bench.workload.words import WORDS

_THIS_HOST = ("localhost", "127.0.0.1", "::1", "0.0.0.0")


@dataclass(frozen=True, kw_only=True)
class Method:
    """How a workload is sent and judged."""

    slo: Mapping[str, float] = field(default_factory=dict)
    api: Api | None = None
    extra_body: Mapping[str, Any] = field(default_factory=dict)
    tokenizer: Tokenizer | None = None
    warmup: int | None = None  # None: one request, and two more for each further worker
    timeout: float = 600
    processes: int | None = None
    salt: str | None = None


@dataclass(frozen=True)
class Run:
    summary: metrics.Summary
    tally: Tally
    gpu_timelines: dict[str, list[tuple[float, float]]]


class LoadRunner:
    def __init__(
        self, target: Target, workload: Workload, method: Method, progress: BenchProgress
    ) -> None:
        self.target, self._method, self._progress = target, method, progress
        opening = next(sessions(workload)).turns
        self._made_up = not opening[0].messages and len(opening) == 1
        talks = len(opening) > 1 or bool(opening[0].messages)
        apis: list[Api] = ["chat", "completions"] if talks else ["completions", "chat"]
        if chosen := method.api or target.api:
            apis = [chosen]
        fields = {k: v for k, v in (OPTIONAL | dict(method.extra_body)).items() if v is not None}
        job = LoadJob(
            endpoint=dataclasses.replace(target.endpoint, api=apis[0], fields=fields),
            workload=workload,
            salt="",
            words=(method.tokenizer and method.tokenizer.words()) or WORDS,
            timeout=method.timeout,
        )
        warmup = max(1, 2 * len(target.workers) - 1) if method.warmup is None else method.warmup
        handshake = negotiate(job, apis) if warmup else Handshake(job.endpoint)
        self._notes = list(handshake.notes)
        if not (method.tokenizer or target.simulated):
            self._notes.append(
                "no tokenizer was found, so prompts are sized at a token a word, and a trace's "
                "text at four bytes a token. Give --tokenizer for exact lengths."
            )
        self.job = dataclasses.replace(
            job,
            endpoint=handshake.endpoint,
            overhead=handshake.overhead,
            tokenizer=method.tokenizer.path if method.tokenizer and not handshake.counts else None,
        )
        if warmup > 1:
            self.warm_up(warmup - 1, workload.concurrency or max(8, len(target.workers)))

    def warm_up(self, requests: int, concurrency: int) -> Tally:
        workload = dataclasses.replace(
            self.job.workload, requests=requests, concurrency=concurrency, rate=None, duration=None
        )
        job = dataclasses.replace(self.job, workload=workload, salt=secrets.token_hex(8))
        with self._progress.showing("warm-up", workload) as show:
            tally = load_processes.run(
                job, load_processes.processes_for(workload, self._method.processes), show
            )
        if tally.interrupted:
            raise KeyboardInterrupt
        return tally

    def run(
        self, workload: Workload, label: str, watch: load_processes.Watch = lambda _: False
    ) -> Run:
        target, method = self.target, self._method
        salt = method.salt or secrets.token_hex(8)
        job = dataclasses.replace(self.job, workload=workload, salt=salt)
        processes = load_processes.processes_for(workload, method.processes)
        with GpuUse(self._gpu_ids()) as gpus, self._progress.showing(label, workload) as show:

            def look(tally: Tally) -> object:
                show(tally)
                gpus.sample(time.monotonic() - tally.origin)
                return watch(tally)

            tally = load_processes.run(job, processes, look)
        summary = metrics.summarize(tally, method.slo, target.gpus)
        doubts = metrics.doubts(summary, tally.records(), exact_input=self._made_up)
        summary |= {"gpu_use": gpus.summary(), "salt": salt, "warnings": self._notes + doubts}
        calibration.keep(target, summary)
        return Run(summary, tally, gpus.timelines())

    def _gpu_ids(self) -> list[int] | None:
        if status := self.target.status:
            return (
                self.target.gpu_ids if status.device == "cuda" and not self.target.simulated else []
            )
        return None if self.target.endpoint.host in _THIS_HOST else []
