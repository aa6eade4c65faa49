"""The keys of a topology file and the type of each. `rules` checks how they fit together."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, WithJsonSchema

from pdserve.topology import spellings
from pdserve.topology.model import (
    DEFAULT_GPU_BUDGET,
    DEFAULT_PORT_BASES,
    LOOPBACK,
    Backend,
    Device,
    Engine,
    Health,
    Launcher,
    Rebalance,
    Role,
    Timeouts,
)

MAX_WORKERS_PER_ROLE = 256
MAX_GPUS = 1024
MAX_MODELS = 64


def _written_as(*types: str) -> WithJsonSchema:
    return WithJsonSchema({"type": list(types)})


_number = BeforeValidator(spellings.number)
_choice = BeforeValidator(spellings.choice)

Name = Annotated[str, BeforeValidator(spellings.name)]
Port = Annotated[int, Field(ge=1, le=65535), _number]
Floor = Annotated[int, Field(ge=1, le=MAX_WORKERS_PER_ROLE), _number]
Seconds = Annotated[
    float,
    Field(gt=0, le=7 * 86400),
    BeforeValidator(spellings.seconds),
    _written_as("number", "string"),
]
GpuIds = Annotated[
    tuple[Annotated[int, _number], ...],
    Field(max_length=MAX_GPUS),
    BeforeValidator(spellings.gpu_ids),
    _written_as("array", "string", "integer"),
]
IbDevice = Annotated[
    str, BeforeValidator(spellings.ib_device), _written_as("string", "array", "object")
]
Arguments = Annotated[
    tuple[str, ...],
    Field(max_length=1024),
    BeforeValidator(spellings.arguments),
    _written_as("array", "object", "string"),
]
Variables = Annotated[
    dict[str, str], BeforeValidator(spellings.environment), _written_as("object", "array")
]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)


class RoleSection(Section):
    """Workers of one role."""

    count: Annotated[int, Field(ge=0, le=MAX_WORKERS_PER_ROLE), _number] = Field(
        1, description="How many workers."
    )
    tp: Annotated[int, Field(ge=1, le=MAX_GPUS), _number] = Field(
        1, description="GPUs per worker (tensor parallelism)."
    )
    gpus: GpuIds | None = Field(None, description="count x tp GPU ids, worker by worker.")
    ep: Annotated[
        int | Literal["auto"],
        BeforeValidator(spellings.expert_parallelism),
        _written_as("integer", "string"),
    ] = Field("auto", description="Expert parallelism, for a mixture of experts. 1 is off.")
    args: Arguments = Field((), description="More SGLang arguments for this role.")
    env: Variables = Field({}, description="More environment variables for this role.")


class TransferSection(Section):
    """How the KV cache moves from prefill to decode."""

    backend: Annotated[Backend, _choice] = "auto"
    force_rdma: bool = Field(False, description="Fail rather than use TCP. Mooncake only.")
    ib_device: IbDevice | None = Field(
        None, description="auto, an RDMA device, a list, or a mapping from GPU id to either."
    )
    role_switch: bool = Field(True, description="Change sides in place where the backend can.")


class RouterSection(Section):
    """Where clients connect."""

    host: Annotated[str, BeforeValidator(spellings.host)] = LOOPBACK
    port: Annotated[int, Field(ge=0, le=65535), _number] = Field(
        8000, description="0 takes free ports, for the workers too."
    )
    implementation: Annotated[Literal["auto", "sglang-router", "smg"], _choice] = "auto"
    args: Arguments = Field((), description="More router arguments.")
    api_key: (
        Annotated[str, BeforeValidator(spellings.variable), _written_as("string", "object")] | None
    ) = Field(None, description="The environment variable that holds the key for inference.")
    allow_unauthenticated: bool = Field(False, description="Listen beyond loopback with no key.")


class AdminSection(Section):
    """The admin API, which listens on loopback only."""

    port: Annotated[int, Field(ge=0, le=65535), _number] = Field(
        0, description="0 takes 29001 if that is free, else any."
    )


class PortsSection(Section):
    """First ports. A worker's port is the base plus its ordinal."""

    prefill: Port = DEFAULT_PORT_BASES["prefill"]
    decode: Port = DEFAULT_PORT_BASES["decode"]
    direct: Port = DEFAULT_PORT_BASES["direct"]
    bootstrap: Port = DEFAULT_PORT_BASES["bootstrap"]


class TimeoutsSection(Section):
    """Seconds, or a number with s, m or h."""

    stall: Seconds = Field(Timeouts.stall, description="A start fails after this long idle.")
    cpu_only: Seconds = Field(
        Timeouts.cpu_only, description="Or after this long with CPU use as its only sign of life."
    )
    proof: Seconds = Field(Timeouts.proof, description="For a worker's first generation.")
    drain: Seconds = Field(Timeouts.drain, description="For requests in flight at a stop.")


