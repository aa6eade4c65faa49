"""Counts parameters from a config alone, for when there are no headers to count them in."""

from collections.abc import Mapping
from dataclasses import dataclass

from pdserve.sizing import layers
from pdserve.sizing.config import Config

# The families whose blocks are known, by how many matrices an MLP has. Others are not guessed at.
_GATED = """afmoe baichuan bamba chatglm cohere cohere2 dbrx deepseek deepseekv2 deepseekv3
    deepseekv32 dots1 ernie45 ernie45moe exaone exaone4 falconh1 gemma gemma2 gemma3 gemma4 glm glm4
    glm4moe glm4moelite glmmoedsa gptoss granite granitemoe granitemoehybrid hunyuanv1dense
    internlm internlm2 internlm3 jamba kimik2 llama llama4 mimo mimov2flash minicpm minicpm3
    minimaxm2 ministral ministral3 mistral mixtral olmo olmo2 olmo3 olmoe phi3 phimoe qwen2 qwen25vl
    qwen2moe qwen2vl qwen3 qwen35 qwen35moe qwen3moe qwen3next qwen3vl qwen3vlmoe seedoss smollm3
    stablelm yi bitnet cohere2moe cwm exaonemoe flexolmo graniteswa granitemoeswa granitemoeshared
    helium hyperclovax hyv3 laguna mellum olmohybrid solaropen vaultgemma"""
_PLAIN = """apertus arcee bloom falcon gpt2 gptbigcode gptj gptneox mpt nemotron nemotronh opt
    persimmon phi refinedweb refinedwebmodel starcoder2 biogpt codegen gptneo jais2 nanochat"""
_MATRICES = dict.fromkeys(_GATED.split(), 3) | dict.fromkeys(_PLAIN.split(), 2)
_TIED_BY_DEFAULT = """bloom cohere cohere2 ernie45 ernie45moe falcon gemma gemma2 gemma3 gemma4 gpt2
    gptbigcode minicpm minicpm3 mpt opt refinedweb refinedwebmodel smollm3 starcoder2"""
_EXPERTS = {
    **dict.fromkeys(("mixtral", "minimaxm2", "phimoe"), "block_sparse_moe.experts.0.w1"),
    "gemma4": "experts.0.up_proj",
}
_MLPS = {"llama4": "feed_forward", "nemotronh": "mixer"}
_LEARNED_POSITIONS = ("gpt2", "gptbigcode", "opt")


@dataclass(frozen=True)
class Parameters:
    matrices: Mapping[str, int]  # by a checkpoint's names. A layer's first expert stands for all.
    others: int  # embeddings, towers and routers, which quantisation leaves alone

    @property
    def total(self) -> int:
        return sum(self.matrices.values()) + self.others

    @property
    def experts(self) -> int:
        return sum(size for name, size in self.matrices.items() if is_routed(name))


def is_routed(matrix: str) -> bool:
    return ".experts." in matrix


def is_tied(config: Config) -> bool:
    return bool(config.get("tie_word_embeddings", config.family in _TIED_BY_DEFAULT.split()))


def embedding(config: Config) -> int:
    return config.size("vocabulary") * config.size("hidden")


def towers(whole: Config) -> int:
    """An image encoder's blocks, and the MLPs that merge its patches."""
    tower = whole.section("vision_config")
    width = tower.size("embed_dim", "vt_hidden_size", "hidden")
    mlp = tower.size("vt_intermediate_size", "mlp") or 4 * width
    matrices = 3 if tower.get("hidden_act") == "silu" else 2
    blocks = tower.size("depth", "vt_num_hidden_layers", "layers")
    merged = width * tower.size("spatial_merge_size") ** 2
    mergers = 1 + len(tower.each("deepstack_visual_indexes") or ())
    merger = merged * (merged + tower.size("out_hidden_size", "hidden"))
    return blocks * width * (4 * width + matrices * mlp) + mergers * merger


def experts(config: Config) -> int:
    """0 for a dense model."""
    number = config.size("experts")
    return number if number > 1 and config.get("enable_moe_block", True) else 0


def shared_width(config: Config) -> int:
    """Of the MLP that every token passes through beside its experts."""
    if config.family in ("llama4", "gemma4"):
        return config.size("intermediate_size")
    return config.size(
        "moe_shared_expert_intermediate_size",
        "shared_expert_intermediate_size",
        "shared_intermediate_size",
    ) or config.size("expert_width") * config.size(
        "n_shared_experts", "num_shared_experts", "moe_num_shared_experts"
    )


def has_experts(config: Config, layer: int) -> bool:
    if not experts(config):
        return False
    if by_layer := config.each("mlp_layer_types", "moe_layer_freq"):
        return layer < len(by_layer) and by_layer[layer] not in ("dense", 0)
    if (listed := config.each("moe_layers")) is not None:
        return layer in listed
    if period := config.size("expert_layer_period"):
        return layer % period == config.size("expert_layer_offset")
    first = config.size("first_k_dense_replace", "num_dense_layers", "moe_layer_start_index")
    step = config.size("decoder_sparse_step", "interleave_moe_layer_step") or 1
    dense = config.each("mlp_only_layers") or ()
    return layer >= first and (layer + 1) % step == 0 and layer not in dense


