"""Whether a prefill's KV cache fits a decode's, beyond what the topology's rules compare."""

from collections.abc import Iterator

from pdserve.diagnosis.catalogue import finding
from pdserve.findings import Finding, Severity
from pdserve.preflight.subject import Launch
from pdserve.preflight.workers import Worker
from pdserve.topology.model import Role


def check(launch: Launch, team: list[Worker]) -> Iterator[Finding]:
    by_role = {worker.role: worker for worker in team}
    prefill, decode = by_role.get(Role.PREFILL), by_role.get(Role.DECODE)
    if not (prefill and decode):
        return
    ours, theirs = prefill.attention_tp, decode.attention_tp
    sizes = f"prefill has an attention TP of {ours}, and decode of {theirs}"
    if ours % theirs and theirs % ours:
        yield finding("tp-ratio", sizes)
    elif ours != theirs and launch.backend == "nixl":
        yield finding("unequal-tp-nixl", sizes)
    backends = [worker.flag("--attention-backend") or "the default" for worker in (prefill, decode)]
    if backends[0] != backends[1] and prefill.flag("--page-size") is None:
        yield finding(
            "page-size-mismatch",
            f"They may: with no --page-size, each takes that of its attention backend, "
            f"{backends[0]} for prefill and {backends[1]} for decode",
            severity=Severity.WARNING,
        )
