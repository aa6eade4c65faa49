"""How SGLang is set up on a CPU, unless the user's own arguments say otherwise."""

from collections.abc import Sequence

KV_TOKENS = 8192
PREFILL_CHUNK = 512
FLAGS = {
    "--attention-backend": ["torch_native"],
    "--max-total-tokens": [str(KV_TOKENS)],
    "--disable-overlap-schedule": [],
    "--sleep-on-idle": [],
    # A CPU is slow: keep each step short and reported, so that work is not taken for a hang.
    "--chunked-prefill-size": [str(PREFILL_CHUNK)],
    "--load-snapshot-publish-interval": ["1"],
}


def core_binding(cpus: Sequence[int], ranks: int) -> str:
    """SGLang refuses more ranks than NUMA nodes unless each is given its cores."""
    shares = (cpus[rank % len(cpus) :: ranks] for rank in range(ranks))
    return "|".join(",".join(map(str, share)) for share in shares)
