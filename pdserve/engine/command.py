"""A worker's command line and environment. Pure: the host's facts come in as `Setting`."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from pdserve.engine import cpu, devices, numa, sharing, switching, transport
from pdserve.engine.install import Backend
from pdserve.host.spec import ProcessSpec, no_proxy, python_module
from pdserve.topology import reserved
from pdserve.topology.model import AUTO, Role, SingleNodeTopology, WorkerSpec

# DP attention takes the address it is given and the next six ports (sglang#30833).
DP_ATTENTION_PORTS = 7

_ENV = {
    # The router keeps idle connections for 50 s, the engine for 5 s (sglang#20851).
    "SGLANG_TIMEOUT_KEEP_ALIVE": "75",
    # Otherwise /health generates a token and takes a second at least. We prove by other means.
    "SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION": "0",
}
_MOONCAKE_ENV = {
    "MC_TCP_ENABLE_CONNECTION_POOL": "1",  # or TCP transfers use up the ports (sglang#31208)
    # A transfer is one piece for each run of pages in each layer. Over TCP, Mooncake fails any
    # with more than about 2,000 (Mooncake#4209), as happens once a busy KV pool is fragmented.
    "MC_TCP_MAX_QUEUED_TRANSFERS_PER_PEER": "65535",
    "MC_TCP_MAX_PENDING_ADMISSIONS_PER_PEER": "65535",
    "MC_TCP_ADMISSION_TIMEOUT_MS": "30000",
    "SGLANG_ENABLE_FAILED_SESSION_PROBE": "1",  # or a peer stays blacklisted (sglang#13054)
}


@dataclass(frozen=True)
class Setting:
    """What the host adds to a topology."""

    executable: str
    gpus: tuple[str, ...]  # how CUDA names each GPU id
    numa_nodes: tuple[int | None, ...]  # of each GPU
    lost: frozenset[int]
    sharers: int  # workers to a GPU
    cpus: tuple[int, ...]
    threads: int  # for each rank on the CPU
    has_numactl: bool
    inherited: Mapping[str, str] = field(repr=False)


@dataclass(frozen=True)
class WorkerPorts:
    http: int
    nccl: int
    bootstrap: int | None = None
    dp_attention: int | None = None

    def all(self) -> tuple[int, ...]:
        first = self.dp_attention
        block = range(first, first + DP_ATTENTION_PORTS) if first else ()
        return (self.http, *([self.bootstrap] if self.bootstrap else []), self.nccl, *block)


@dataclass(frozen=True)
class Launch:
    """One worker of a model, with all that has been settled for it."""

    model: SingleNodeTopology
    worker: WorkerSpec
    ports: WorkerPorts
    backend: Backend
    folder: str | None = None  # both wait for a hub model's files
    ep: int | None = None


def worker_process(launch: Launch, setting: Setting) -> ProcessSpec:
    topology, worker, ports = launch.model, launch.worker, launch.ports
    simulated = topology.engine == "simulated"
    extra = topology.args_for(worker.role)
    hidden = setting.lost | devices.hidden_by_mig(worker.gpu_ids, setting.gpus)
    selection = devices.select(worker.gpu_ids, len(setting.gpus), hidden)
    on_cuda = topology.device == "cuda"
    switches = can_switch(launch, setting)

    flags: dict[str, list[str]] = {
        "--model-path": [launch.folder or topology.model_path],
        "--served-model-name": [topology.model_name],
        "--host": [worker.host],
        "--port": [str(ports.http)],
        "--nccl-port": [str(ports.nccl)],  # a random one can be lost in a race (sglang#37215)
        "--tp-size": [str(worker.tp_size)],
    }
    if launch.ep not in (None, 1):
        flags["--ep-size"] = [str(launch.ep)]
    if on_cuda:
        flags["--base-gpu-id"] = [str(selection.base)]
        if selection.step != 1:
            flags["--gpu-id-step"] = [str(selection.step)]
    else:
        flags["--device"] = ["cpu"]
    if ports.dp_attention:
        flags["--dist-init-addr"] = [f"{worker.host}:{ports.dp_attention}"]
    if topology.trust_remote_code:
        flags["--trust-remote-code"] = []
    if worker.role is not Role.DIRECT:
        order = selection.order if on_cuda else worker.gpu_ids
        flags |= _transfer_flags(launch, switches, order)
    defaults = _default_flags(topology, decodes=switches or worker.role is Role.DECODE)
    if on_cuda and setting.numa_nodes:
        defaults |= numa.numa_flags([setting.numa_nodes[gpu] for gpu in selection.order])
    for flag, values in defaults.items():
        if reserved.value_of(extra, flag) is None:
            flags[flag] = values

    env = _default_env(launch, setting) | topology.env_for(worker.role)
    env |= no_proxy(worker.host, {**setting.inherited, **env})
    if on_cuda and not simulated:
        env["CUDA_VISIBLE_DEVICES"] = ",".join(setting.gpus[gpu] for gpu in selection.order)
    forced = topology.force_rdma and worker.role is not Role.DIRECT
    if forced:
        # Without MC_FORCE_HCA, Mooncake reports success on a missing device and uses TCP.
        env |= reserved.RDMA_VARIABLES

    program = (
        python_module("pdserve.child.simulated") if simulated else (setting.executable, "serve")
    )
    waiting = {"--model-path": launch.folder, "--ep-size": launch.ep}
    words = (word for flag, values in flags.items() for word in (flag, *values))
    return ProcessSpec(
        id=worker.worker_id,
        role=str(worker.role),
        argv=(*program, *words, *extra, *_memory_share(topology, worker.role, setting.sharers)),
        env=env,
        unset=reserved.NOT_RDMA_VARIABLES if forced else (),
        ports=ports.all(),
        gpu_ids=worker.gpu_ids,
        unresolved=tuple(flag for flag, value in waiting.items() if value is None),
    )


def can_switch(launch: Launch, setting: Setting) -> bool:
    """In place. A worker's arguments cannot change, so both sides must have the same."""
    model, sides = launch.model, (Role.PREFILL, Role.DECODE)
    ours, theirs = ((model.args_for(r), model.env_for(r), model.ep_for(r)) for r in sides)
    return (
        model.role_switch
        and launch.worker.role in sides
        and ours == theirs
        and switching.is_possible(
            launch.backend, ours[0], {**setting.inherited, **ours[1]}, launch.ep or 1
        )
    )


