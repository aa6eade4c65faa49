import pytest
from model_files import shape_of
from published_models import FP8

from pdserve.sizing.fit import auto_ep, ep_problem, fit, tp_problem

GIB = 1 << 30


def test_fit():
    def tokens(name, tp, **flags):
        return fit(shape_of(name), card_bytes=140 * GIB, tp=tp, **flags).kv_tokens

    assert not fit(shape_of("Llama-3.1-70B"), card_bytes=80 * GIB, tp=1).fits
    half = fit(shape_of("Llama-3.1-70B"), card_bytes=140 * GIB, tp=2, mem_fraction=0.9)
    assert half.weight_bytes_per_card == pytest.approx(70.6e9, rel=0.01)
    assert half.kv_tokens == pytest.approx((126 * GIB - 70.6e9) / 163_840, rel=0.02)
    assert tokens("Qwen3-32B", 1, kv_dtype="fp8_e4m3") // 2 == tokens("Qwen3-32B", 1)
    assert tokens("Qwen3-32B", 1, quantization="fp8") > tokens("Qwen3-32B", 1)
    assert tokens("Qwen3-32B", 1, kv_dtype="fp4_novel") is None
    # Each rank keeps MLA's whole latent, and one whole KV head at the least.
    for name, each in (("DeepSeek-V3", 70_272), ("Qwen3-30B-A3B", 98_304 // 4)):
        found = fit(shape_of(name), card_bytes=140 * GIB, tp=8)
        assert found.kv_tokens == found.kv_bytes_per_card // each


def test_tensor_and_expert_parallelism():
    assert "28 attention heads" in tp_problem(shape_of("Qwen2.5-7B"), 8)
    assert tp_problem(shape_of("Qwen2.5-7B"), 8, attention_tp=4) is None
    assert "4 KV heads" in tp_problem(shape_of("Qwen2.5-7B"), 7)
    assert tp_problem(shape_of("DeepSeek-V3"), 16) is None
    blocks = shape_of("Qwen3-30B-A3B", **FP8)
    assert tp_problem(blocks, 8) is None
    assert "FP8 blocks" in tp_problem(blocks, 8, ep=1)
    assert "does not divide tp" in ep_problem(blocks, 8, 3)
    assert "no experts" in ep_problem(shape_of("Qwen3-32B"), 8, 8)
    expected = {"Qwen3-32B": 1, "Mixtral-8x7B": 8, "Qwen1.5-MoE-A2.7B": 4, "DeepSeek-V3": 8}
    expected |= {"gpt-oss-120b": 1, "DBRX": 1}
    assert {name: auto_ep(shape_of(name), 8) for name in expected} == expected
