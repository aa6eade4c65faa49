"""All that the next supervisor needs. It is written before the effects of each decision."""

from dataclasses import dataclass, field

import msgspec

from pdserve.allocation.allocation import Allocation
from pdserve.control import snapshot
from pdserve.control.snapshot import Snapshot
from pdserve.control.state import ControlState
from pdserve.errors import StartError
from pdserve.findings import Finding
from pdserve.process.double_buffer import DoubleBuffer
from pdserve.process.init_link import InitLink
from pdserve.supervisor.processes.records import ChildRecord

FORMAT = 1


@dataclass(frozen=True)
class _Versioned:
    format: int


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    format: int = FORMAT
    state: Snapshot
    allocation: bytes
    children: list[ChildRecord]
    admin_token: str = field(repr=False)
    findings: list[Finding] = field(default_factory=list)


def encode(checkpoint: Checkpoint) -> bytes:
    return msgspec.msgpack.encode(checkpoint)


def decode(stored: bytes) -> Checkpoint:
    if (found := msgspec.msgpack.decode(stored, type=_Versioned).format) != FORMAT:
        raise StartError(
            f"the running deployment's state has format {found}, and this release reads {FORMAT}\n"
            "  Install the release that started it, or run `pdserve down` and `pdserve up`."
        )
    return msgspec.msgpack.decode(stored, type=Checkpoint)


class Checkpoints:
    def __init__(self, init: InitLink) -> None:
        self.init = init
        self._buffer = DoubleBuffer(init, "checkpoint")
        self._allocation: tuple[Allocation | None, bytes] = (None, b"")
        self.inherited = decode(self._buffer.content) if self._buffer.content else None

    def write(
        self,
        state: ControlState,
        allocation: Allocation,
        children: list[ChildRecord],
        admin_token: str,
        findings: list[Finding],
    ) -> None:
        if allocation is not self._allocation[0]:
            self._allocation = allocation, allocation.to_bytes()
        checkpoint = Checkpoint(
            state=snapshot.take(state),
            allocation=self._allocation[1],
            children=children,
            admin_token=admin_token,
            findings=findings,
        )
        self._buffer.write(encode(checkpoint))
