"""What passes between a load process and its parent."""

from array import array
from dataclasses import dataclass, field

from pdserve.bench.client.endpoint import Endpoint
from pdserve.bench.workload.spec import Workload
from pdserve.bench.workload.words import WORDS


@dataclass(frozen=True, kw_only=True)
class LoadJob:
    endpoint: Endpoint
    workload: Workload
    salt: str
    words: tuple[str, ...] = WORDS
    overhead: int = 0
    tokenizer: str | None = None  # for a server that does not count its output
    timeout: float = 600
    shard: int = 0
    shards: int = 1


@dataclass
class Batch:
    """What happened since the last one."""

    records: bytearray = field(default_factory=bytearray)
    gaps: "array[float]" = field(default_factory=lambda: array("f"))  # seconds between chunks
    lags: "array[float]" = field(default_factory=lambda: array("f"))  # how late the loop ran
    messages: dict[int, str] = field(default_factory=dict)  # an example of each error
    in_flight: int = 0
    resent: int = 0
    cpu_s: float = 0
    last: bool = False
