"""The fractions are those that SGLang 0.5.23 itself resolved, with the card's queries faked."""

import pytest
from model_files import shape_of

from pdserve.planner.cards import CARDS
from pdserve.sizing import capability, resolution, staging
from pdserve.topology.model import Role

H100 = 81559 << 20


@pytest.mark.parametrize(
    ("role", "args", "expected"),
    [
        ("decode", "", 0.874),
        ("prefill", "", 0.836),
        ("prefill", "--chunked-prefill-size 16384", 0.684),
        ("prefill", "--mem-fraction-static=0.5", 0.5),
    ],
)
def test_the_fraction_follows_role_and_chunk(role, args, expected):
    shape = shape_of("Llama-3.1-8B")
    found = resolution.mem_fraction(
        shape, role=Role(role), card_bytes=H100, tp=1, args=args.split()
    )
    assert found == expected


FLOAT8 = {"type": "float", "num_bits": 8}
COMPRESSED = {"quant_method": "compressed-tensors"}


@pytest.mark.parametrize(
    ("section", "expected"),
    [
        ({"quant_method": "fp8"}, "auto"),
        ({"quant_algo": "FP8", "kv_cache_scheme": FLOAT8}, "fp8_e4m3"),
        ({"quant_algo": "FP8", "kv_cache_scheme": "FP8"}, "auto"),
        ({"quant_algo": "NVFP4", "kv_cache_scheme": "FP8"}, "fp8_e4m3"),
        (COMPRESSED | {"kv_cache_scheme": FLOAT8 | {"strategy": "tensor"}}, "fp8_e4m3"),
        (COMPRESSED | {"kv_cache_scheme": FLOAT8 | {"strategy": "attn_head"}}, "auto"),
    ],
)
def test_a_checkpoint_may_declare_its_kv_dtype(section, expected):
    shape = shape_of("Llama-3.1-8B", quantization_config=section)
    assert resolution.kv_dtype(shape, (9, 0)) == expected
    assert resolution.kv_dtype(shape, (9, 0), ["--kv-cache-dtype", "bf16"]) == "bf16"


def test_sparse_attention_takes_fp8_from_blackwell_on():
    shape = shape_of("DeepSeek-V3", index_topk=2048, index_head_dim=128)
    found = [resolution.kv_dtype(shape, card) for card in ((9, 0), (10, 0), None)]
    assert found == ["bfloat16", "fp8_e4m3", "bfloat16"]


def test_capability():
    assert all(capability.of(card.name) for card in CARDS)
    names = {
        "NVIDIA A100-SXM4-40GB": (8, 0),
        "NVIDIA H100 80GB HBM3 MIG 1g.10gb": (9, 0),
        "NVIDIA RTX 4000 Ada Generation": (8, 9),
        "Quadro RTX 4000": (7, 5),
        "NVIDIA RTX A1000": (8, 6),
        "NVIDIA RTX PRO 6000 Blackwell Server Edition": (12, 0),
        "GPU": None,
    }
    assert {name: capability.of(name) for name in names} == names


def test_the_staging_buffer():
    def size(role, tp, **more):
        return staging.size(shape_of("Llama-3.1-8B"), role=role, card_bytes=H100, tp=tp, **more)

    assert size(Role.DECODE, 2) == 4 << 30
    assert size(Role.DECODE, 2, env={"SGLANG_DISAGG_STAGING_POOL_SIZE_MB": "512"}) == 512 << 20
    assert size(Role.PREFILL, 2) == 4 * 8192 * (64 << 10)
    assert size(Role.PREFILL, 2, args=["--kv-cache-dtype", "fp8_e4m3"]) == 1 << 30
    assert staging.lowered(0.874, 4 << 30, H100) == 0.823