def repeated(config: Config) -> int:
    """MLA's projections down to its latents are not divided between ranks."""
    if not layers.is_mla(config):
        return 0
    latents = config.size("q_lora_rank") + layers.group(config, "full").width
    return (
        sum(each.layers for each in layers.attention(config) or ())
        * config.size("hidden")
        * latents
    )


def count(whole: Config) -> Parameters | None:
    """Matrices only: norms and biases are under a thousandth of a model."""
    config = whole.text_model()
    matrices, kinds = _MATRICES.get(config.family), layers.kinds(config)
    hidden, number = config.size("hidden"), experts(config)
    mlp = config.size("mlp") or (4 * hidden if matrices == 2 else 0)
    if not (matrices and kinds and embedding(config) and config.size("heads")):
        return None
    if not (config.size("expert_width") if number else mlp) or config.get(
        "hidden_size_per_layer_input"
    ):
        return None
    one_part_a_layer = config.family == "nemotronh"
    latent = config.size("moe_latent_size")
    block = _MLPS.get(config.family, "mlp")
    routed = _EXPERTS.get(config.family, f"{block}.experts.0.up_proj")
    shared = f"{block}.shared_expert{'' if config.family.startswith(('qwen', 'llama')) else 's'}"
    projections = ("gate_proj", "up_proj", "down_proj")[-matrices:]
    found = {} if is_tied(config) else {"lm_head": embedding(config)}
    others = embedding(config) + towers(whole)
    for layer, kind in enumerate(kinds):
        parts: dict[str, int] = {}
        if kind in ("full", "window", "both"):
            parts |= _within("mixer" if one_part_a_layer else "self_attn", _attention(config, kind))
        if kind in ("state", "both"):
            parts |= _within("mixer" if one_part_a_layer else "linear_attn", _state(config))
        if kind == "moe" or (not one_part_a_layer and has_experts(config, layer)):
            parts[routed] = number * matrices * (latent or hidden) * config.size("expert_width")
            parts |= _within(
                block if config.family == "gemma4" else shared,
                dict.fromkeys(projections, hidden * shared_width(config)),
            )
            parts |= {f"{block}.fc{side}_latent_proj": hidden * latent for side in (1, 2) if latent}
            others += hidden * number
        elif kind == "mlp" or not one_part_a_layer:
            dense = shared_width(config) if config.family == "granitemoehybrid" else mlp
            parts |= _within(block, dict.fromkeys(projections, hidden * dense))
        found |= _within(f"layers.{layer}", parts)
    if config.family in _LEARNED_POSITIONS:
        others += config.size("context") * hidden
    return Parameters(found, others)


def _within(module: str, matrices: Mapping[str, int]) -> dict[str, int]:
    return {f"{module}.{name}": size for name, size in matrices.items() if size}


def _attention(config: Config, kind: layers.Kind) -> dict[str, int]:
    hidden, heads, group = config.size("hidden"), config.size("heads"), layers.group(config, kind)
    if layers.is_mla(config):
        plain, rope = config.size("qk_nope_head_dim"), config.size("qk_rope_head_dim")
        value, rank = config.size("v_head_dim") or hidden // heads, config.size("q_lora_rank")
        indexer = config.size("index_head_dim") * (rank * config.size("index_n_heads") + hidden)
        return {
            "q_a_proj": hidden * rank,
            "q_b_proj" if rank else "q_proj": (rank or hidden) * heads * (plain + rope),
            "kv_a_proj_with_mqa": hidden * group.width,
            "kv_b_proj": config.size("kv_lora_rank") * heads * (plain + value),
            "o_proj": heads * value * hidden,
            "indexer.wq_b": indexer,
        }
    gated = config.get(
        "attn_output_gate", config.family.startswith(("qwen3next", "qwen35", "afmoe"))
    )
    output, cached = group.score_width // 2, group.kv_heads * group.width
    return {
        "q_proj": hidden * (group.score_width - (0 if gated else output)),
        "k_proj": hidden * (cached - cached // 2),
        "v_proj": hidden * (cached // 2),
        "o_proj": hidden * output,
    }


def _state(config: Config) -> dict[str, int]:
    hidden = config.size("hidden")
    if heads := config.size("linear_num_value_heads"):
        keys = config.size("linear_num_key_heads") * config.size("linear_key_head_dim")
        width = heads * config.size("linear_value_head_dim")
        return {"in_proj": hidden * 2 * (keys + width + heads), "out_proj": hidden * width}
    width = layers.mamba_width(config)
    groups = config.size("n_groups", "mamba_n_groups") * layers.mamba_depth(config)
    return {
        "in_proj": hidden * 2 * (width + groups),
        "dt_proj": 2 * width * config.size("mamba_dt_rank"),
        "out_proj": hidden * width,
    }
