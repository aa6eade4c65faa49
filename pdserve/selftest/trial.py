"""Runs the cases one after another. Whatever one of them does, the next is still tried."""

import asyncio
import contextlib
import functools
import time
from collections.abc import Callable, Sequence

from pdserve.deployment import Deployment, serve
from pdserve.errors import PdserveError
from pdserve.host import http
from pdserve.selftest import chat, checks, host_checks, leftovers, text
from pdserve.selftest.cases import CHUNKS, Case
from pdserve.selftest.checks import SkipError
from pdserve.selftest.report import HOST, Outcome, Report, Result, deployment_name


class Trial:
    """The last of the report's cases is the direct worker, which judges the text of the others."""

    def __init__(
        self, report: Report, context: int | None, listener: Callable[[Result | Case], object]
    ) -> None:
        """`context` is the most tokens that the model takes. The listener hears of each case as it
        begins, and of each result.
        """
        self._report = report
        self._listener = listener
        self._samples: dict[str, list[text.Sample]] = {}
        wanted = 3 * CHUNKS[report.cases[0].topology.device] - 100
        self._long = min(wanted, (context or 2 * wanted) - 4 * text.TOKENS)

    def run(self) -> None:
        *split, direct = self._report.cases
        host, topology = self._report.host, direct.topology
        self._check(None, "compiler", lambda: host_checks.compiler(host, topology))
        self._check(None, "mixed cards", lambda: host_checks.mixed_cards(host, topology))
        for case in split:
            self._life(case, self._exercise)
        judged = [case for case in split if self._samples.get(case.name)]
        if judged and not self._life(direct, functools.partial(self._judge, judged)):
            for case in judged:
                self._record(case, "text", "skipped", "the direct worker did not start")
        self._report.complete = True

    def _life(self, case: Case, work: Callable[[Case, Deployment, leftovers.Census], None]) -> bool:
        """False if it did not start."""
        if case.obstacle:
            self._record(case, "start", "skipped", case.obstacle)
            return False
        self._listener(case)
        census, cards = leftovers.Census(), set[int]()
        deployment = serve(case.topology, name=deployment_name(case), reset=True)

        def start() -> str:
            status = stack.enter_context(deployment).status()
            cards.update(card for worker in status.workers for card in worker.gpu_ids)
            self._report.statuses[case.name] = status
            shared = ", on shared GPUs" * case.topology.share_gpus
            return f"{checks.proved(status) if status.pairs else 'it answers'}{shared}"

        def stop() -> str:
            census.take()
            stack.close()
            return census.check()

        with contextlib.ExitStack() as stack:
            if started := self._check(case, "start", start):
                census.take()
                work(case, deployment, census)
                self._check(case, "processes ended", stop)
        self._check(case, "GPU memory freed", functools.partial(self._gpu_memory, case, cards))
        return started

    def _exercise(self, case: Case, deployment: Deployment, census: leftovers.Census) -> None:
        def ask(count: int, length: int = 0) -> str:
            checks.await_ready(deployment)
            asked = text.prompts(count, length)
            made = asyncio.run(text.generate(deployment.router_url, asked))
            self._samples.setdefault(case.name, []).extend(made)
            return f"{count} x {len(asked[0])} tokens in, {text.TOKENS} out, through the router"

        def then_ask(action: Callable[..., str], *args: str) -> str:
            found = action(deployment, *args)
            ask(2)
            return found

        pools = checks.kv_pools(self._report.statuses[case.name])
        steps: dict[str, Callable[[], str]] = {
            "sampled chat": lambda: chat.sampled(deployment, self._long),  # while all is cold
            "transport": lambda: checks.transport(deployment),
            "KV bandwidth": lambda: checks.bandwidth(deployment),
            "open files": lambda: checks.open_files(deployment),
            "requests": lambda: ask(4),
            "long prompt": lambda: ask(1, self._long),
            "killed prefill": lambda: then_ask(checks.heal, "prefill"),
            "killed decode": lambda: then_ask(checks.heal, "decode"),
            "KV pools": lambda: checks.full_pools(deployment, pools),
            "role switch": lambda: then_ask(checks.switch_role),
        }
        for name, step in steps.items():
            self._check(case, name, step)
            census.take()

    def _judge(
        self, cases: Sequence[Case], direct: Case, deployment: Deployment, _: object
    ) -> None:
        def judge(case: Case) -> str:
            url, tolerance = deployment.status().workers[0].url, direct.topology.health.tolerance
            return asyncio.run(text.judge(url, self._samples[case.name], tolerance))

        for case in cases:
            self._check(case, "text", functools.partial(judge, case))

    def _gpu_memory(self, case: Case, cards: set[int]) -> str:
        if case.topology.device != "cuda" or case.topology.engine == "simulated":
            raise SkipError("no GPU was used")
        # A start that failed may have touched any card that was free.
        cards = cards or {gpu.id for gpu in self._report.host.gpus if not gpu.busy}
        if not all(gpu.memory_bytes for gpu in self._report.host.gpus if gpu.id in cards):
            raise SkipError("the driver does not report it")
        return leftovers.gpu_memory(self._report.host, cards)

    def _check(self, case: Case | None, name: str, check: Callable[[], str]) -> bool:
        """With no case, it is the host's."""
        began = time.monotonic()
        outcome: Outcome
        try:
            outcome, detail = "passed", check()
        except SkipError as reason:
            outcome, detail = "skipped", str(reason)
        except (PdserveError, OSError, *http.FAILURES) as error:
            outcome, detail = "failed", http.describe(error)
        self._record(case, name, outcome, detail, time.monotonic() - began)
        return outcome == "passed"

    def _record(
        self, case: Case | None, name: str, outcome: Outcome, detail: str, seconds: float = 0
    ) -> None:
        result = Result(case.name if case else HOST, name, outcome, detail, round(seconds, 1))
        self._report.results.append(result)
        if case and outcome == "failed":
            self._report.keep_logs(case)
        self._listener(result)
