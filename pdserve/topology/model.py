"""A validated topology."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Literal

Backend = Literal["auto", "nixl", "mooncake"]
Device = Literal["cuda", "cpu"]
Engine = Literal["sglang", "simulated"]
Launcher = Literal["exec", "fork"]
RouterImplementation = Literal["sglang-router", "smg"]
ExpertParallelism = int | Literal["auto"]
Environment = tuple[tuple[str, str], ...]

LOOPBACK = "127.0.0.1"
AUTO = "auto"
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
    prefix: str = ""  # among several models, its model's name and a slash
    # Unless the user chose them, `gpu_ids` are provisional: `up` places it on the real host.
    pinned: bool = field(default=False, compare=False)

    @property
    def worker_id(self) -> str:
        return f"{self.prefix}{self.role}-{self.ordinal}"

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
    reconcile: float = 60


@dataclass(frozen=True)
class Rebalance:
    """When workers change sides by themselves. `schema.RebalanceSection` describes each."""

    min_prefill: int = 1
    min_decode: int = 1
    window: float = 30
    cooldown: float = 60


@dataclass(frozen=True, kw_only=True)
class _Common:
    transfer_backend: Backend
    force_rdma: bool
    ib_device: str | None
    role_switch: bool = True
    trust_remote_code: bool
    extra_server_args: tuple[str, ...]
    env: Environment = field(repr=False)  # environments hold tokens
    # The rest is about the host, and so is the same for every model on it.
    device: Device
    engine: Engine
    launcher: Launcher
    spare: bool
    total_gpu_budget: int
    share_gpus: bool = False
    waive: tuple[str, ...] = ()
    port_bases: tuple[tuple[str, int], ...] = tuple(DEFAULT_PORT_BASES.items())
    router_host: str
    router_port: int
    router_implementation: RouterImplementation
    router_pinned: bool = False  # the user chose the implementation
    router_args: tuple[str, ...]
    api_key_variable: str | None = None
    allow_unauthenticated: bool = False
    admin_port: int = 0
    timeouts: Timeouts
    health: Health

    @property
    def router_url(self) -> str:
        return http_url(self.router_host, self.router_port)

    @property
    def on_gpus(self) -> bool:
        """Otherwise a GPU id is only a slot."""
        return self.device == "cuda" and self.engine == "sglang"


@dataclass(frozen=True, kw_only=True)
class SingleNodeTopology(_Common):
    """One model on one host. `build_single_node_topology` and `load_topology` make these."""

    model_path: str
    model_name: str
    revision: str | None
    prefill_workers: tuple[WorkerSpec, ...]
    decode_workers: tuple[WorkerSpec, ...]
    direct_workers: tuple[WorkerSpec, ...]
    prefill_extra_server_args: tuple[str, ...]
    decode_extra_server_args: tuple[str, ...]
    direct_extra_server_args: tuple[str, ...]
    prefill_env: Environment = field(repr=False)
    decode_env: Environment = field(repr=False)
    direct_env: Environment = field(repr=False)
    prefill_ep: ExpertParallelism = "auto"
    decode_ep: ExpertParallelism = "auto"
    direct_ep: ExpertParallelism = "auto"
    rebalance: Rebalance | None = None

    @property
    def models(self) -> tuple["SingleNodeTopology", ...]:
        return (self,)

    @property
    def workers(self) -> tuple[WorkerSpec, ...]:
        return self.prefill_workers + self.decode_workers + self.direct_workers

    def workers_of(self, role: Role) -> tuple[WorkerSpec, ...]:
        return tuple(worker for worker in self.workers if worker.role is role)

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

    def ep_for(self, role: Role) -> ExpertParallelism:
        ep: ExpertParallelism = getattr(self, f"{role}_ep")
        return ep


@dataclass(frozen=True, kw_only=True)
class MultiModelTopology(_Common):
    """Any number of models behind one port. `load_topology` makes one of a file with `models`.

    Its own transfer settings, arguments and environment are the defaults that each model has
    already taken in, and that a model assigned later starts from.
    """

    models: tuple[SingleNodeTopology, ...]

    @property
    def workers(self) -> tuple[WorkerSpec, ...]:
        return tuple(worker for model in self.models for worker in model.workers)


Topology = SingleNodeTopology | MultiModelTopology
