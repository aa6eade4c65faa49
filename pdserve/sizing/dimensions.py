"""A shape from a config."""

import re

from pdserve.sizing import layers, parameters
from pdserve.sizing.config import Config, printable
from pdserve.sizing.errors import UnreadableModelError
from pdserve.sizing.quantization import Quantization
from pdserve.sizing.shape import Shape

_VIT_LARGE = (24, 1024)
_NOT_GENERATIVE = re.compile(
    r"For(MaskedLM|PreTraining|QuestionAnswering|CTC|\w+Classification|RewardModel\w*)$"
    r"|(?i:bert|mpnet|electra|clip|vit)Model$"
)


def from_config(whole: Config, quantization: Quantization | None = None) -> Shape:
    config = whole.text_model()
    if not (layers.count(config) or whole.architecture or whole.family):
        raise UnreadableModelError(
            f"cannot read {whole.where}: it names no architecture and no layers\n"
            "  Name a language model's config.json, its folder, its hub id or a GGUF file."
        )
    experts, chosen = parameters.experts(config), config.size("experts_per_token")
    if experts and chosen > experts:
        raise config.absurd("num_experts_per_tok", f"at most the {experts} experts", chosen)
    counted = parameters.count(whole)
    dtype = printable(config.get("dtype", config.get("torch_dtype")))
    kinds = layers.kinds(config) or []
    state_layers = sum(kind in ("state", "both") for kind in kinds)
    state = layers.state_bytes(config) if state_layers else 0
    stored, in_experts = _stored(counted, dtype, quantization) if counted else (None, None)
    encodes = config.get("is_encoder_decoder") or _NOT_GENERATIVE.search(whole.architecture or "")
    dense = any(not parameters.has_experts(config, layer) for layer in range(len(kinds)))
    widths = (config.size("mlp") if dense else 0, parameters.shared_width(config) if experts else 0)
    lookup = 0 if parameters.is_tied(config) else parameters.embedding(config)
    return Shape(
        architecture=whole.architecture or config.architecture,
        family=config.family or None,
        generates=not encodes,
        remote_code="AutoConfig" in whole.section("auto_map").keys,
        multimodal=bool(_image_tower(whole)) or "thinker_config" in whole.keys,
        image_tower=_image_tower(whole),
        params=counted.total if counted else None,
        expert_params=counted.experts if counted else None,
        lookup_params=lookup + parameters.towers(whole),
        repeated_params=parameters.repeated(config),
        counted_from="config" if counted else None,
        weight_bytes=stored,
        expert_bytes=in_experts,
        dtype=dtype,
        quantization=quantization.name if quantization else None,
        min_capability=quantization.min_capability if quantization else None,
        weight_block=quantization.block if quantization else None,
        layers=layers.count(config) or None,
        hidden=config.size("hidden") or None,
        heads=config.size("heads") or None,
        kv_heads=layers.kv_heads(config) or None,
        context=_context(config),
        mla=layers.is_mla(config),
        declares_fp8_kv=bool(quantization and quantization.fp8_kv),
        learned_sinks=bool(config.get("learnable_sink")),
        delta_attention=bool(
            config.section("linear_attn_config").get("kda_layers")
            or (state_layers and config.get("linear_num_heads"))
        ),
        attention=None if encodes else layers.attention(config),
        index_bytes_per_token=layers.index_bytes_per_token(config),
        attended_tokens=config.size("index_topk") or None,
        state_layers=state_layers,
        state_bytes=None if state is None else state * state_layers,
        experts=experts,
        experts_per_token=(chosen or None) if experts else None,
        expert_width=(config.size("expert_width") or None) if experts else None,
        divided_widths=tuple(filter(None, widths)),
    )


def _image_tower(whole: Config) -> tuple[int, int] | None:
    """Where the keys have other names, SGLang takes it for a ViT-L."""
    if whole.family in ("step3p7", "minimaxm3vl"):  # their config classes hide the sizes
        return _VIT_LARGE
    if "vision_config" not in whole.keys:
        return None
    tower = whole.section("vision_config")
    depth = tower.size("num_hidden_layers", "vt_num_hidden_layers")
    return depth or _VIT_LARGE[0], tower.size("hidden_size", "vt_hidden_size") or _VIT_LARGE[1]


def _stored(
    counted: parameters.Parameters, dtype: str | None, quantization: Quantization | None
) -> tuple[int | None, int | None]:
    """Bytes in all, and in routed experts."""
    plain = 4 if dtype == "float32" else 2
    total, in_experts = float(counted.others * plain), 0.0
    for name, size in counted.matrices.items():
        each = quantization.bytes_in(name, plain) if quantization else plain
        if each is None:
            return None, None
        total += size * each
        in_experts += size * each * parameters.is_routed(name)
    return int(total), int(in_experts)


def _context(config: Config) -> int | None:
    """As SGLang works it out: a RoPE factor counts unless the length already includes it."""
    rope = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    included = rope.get("original_max_position_embeddings") or rope.get("rope_type") == "llama3"
    # Gemma 3's factor is for its global layers alone, and transformers moves it there.
    factor = 1 if included or config.family == "gemma3" else rope.get("factor", 1)
    if not isinstance(factor, int | float) or not 0 < factor <= 1 << 20:
        raise config.absurd("the RoPE factor", "a positive number", factor)
    return int(config.size("context") * factor) or None