class HealthSection(Section):
    """How faults are found and mended while serving."""

    interval: Seconds = Field(Health.interval, description="Between rounds of probes.")
    hang: Seconds = Field(Health.hang, description="No progress for this long is a hang.")
    tolerance: Annotated[float, Field(ge=0, le=100), _number] = Field(
        Health.tolerance,
        description="Mean log-probability error above which text is wrong. 0 turns the check off.",
    )
    max_restarts: Annotated[int, Field(ge=0, le=1_000_000), _number] = Field(
        Health.max_restarts, description="Restarts in a row before a worker is left failed."
    )
    stable: Seconds = Field(Health.stable, description="Being ready this long resets that count.")
    reconcile: Seconds = Field(Health.reconcile, description="Between checks of models and GPUs.")


class RebalanceSection(Section):
    """Moves workers between prefill and decode as the traffic's shape changes."""

    min_prefill: Floor = Field(Rebalance.min_prefill, description="Never fewer prefill workers.")
    min_decode: Floor = Field(Rebalance.min_decode, description="Never fewer decode workers.")
    window: Seconds = Field(Rebalance.window, description="An imbalance must last this long.")
    cooldown: Seconds = Field(Rebalance.cooldown, description="Between one move and the next.")


class ModelSection(Section):
    """One model."""

    model: Name = Field(description="A Hugging Face id or a local folder.")
    name: Name | None = Field(None, description="Served name. Default: the last part of model.")
    revision: Name | None = Field(None, description="A branch, tag or commit on the hub.")
    prefill: RoleSection | None = None
    decode: RoleSection | None = None
    direct: RoleSection | None = None
    transfer: TransferSection = Field(default_factory=TransferSection.model_construct)
    args: Arguments = Field((), description="More SGLang arguments for every worker.")
    env: Variables = Field({}, description="Environment variables for every worker.")
    trust_remote_code: bool = Field(False, description="Let the model's own Python code run.")
    rebalance: Annotated[RebalanceSection | None, BeforeValidator(spellings.switched)] = None

    @property
    def served_name(self) -> str:
        return self.name or self.model.rstrip("/").rpartition("/")[2] or "model"

    def role(self, role: Role) -> RoleSection:
        section: RoleSection | None = getattr(self, role)
        return section or RoleSection.model_construct(count=0)


class TopologyFile(ModelSection):
    """A model, or a list of them, served on one host."""

    model_config = ConfigDict(title="pdserve topology")

    version: Annotated[int, Field(ge=1, le=1), _number] = Field(1, description="Format version.")
    models: tuple[ModelSection, ...] = Field(
        (), max_length=MAX_MODELS, description="In place of model: several, behind one port."
    )
    device: Annotated[Device, _choice] = "cuda"
    engine: Annotated[Engine, _choice] = "sglang"
    launcher: Annotated[Launcher, _choice] | None = Field(
        None, description="fork is for the CPU only, and its default."
    )
    spare: bool = Field(False, description="With exec: keep SGLang imported, for quick restarts.")
    gpu_budget: Annotated[int, Field(ge=1, le=MAX_GPUS), _number] = Field(
        DEFAULT_GPU_BUDGET, description="GPU ids run from 0 to this, less one."
    )
    share_gpus: bool = Field(False, description="Let workers share a GPU, and divide its memory.")
    waive: Annotated[
        tuple[str, ...], BeforeValidator(spellings.codes), _written_as("array", "string")
    ] = Field((), description="Codes of preflight findings that should not stop a start.")
    router: RouterSection = Field(default_factory=RouterSection.model_construct)
    admin: AdminSection = Field(default_factory=AdminSection.model_construct)
    ports: PortsSection = Field(default_factory=PortsSection.model_construct)
    timeouts: TimeoutsSection = Field(default_factory=TimeoutsSection.model_construct)
    health: HealthSection = Field(default_factory=HealthSection.model_construct)


SECTIONS: dict[str, type[Section]] = {
    **dict.fromkeys(map(str, Role), RoleSection),
    "transfer": TransferSection,
    "router": RouterSection,
    "admin": AdminSection,
    "ports": PortsSection,
    "timeouts": TimeoutsSection,
    "health": HealthSection,
    "rebalance": RebalanceSection,
}
# Beside `models`, these are defaults for each. A model's other keys belong in its item.
SHARED_KEYS = ("transfer", "args", "env", "trust_remote_code")
OWN_KEYS = tuple(key for key in ModelSection.model_fields if key not in SHARED_KEYS)


def json_schema() -> dict[str, Any]:
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    schema = TopologyFile.model_json_schema()
    del schema["required"]
    for model in (schema, schema["$defs"]["ModelSection"]):
        model["properties"]["rebalance"]["anyOf"].append({"type": "boolean"})
    return dialect | schema | {"oneOf": [{"required": ["model"]}, {"required": ["models"]}]}
