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


def memory_fraction(sharers: int, total: float | None = None) -> float:
    """For each worker on a card. It is safe in any order of starts, though later ones get less.

    `total` is the part of the card for all their weights and KV pools.
    """
    total = DEFAULT_TOTAL if total is None else total
    if not 0 < total <= 1:
        raise ValueError(f"cannot split {total} among {sharers} workers")
    return max(int(total / sharers * 10_000 + 1e-6), 1) / 10_000
