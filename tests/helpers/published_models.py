"""Published dimensions, each under its own config's key names, and what they should come to.

Parameters are those of the model cards and papers, or of the hub's count of the checkpoint. KV
bytes are published for Llama 3.1, Qwen3-32B, DeepSeek-V3 and GPT-2 XL. The others are what the
key and value projections of transformers' own implementation give.
"""

from typing import NamedTuple


class Published(NamedTuple):
    config: dict
    params: float
    kv_bytes_per_token: int
    active_params: float | None = None


def config(architecture, model_type, layers, hidden, heads, kv_heads, mlp, vocabulary, **more):
    return {
        "architectures": [f"{architecture}ForCausalLM"],
        "model_type": model_type,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "intermediate_size": mlp,
        "vocab_size": vocabulary,
        "max_position_embeddings": 32768,
        **more,
    }


def experts(key, number, chosen, width=None):
    return {key: number, "num_experts_per_tok": chosen} | (
        {"moe_intermediate_size": width} if width else {}
    )


def nested(architecture, model_type, text, **more):
    return {"architectures": [architecture], "model_type": model_type, "text_config": text, **more}


MLA = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
FP8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
SIGLIP = {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27}
CLIP = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24}

# ruff: noqa: E501
# fmt: off
MODELS = {
    "Llama-2-7B": Published(config("Llama", "llama", 32, 4096, 32, None, 11008, 32000), 6.74e9, 524_288),
    "Llama-3.1-8B": Published(config("Llama", "llama", 32, 4096, 32, 8, 14336, 128256), 8.03e9, 131_072),
    "Llama-3.1-70B": Published(config("Llama", "llama", 80, 8192, 64, 8, 28672, 128256), 70.6e9, 327_680),
    "Qwen2.5-7B": Published(config(
        "Qwen2", "qwen2", 28, 3584, 28, 4, 18944, 152064, sliding_window=131072, use_sliding_window=False,
    ), 7.61e9, 57_344),
    "Qwen3-32B": Published(config("Qwen3", "qwen3", 64, 5120, 64, 8, 25600, 151936, head_dim=128), 32.8e9, 262_144),
    "Mistral-7B": Published(config(
        "Mistral", "mistral", 32, 4096, 32, 8, 14336, 32000, sliding_window=4096,
    ), 7.24e9, 131_072),
    "Phi-3-mini": Published(config("Phi3", "phi3", 32, 3072, 32, 32, 8192, 32064), 3.82e9, 393_216),
    "Gemma-2-9B": Published(config(
        "Gemma2", "gemma2", 42, 3584, 16, 8, 14336, 256000, head_dim=256, sliding_window=4096,
    ), 9.24e9, 344_064),
    "Pythia-6.9B": Published(config("GPTNeoX", "gpt_neox", 32, 4096, 32, None, 16384, 50432), 6.86e9, 524_288),
    "GPT-2-XL": Published({
        "architectures": ["GPT2LMHeadModel"], "model_type": "gpt2", "n_layer": 48, "n_embd": 1600,
        "n_head": 25, "n_positions": 1024, "vocab_size": 50257,
    }, 1.558e9, 307_200),
    "StarCoder": Published({
        "architectures": ["GPTBigCodeForCausalLM"], "model_type": "gpt_bigcode", "n_layer": 40,
        "n_embd": 6144, "n_head": 48, "n_inner": 24576, "n_positions": 8192, "vocab_size": 49152,
        "multi_query": True,
    }, 15.5e9, 20_480),
    "Falcon-7B": Published(config(
        "Falcon", "falcon", 32, 4544, 71, None, None, 65024, multi_query=True, num_kv_heads=71,
    ), 6.92e9, 8192),
    "Falcon-40B": Published(config(
        "Falcon", "falcon", 60, 8192, 128, None, None, 65024, multi_query=True, num_kv_heads=8,
        new_decoder_architecture=True,
    ), 41.3e9, 122_880),
    "Mixtral-8x7B": Published(config(
        "Mixtral", "mixtral", 32, 4096, 32, 8, 14336, 32000, **experts("num_local_experts", 8, 2),
    ), 46.7e9, 131_072, 12.9e9),
    "Qwen1.5-MoE-A2.7B": Published(config(
        "Qwen2Moe", "qwen2_moe", 24, 2048, 16, 16, 5632, 151936, **experts("num_experts", 60, 4, 1408),
        shared_expert_intermediate_size=5632,
    ), 14.3e9, 196_608, 2.7e9),
    "Qwen3-30B-A3B": Published(config(
        "Qwen3Moe", "qwen3_moe", 48, 2048, 32, 4, 6144, 151936, head_dim=128,
        **experts("num_experts", 128, 8, 768),
    ), 30.5e9, 98_304, 3.3e9),
    "DBRX": Published({
        "architectures": ["DbrxForCausalLM"], "model_type": "dbrx", "n_layers": 40, "d_model": 6144,
        "n_heads": 48, "max_seq_len": 32768, "vocab_size": 100352, "attn_config": {"kv_n_heads": 8},
        "ffn_config": {"ffn_hidden_size": 10752, "moe_num_experts": 16, "moe_top_k": 4},
    }, 132e9, 163_840, 36e9),
    "GLM-4.5-Air": Published(config(
        "Glm4Moe", "glm4_moe", 46, 4096, 96, 8, 10944, 151552, head_dim=128, n_shared_experts=1,
        **experts("n_routed_experts", 128, 8, 1408), first_k_dense_replace=1,
    ), 106e9, 188_416),
    "gpt-oss-120b": Published(config(
        "GptOss", "gpt_oss", 36, 2880, 64, 8, 2880, 201088, head_dim=64, sliding_window=128,
        **experts("num_local_experts", 128, 4), layer_types=["sliding_attention", "full_attention"] * 18,
        quantization_config={"quant_method": "mxfp4"},
    ), 116.8e9, 73_728),
    "DeepSeek-V2-Lite": Published(config(
        "DeepseekV2", "deepseek_v2", 27, 2048, 16, 16, 10944, 102400, **MLA, q_lora_rank=None,
        **experts("n_routed_experts", 64, 6, 1408), n_shared_experts=2, first_k_dense_replace=1,
    ), 15.7e9, 31_104),
    "DeepSeek-V3": Published(config(
        "DeepseekV3", "deepseek_v3", 61, 7168, 128, 128, 18432, 129280, **MLA, q_lora_rank=1536, **FP8,
        **experts("n_routed_experts", 256, 8, 2048), n_shared_experts=1, first_k_dense_replace=3,
    ), 671e9, 70_272, 37e9),
    "Qwen3-Next-80B": Published(config(
        "Qwen3Next", "qwen3_next", 48, 2048, 16, 2, 5120, 151936, head_dim=256, full_attention_interval=4,
        **experts("num_experts", 512, 10, 512), shared_expert_intermediate_size=512,
        linear_num_key_heads=16, linear_num_value_heads=32, linear_key_head_dim=128,
        linear_value_head_dim=128, linear_conv_kernel_dim=4,
    ), 80e9, 24_576),
    "Jamba": Published(config(
        "Jamba", "jamba", 32, 4096, 32, 8, 14336, 65536, attn_layer_period=8, attn_layer_offset=4,
        **experts("num_experts", 16, 2), expert_layer_period=2, expert_layer_offset=1,
        mamba_expand=2, mamba_d_state=16, mamba_d_conv=4, mamba_dt_rank=256,
    ), 52e9, 16_384, 12e9),
    "Nemotron-3-Nano": Published(config(
        "NemotronH", "nemotron_h", 52, 2688, 32, 2, 1856, 131072, head_dim=128, n_groups=8,
        hybrid_override_pattern="MEMEM*E" * 5 + "MEMEMEM*EMEMEMEME", mamba_num_heads=64,
        **experts("n_routed_experts", 128, 6, 1856), moe_shared_expert_intermediate_size=3712,
        mamba_head_dim=64, ssm_state_size=128, conv_kernel=4,
    ), 31.6e9, 6144, 3.6e9),
    "Gemma-3-4B": Published(nested("Gemma3ForConditionalGeneration", "gemma3", {
        "model_type": "gemma3_text", "num_hidden_layers": 34, "hidden_size": 2560,
        "intermediate_size": 10240, "sliding_window": 1024,
    }, vision_config=SIGLIP), 4.3e9, 139_264),
    "LLaVA-1.5-7B": Published(nested("LlavaForConditionalGeneration", "llava", {
        "model_type": "llama", "vocab_size": 32064, "max_position_embeddings": 4096,
    }, vision_config=CLIP), 7.06e9, 524_288),
    "Llama-4-Scout": Published(nested("Llama4ForConditionalGeneration", "llama4", config(
        "Llama4", "llama4_text", 48, 5120, 40, 8, 8192, 202048, head_dim=128, intermediate_size_mlp=16384,
        **experts("num_local_experts", 16, 1), attention_chunk_size=8192,
    ), vision_config={"hidden_size": 1408, "intermediate_size": 5632, "num_hidden_layers": 34},
    ), 109e9, 196_608),
}
# fmt: on
