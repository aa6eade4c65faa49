"""Which workers SGLang can turn from prefill to decode, or back, without a restart."""

from collections.abc import Mapping, Sequence

from pdserve.topology import reserved

# With any of these, SGLang refuses to start with --enable-pd-role-switch.
_FLAGS_IN_THE_WAY = (
    *("--moe-a2a-backend", "--dcp-size", "--decode-context-parallel-size"),
    *("--speculative-algorithm", "--disaggregation-decode-host-receive-threshold"),
    "--disaggregation-decode-allocation-policy",
)


def is_possible(backend: str, args: Sequence[str], env: Mapping[str, str], ep: int) -> bool:
    """It takes Mooncake and pure tensor parallelism, and the caller rules out staging."""
    return (
        backend == "mooncake"
        and ep == 1
        and reserved.value_of(args, *reserved.EP_FLAGS) in (None, "1")
        and reserved.value_of(args, *_FLAGS_IN_THE_WAY) is None
        and not reserved.uses_dp_attention(args)
        and "SGLANG_RUST_SERVER" not in env
    )
