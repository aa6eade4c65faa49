"""How workers split one card.

SGLang applies `--mem-fraction-static` to the memory that is free just before it loads weights,
not to the card. It then sizes the KV pool from what is free just after, so whatever a neighbour
takes in between comes out of this worker's pool. Starts on one card must therefore not overlap.
"""

# The rest is for each worker's CUDA graphs and activations.
DEFAULT_TOTAL = 0.75

# A TP worker otherwise fails if one of its cards has a tenth less free than another. Every rank
# sizes its pool by the fullest card, so the imbalance does no harm.
SHARED_ENV = {"SGLANG_ENABLE_TP_MEMORY_INBALANCE_CHECK": "0"}


def memory_fraction(sharers: int, total: float | None = None, *, running: int = 0) -> float:
    """For a worker on a card of `sharers` workers, itself included.

    `total` is the part of the card for all their weights and KV pools. `running` is how many of
    the others hold their memory already: with it the shares come out about equal. Without it the
    result is safe in any order, but each later starter gets less.
    """
    total = DEFAULT_TOTAL if total is None else total
    if not (0 <= running < sharers and 0 < total <= 1):
        raise ValueError(f"cannot split {total} among {sharers} workers with {running} running")
    return max(int(total / (sharers - running) * 10_000 + 1e-6), 1) / 10_000
