"""What the KV cache really travels over, from what the backends log. Pure."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from pdserve.engine.install import Backend
from pdserve.engine.logs import plain

Transport = Literal["rdma", "nvlink", "shm", "tcp", "unknown"]

# Mooncake installs one transport as it starts, and has no other to fall back on.
_MOONCAKE_LINES: dict[str, Transport] = {
    "installTransport, type=rdma": "rdma",
    "installTransport, type=efa": "rdma",
    "installTransport, type=barex": "rdma",
    "EFA transport installed successfully": "rdma",
    "Using RDMA transport (RoCE/iWARP)": "rdma",  # builds with NVLink; for InfiniBand too
    "Using Intra-Node NVLink transport": "nvlink",
    "Using NVLink transport": "nvlink",
    "using SHM transport only": "shm",
    "TcpTransport: listen on port": "tcp",
}
_MOONCAKE = re.compile(rf"\.cpp:[0-9]+\] .*?({'|'.join(map(re.escape, _MOONCAKE_LINES))})")
_MOONCAKE_DEVICE = re.compile(r"\.cpp:[0-9]+\] RDMA device: ([\w.-]{1,64}), LID")

# UCX prints a table when it first picks a protocol for an operation, and each row names its writer.
# It pads a pid of under five digits, as a container has.
_UCX_ROW = re.compile(r"(\[[^][]{1,80}:[0-9]+ *:[^][]{1,32}\]) +\|(.*)\|")
_UCX_WRITE = re.compile(r"remote memory write by ucp_put.* from ([a-z]+).* to ([a-z]+)")
_UCX_LANE = re.compile(r"\b([a-z][a-z0-9_]{1,31})/([\w.:-]{1,64})")
_UCX_TRANSPORTS: dict[str, Transport] = {
    **dict.fromkeys(("rc_mlx5", "dc_mlx5", "ud_mlx5", "gga_mlx5"), "rdma"),
    **dict.fromkeys(("rc_verbs", "ud_verbs", "srd"), "rdma"),
    **dict.fromkeys(("cma", "knem", "xpmem", "posix", "sysv"), "shm"),
    "cuda_ipc": "nvlink",
    "tcp": "tcp",
}
_UCX_STAGING = ("cuda_copy", "gdr_copy")  # between a GPU and its own host's memory
_KEPT = 64


@dataclass(frozen=True)
class Verdict:
    transport: Transport
    evidence: str


def log_env(backend: Backend) -> dict[str, str]:
    """What makes the backend name its transport. It adds a few lines for each start."""
    if backend == "nixl":
        # UCX_LOG_LEVEL=info would mislead: it lists TCP lanes where writes go by shared memory.
        return {"UCX_PROTO_INFO": "*remote memory write*"}
    return {"MC_LOG_LEVEL": "INFO"}  # its default, but a quieter one may be inherited


@dataclass
class Clues:
    """What one life of one worker has said of its transport, in bounded memory."""

    installed: dict[Transport, str] = field(default_factory=dict)  # by Mooncake, with its words
    devices: set[str] = field(default_factory=set)  # that Mooncake opened
    lanes: dict[str, dict[Transport, set[str]]] = field(default_factory=dict)  # UCX's, by memory

    def __post_init__(self) -> None:
        self._tables: dict[str, str | None] = {}  # by writer: the memory, once it is known

    def hear(self, line: str) -> None:
        if ".cpp:" in line:
            line = line[-1000:]
            if found := _MOONCAKE.search(line):
                self.installed[_MOONCAKE_LINES[found[1]]] = found[1]
            elif (found := _MOONCAKE_DEVICE.search(line)) and len(self.devices) < _KEPT:
                self.devices.add(found[1])
        elif "]  " in line and (row := _UCX_ROW.search(plain(line[-1000:]))):
            self._hear_row(row[1], [cell.strip() for cell in row[2].split("|")])

    def _hear_row(self, writer: str, cells: list[str]) -> None:
        if " cfg#" in cells[0]:
            self._tables.pop(writer, None)
            if " self cfg#" not in f" {cells[0]}":  # NIXL first connects to itself
                self._tables[writer] = None
            if len(self._tables) > _KEPT:
                del self._tables[next(iter(self._tables))]
        if writer not in self._tables:
            return
        if write := _UCX_WRITE.match(cells[-1]):  # older UCX has it beside the title, not below
            # KV goes between like memories. On a GPU, small records go from host to host too.
            like = write[1] == write[2] and write[1] in ("cuda", "host")
            self._tables[writer] = write[1] if like else None
        elif cells[0].endswith("..inf") and (memory := self._tables.pop(writer)):
            # The last row is for the largest messages, which carry nearly all the bytes.
            for name, device in _UCX_LANE.findall(cells[-1]):
                if name not in _UCX_STAGING:
                    kind = _UCX_TRANSPORTS.get(name, "unknown")
                    lanes = self.lanes.setdefault(memory, {}).setdefault(kind, set())
                    if len(lanes) < _KEPT:
                        lanes.add(f"{name}/{device}")


def judge(
    backend: Backend, device: str, prefill: Clues, decode: Clues, moved: Mapping[str, int] | None
) -> Verdict:
    """Call it once a probe has crossed the pair and both logs have been read to their ends.

    `moved` is how far each RDMA device's count of bytes rose across the probe. That may be
    anyone's traffic, and traffic within one device may not be counted, so it decides nothing.
    """
    verdict = _by_ucx(prefill, device) if backend == "nixl" else _by_mooncake(prefill, decode)
    sent = {name: count for name, count in (moved or {}).items() if count > 0}
    if not sent or verdict.transport not in ("rdma", "unknown"):
        return verdict
    traffic = f"{_some(set(sent))} sent {sum(sent.values()):,} bytes during the probe"
    doubt = ", which may be another's" if verdict.transport == "unknown" else ""
    return Verdict(verdict.transport, f"{verdict.evidence}; {traffic}{doubt}")


def _by_mooncake(prefill: Clues, decode: Clues) -> Verdict:
    """The sender uses the transport of the receiver's segment, and fails if it lacks it."""
    said = [clues.installed for clues in (prefill, decode) if clues.installed]
    if not said:
        return Verdict("unknown", "Mooncake logged no transport; see MC_LOG_LEVEL and MC_LOG_DIR")
    common = set(said[0]) & set(said[-1])
    if len(common) != 1:
        ours, theirs = (" and ".join(sorted(c.installed)) or "nothing" for c in (prefill, decode))
        return Verdict("unknown", f"Mooncake set up {ours} on the prefill, {theirs} on the decode")
    kind = common.pop()
    who = "both workers" if len(said) == 2 else "the prefill" if prefill.installed else "the decode"
    devices = prefill.devices | decode.devices if kind == "rdma" else None
    opened = f" and opened {_some(devices)}" if devices else ""
    return Verdict(kind, f"Mooncake on {who} logged `{said[0][kind]}`{opened}")


def _by_ucx(prefill: Clues, device: str) -> Verdict:
    """The prefill writes. Its tables name no peer, so they count only if all of them agree."""
    memory = "cuda" if device == "cuda" else "host"
    kinds = prefill.lanes.get(memory, {})
    if not kinds:
        return Verdict("unknown", f"UCX logged no protocol for writes between {memory} memories")
    lanes = _some({min(each) for each in kinds.values()} if len(kinds) > 1 else kinds[min(kinds)])
    if len(kinds) > 1:
        return Verdict("unknown", f"UCX on the prefill writes by {lanes}, and does not say to whom")
    return Verdict(min(kinds), f"UCX on the prefill writes {memory} memory by {lanes}")


def _some(names: set[str]) -> str:
    more = f" and {len(names) - 4} more" if len(names) > 4 else ""
    return ", ".join(sorted(names)[:4]) + more
