"""Whether a model fits a card, and how it may be divided, by SGLang's own rules."""

import math
from dataclasses import dataclass

from pdserve.errors import UsageError
from pdserve.sizing import quantization as quantizations
from pdserve.sizing import resolution
from pdserve.sizing.shape import Shape
from pdserve.topology.roles import Role

_MIB = 1 << 20
_CUDA_CONTEXT = 800 * _MIB  # gone before SGLang first measures free memory
_VALUE_BYTES = {
    **dict.fromkeys(("auto", "bf16", "bfloat16", "fp16", "float16", "half"), 2),
    **dict.fromkeys(("fp8", "fp8_e4m3", "fp8_e5m2"), 1),
    **dict.fromkeys(("fp32", "float32", "float"), 4),
}
# Only these families get a smaller pool for their windowed layers: --swa-full-tokens-ratio.
_WINDOW_POOLS = ("gptoss", "llama4", "gemma4", "mimov2", "step3p5", "step3p7")
_WINDOW_POOL_RATIO = 0.8
_STATE_POOL_RATIO = 0.9  # --mamba-full-memory-ratio
_STATES_PER_REQUEST = 3  # the prefix cache keeps copies
# These have expert layers of their own, which take no notice of --ep-size.
_WITHOUT_EP = ("dbrx", "deepseek", "afmoe", "xverse")


@dataclass(frozen=True)
class Fit:
    weight_bytes_per_card: int | None
    kv_bytes_per_card: int | None  # what is left for the KV cache
    kv_tokens: int | None  # that one worker holds
    fits: bool | None  # the weights, and some KV cache
    usable_bytes: int = 0  # of one card, for weights and KV cache together
    max_requests: int | None = None  # where each takes a state of fixed size


def value_bytes(dtype: str | None = None, kv_dtype: str | None = None) -> int | None:
    """Of one cached value, given --dtype and the resolved KV dtype."""
    name = (dtype or "auto") if kv_dtype in (None, "auto") else kv_dtype
    return _VALUE_BYTES.get(str(name).lower())


def loaded_bytes(
    shape: Shape, *, dtype: str | None = None, quantization: str | None = None
) -> int | None:
    """The weights in memory: SGLang halves float32 unless told not to, and can quantise."""
    if shape.weight_bytes is None or shape.quantization:
        return shape.weight_bytes
    params = shape.weight_bytes // (4 if shape.dtype == "float32" else 2)
    plain = value_bytes(dtype) or 2
    if not quantization:
        return params * plain
    if not (each := quantizations.BYTES.get(quantizations.canonical(quantization))):
        return None
    kept = min(2 * shape.lookup_params, params)  # the embedding and the output head
    return int(kept * plain + (params - kept) * each)


def fit(
    shape: Shape,
    *,
    card_bytes: int,
    tp: int,
    mem_fraction: float | None = None,
    dtype: str | None = None,
    kv_dtype: str | None = None,
    quantization: str | None = None,
) -> Fit:
    """The last four are SGLang's flags, as `resolution` has them. Left out, a direct worker's."""
    if tp < 1:
        raise UsageError(f"tp must be 1 or more, got {tp}")
    if mem_fraction is None:
        mem_fraction = resolution.mem_fraction(
            shape, role=Role.DIRECT, card_bytes=card_bytes, tp=tp
        )
    kv_dtype = kv_dtype or resolution.kv_dtype(shape, None)
    usable = max(0, int((card_bytes - _CUDA_CONTEXT) * mem_fraction))
    loaded = loaded_bytes(shape, dtype=dtype, quantization=quantization)
    if loaded is None:
        return Fit(None, None, None, None, usable)
    repeated = min(loaded, shape.repeated_params * (1 if shape.quantization == "fp8" else 2))
    weights = repeated + math.ceil((loaded - repeated) / tp)
    left = max(0, usable - weights)
    each = pool_bytes_per_token(shape, tp, value_bytes(dtype, kv_dtype))
    for_states = left * _STATE_POOL_RATIO / (1 + _STATE_POOL_RATIO) if shape.state_layers else 0
    tokens = int((left - for_states) / each) if each else None
    state = shape.state_bytes
    requests = int(for_states * tp / state / _STATES_PER_REQUEST) if state else None
    return Fit(weights, left, tokens, left > 0 and 0 not in (tokens, requests), usable, requests)


def pool_bytes_per_token(shape: Shape, tp: int, value_bytes: int | None) -> float | None:
    """What one rank's pools grow by for each token of capacity."""
    if shape.attention is None or value_bytes is None:
        return None
    ratio = _WINDOW_POOL_RATIO if (shape.family or "").startswith(_WINDOW_POOLS) else 1
    values = sum(g.values_per_token(tp) * (ratio if g.window else 1) for g in shape.attention)
    return values * value_bytes + shape.index_bytes_per_token


def tp_problem(
    shape: Shape, tp: int, *, attention_tp: int | None = None, ep: int | None = None
) -> str | None:
    """Why SGLang would refuse this TP size. Left out, `ep` is what `auto_ep` gives."""
    ranks = attention_tp or tp
    if shape.heads and shape.heads % ranks:
        return f"its {shape.heads} attention heads do not divide by {ranks}"
    # One KV head is repeated on every rank, and so is MLA's latent.
    for heads in (group.kv_heads for group in shape.attention or ()):
        if heads % ranks and ranks % heads:
            return f"its {heads} KV heads neither divide by {ranks} nor repeat evenly over {ranks}"
    for width in shape.divided_widths:
        if why := _width_problem(shape, "MLP", width, tp):
            return why
    return ep_problem(shape, tp, auto_ep(shape, tp) if ep is None else ep)


def ep_problem(shape: Shape, tp: int, ep: int) -> str | None:
    """Why SGLang would refuse this --ep-size. Each expert is then divided over tp / ep ranks."""
    if tp % ep:
        return f"ep {ep} does not divide tp {tp}"
    if not shape.experts:
        return (
            f"it has no experts, so ep must be 1, not {ep}"
            if ep > 1 and shape.experts == 0
            else None
        )
    if shape.experts % ep:
        return f"its {shape.experts} experts do not divide by ep {ep}"
    return _width_problem(shape, "expert", shape.expert_width or 0, tp // ep)


def _width_problem(shape: Shape, part: str, width: int, ranks: int) -> str | None:
    if width % ranks:
        return f"its {part} width of {width} does not divide by {ranks}"
    if shape.weight_block and ranks > 1 and width // ranks % shape.weight_block:
        return (
            f"its {part} width of {width} over {ranks} ranks is {width // ranks}, "
            f"which is not whole FP8 blocks of {shape.weight_block}"
        )
    return None


def auto_ep(shape: Shape, tp: int) -> int:
    """What `ep: auto` means on CUDA: as many groups of whole experts as divide evenly, else 1.

    Integer and GGUF experts stay at 1, as SGLang does not pass every one of their kernels the map
    of local experts. So do MXFP4's: before Blackwell, EP makes SGLang expand them to 16 bits.
    The CPU's plain expert kernel crashes on any EP, so do not ask this for a worker there.
    """
    if not shape.experts or shape.family in _WITHOUT_EP:
        return 1
    if shape.quantization in (None, "fp8"):
        return math.gcd(shape.experts, tp)
    # FlashInfer's kernels take an EP of 1 or of the whole TP size.
    return tp if shape.quantization == "nvfp4" and shape.experts % tp == 0 else 1
