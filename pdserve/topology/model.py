"""A validated topology."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Literal

Backend = Literal["auto", "nixl", "mooncake"]
Device = Literal["cuda", "cpu"]
Engine = Literal["sglang", "simulated"]
Launcher = Literal["exec", "fork"]
RouterImplementation = Literal["sglang-router", "smg"]
Environment = tuple[tuple[str, str], ...]

LOOPBACK = "127.0.0.1"
DEFAULT_GPU_BUDGET = 8
DEFAULT_PORT_BASES = {"prefill": 30000, "decode": 31000, "direct": 32000, "bootstrap": 8998}


class Role(StrEnum):
    PREFILL = "prefill"
    DECODE = "decode"
    DIRECT = "direct"


def http_url(host: str, port: int) -> str:
    """The URL at which a client on this machine reaches a server bound to `host`."""
    host = {"0.0.0.0": LOOPBACK, "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


@dataclass(frozen=True)
class WorkerSpec:
    """One engine process and the GPUs that it holds."""

    role: Role
    ordinal: int
    gpu_ids: tuple[int, ...]
    host: str
    port: int
    bootstrap_port: int | None = None

    @property
    def worker_id(self) -> str:
        return f"{self.role}-{self.ordinal}"

    @property
    def url(self) -> str:
        return http_url(self.host, self.port)

    @property
    def gpu_id(self) -> int:
        return self.gpu_ids[0]

    @property
    def tp_size(self) -> int:
        return len(self.gpu_ids)


@dataclass(frozen=True)
class Timeouts:
    """Seconds. `schema.TimeoutsSection` describes each."""

    stall: float = 300
    cpu_only: float = 1800
    proof: float = 60
    drain: float = 30


@dataclass(frozen=True)
class Health:
    """How a serving deployment is watched. `schema.HealthSection` describes each."""

    interval: float = 10
    hang: float = 12
    tolerance: float = 1.0
    max_restarts: int = 5
    stable: float = 120


@dataclass(frozen=True, kw_only=True)
class SingleNodeTopology:
    """One model on one host. `build_single_node_topology` and `load_topology` make these."""

    model_path: str
    model_name: str
    revision: str | None
    prefill_workers: tuple[WorkerSpec, ...]
    decode_workers: tuple[WorkerSpec, ...]
    direct_workers: tuple[WorkerSpec, ...]
    transfer_backend: Backend
    force_rdma: bool
    ib_device: str | None
    trust_remote_code: bool
    extra_server_args: tuple[str, ...]
    prefill_extra_server_args: tuple[str, ...]
    decode_extra_server_args: tuple[str, ...]
    direct_extra_server_args: tuple[str, ...]
    # Environments hold tokens, so they stay out of the repr.
    env: Environment = field(repr=False)
    prefill_env: Environment = field(repr=False)
    decode_env: Environment = field(repr=False)
    direct_env: Environment = field(repr=False)
    device: Device
    engine: Engine
    launcher: Launcher
    spare: bool
    total_gpu_budget: int
    router_host: str
    router_port: int
    router_implementation: RouterImplementation
    router_args: tuple[str, ...]
    timeouts: Timeouts
    health: Health

    @property
    def workers(self) -> tuple[WorkerSpec, ...]:
        return self.prefill_workers + self.decode_workers + self.direct_workers

    @property
    def router_url(self) -> str:
        return http_url(self.router_host, self.router_port)

    @property
    def route_workers(self) -> tuple[WorkerSpec, ...]:
        """The decode workers, else the direct ones. The router itself is given every worker."""
        return self.decode_workers or self.direct_workers

    def route_index(self, worker_id: str) -> int:
        """A worker's position in `route_workers`; `KeyError` if it is not there."""
        return {worker.worker_id: i for i, worker in enumerate(self.route_workers)}[worker_id]

    def args_for(self, role: Role) -> tuple[str, ...]:
        """The shared extra arguments, then the role's own, which therefore win."""
        own: tuple[str, ...] = getattr(self, f"{role}_extra_server_args")
        return self.extra_server_args + own

    def env_for(self, role: Role) -> dict[str, str]:
        return dict(self.env + getattr(self, f"{role}_env"))