def _tcp_only(topology: SingleNodeTopology, backend: Backend) -> bool:
    no_nic = topology.ib_device in (None, AUTO) and not topology.force_rdma
    return backend == "mooncake" and topology.device == "cpu" and no_nic


def _memory_share(topology: SingleNodeTopology, role: Role, sharers: int) -> list[str]:
    """A fraction in the shared `args` is for all together. One in a role's is taken as it is."""
    flag = "--mem-fraction-static"
    own = topology.args_for(role)[len(topology.extra_server_args) :]
    if sharers == 1 or topology.device != "cuda" or reserved.value_of(own, flag) is not None:
        return []
    try:
        total = reserved.value_of(topology.extra_server_args, flag)
        return [
            flag,
            str(sharing.memory_fraction(sharers, None if total is None else float(total))),
        ]
    except ValueError:  # preflight and SGLang refuse the user's value
        return []


def _transfer_flags(launch: Launch, switches: bool, order: tuple[int, ...]) -> dict[str, list[str]]:
    topology, role, backend = launch.model, launch.worker.role, launch.backend
    name: str = "mooncake_tcp" if _tcp_only(topology, backend) else backend
    flags = {"--disaggregation-mode": [str(role)], "--disaggregation-transfer-backend": [name]}
    if switches or role is Role.PREFILL:
        flags["--disaggregation-bootstrap-port"] = [str(launch.ports.bootstrap)]
    if switches:
        flags["--enable-pd-role-switch"] = []
    if topology.ib_device and topology.ib_device != AUTO:  # left only if there is no device
        flags["--disaggregation-ib-device"] = [devices.ib_device_for(topology.ib_device, order)]
    return flags


def _default_flags(topology: SingleNodeTopology, *, decodes: bool) -> dict[str, list[str]]:
    """Flags that the user's own arguments replace."""
    flags = {
        "--uvicorn-access-log-exclude-prefixes": ["/health", "/v1/loads", "/metrics"],
        "--enable-metrics": [],
    }
    if topology.device == "cpu" and topology.engine == "sglang":
        flags |= cpu.FLAGS
        if decodes:
            flags["--disaggregation-decode-retraction-backup"] = ["cpu_tensor"]
    return flags


def _default_env(launch: Launch, setting: Setting) -> dict[str, str]:
    """The same for every role, so that all can share a fork server. The file's `env` wins."""
    topology = launch.model
    env = {**_ENV, "SGLANG_HOST_IP": launch.worker.host}
    if launch.backend == "mooncake":
        env |= {k: v for k, v in _MOONCAKE_ENV.items() if k not in setting.inherited}
    if topology.engine == "simulated":
        return env
    # Torch's process groups otherwise listen on the address of the host's name.
    polite = {"GLOO_SOCKET_IFNAME": "lo"} | transport.log_env(launch.backend)
    if topology.spare:
        polite["SGLANG_NUMA_BIND_V2"] = "0"  # bind from within, not by a new process under numactl
    if topology.device == "cpu":
        env["SGLANG_PLATFORM"] = "pdserve_cpu"
        env["CUDA_VISIBLE_DEVICES"] = ""  # on a GPU host, nothing may start CUDA before a fork
        polite["OMP_NUM_THREADS"] = str(setting.threads)
        if (widest := max(worker.tp_size for worker in topology.workers)) > 1:
            polite["SGLANG_CPU_OMP_THREADS_BIND"] = cpu.core_binding(setting.cpus, widest)
    else:
        if "CUDA_VISIBLE_DEVICES" not in setting.inherited:
            polite["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"  # so that GPU ids are those of nvidia-smi
        if numa.numa_flags(setting.numa_nodes):
            polite |= numa.numa_env(has_numactl=setting.has_numactl)
        if setting.sharers > 1:
            polite |= sharing.SHARED_ENV
    return env | {name: value for name, value in polite.items() if name not in setting.inherited}
