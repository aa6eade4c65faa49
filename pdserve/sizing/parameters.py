"""Counts parameters from a config alone, for when there are no headers to count them in."""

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
_LEARNED_POSITIONS = ("gpt2", "gptbigcode", "opt")


@dataclass(frozen=True)
class Parameters:
    total: int
    experts: int  # routed ones
    outside_layers: int  # embeddings and towers, which quantisation leaves alone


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
    blocks = routed = 0
    for layer, kind in enumerate(kinds):
        if kind in ("full", "window", "both"):
            blocks += _attention(config, kind)
        if kind in ("state", "both"):
            blocks += _state(config)
        if kind == "moe" or (not one_part_a_layer and has_experts(config, layer)):
            routed += number * matrices * (latent or hidden) * config.size("expert_width")
            blocks += hidden * (number + matrices * shared_width(config) + 2 * latent)
        elif kind == "mlp" or not one_part_a_layer:
            dense = shared_width(config) if config.family == "granitemoehybrid" else mlp
            blocks += matrices * hidden * dense
    outside = embedding(config) * (1 if is_tied(config) else 2) + towers(whole)
    if config.family in _LEARNED_POSITIONS:
        outside += config.size("context") * hidden
    return Parameters(blocks + routed + outside, routed, outside)


def _attention(config: Config, kind: layers.Kind) -> int:
    hidden, heads, group = config.size("hidden"), config.size("heads"), layers.group(config, kind)
    if layers.is_mla(config):
        plain, rope = config.size("qk_nope_head_dim"), config.size("qk_rope_head_dim")
        value, rank = config.size("v_head_dim") or hidden // heads, config.size("q_lora_rank")
        query = (rank or hidden) * heads * (plain + rope) + hidden * rank
        expand = config.size("kv_lora_rank") * heads * (plain + value)
        indexer = config.size("index_head_dim") * (rank * config.size("index_n_heads") + hidden)
        return query + hidden * group.width + expand + heads * value * hidden + indexer
    gated = config.get(
        "attn_output_gate", config.family.startswith(("qwen3next", "qwen35", "afmoe"))
    )
    gate = group.score_width // 2 if gated else 0
    return hidden * (group.score_width + gate + group.kv_heads * group.width)


def _state(config: Config) -> int:
    hidden = config.size("hidden")
    if heads := config.size("linear_num_value_heads"):
        keys = config.size("linear_num_key_heads") * config.size("linear_key_head_dim")
        return hidden * (2 * keys + 3 * heads * config.size("linear_value_head_dim") + 2 * heads)
    width = layers.mamba_width(config)
    groups = config.size("n_groups", "mamba_n_groups") * layers.mamba_depth(config)
    return hidden * (3 * width + 2 * groups) + 2 * width * config.size("mamba_dt_rank")
