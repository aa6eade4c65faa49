"""Shapes from configs and from files on this machine."""

import contextlib
import json
import struct

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from model_files import F16, Q4_K, Q8_0, File, gguf, llama_gguf, safetensors, save, shape_of, text
from published_models import FP8, MODELS

from pdserve.sizing.errors import ModelMissingError, UnreadableModelError
from pdserve.sizing.fit import auto_ep, fit, tp_problem
from pdserve.sizing.source import read_model, read_shape

GIB = 1 << 30
LLAMA = MODELS["Llama-3.1-8B"].config
CONFIG = {"config.json": text(LLAMA)}


@pytest.mark.parametrize("name", MODELS)
def test_published_figures(name, tmp_path):
    model = MODELS[name]
    shape = read_shape(save(tmp_path, {"config.json": text(model.config)}))
    assert shape.kv_bytes_per_token == model.kv_bytes_per_token
    assert shape.params == pytest.approx(model.params, rel=0.02)
    if model.active_params:
        assert shape.active_params == pytest.approx(model.active_params, rel=0.02)


def test_quantised_sizes_are_those_of_the_published_checkpoints():
    assert shape_of("gpt-oss-120b").weight_bytes == pytest.approx(60.8 * GIB, rel=0.01)
    awq = {"quant_method": "awq", "bits": 4, "group_size": 128}
    assert shape_of("Qwen3-32B", quantization_config=awq).weight_bytes == pytest.approx(
        19.3e9, rel=0.02
    )
    assert shape_of("Qwen3-32B", **FP8).weight_bytes == pytest.approx(34.3e9, rel=0.01)


INT8 = {
    "quant_method": "compressed-tensors",
    "config_groups": {"all": {"weights": {"type": "int", "num_bits": 8}}},
}


@pytest.mark.parametrize(
    ("section", "entries", "matrices"),
    [
        ({"quant_method": "fp8"}, ["model.layers.1.mlp"], 3),
        ({"quant_method": "fp8"}, ["down_proj"], 32),
        ({"quant_method": "fp8"}, ["mlp.gate", "gate", "lm_head", 7], 0),
        ({"quant_algo": "FP8"}, ["language_model.model.layers.3.mlp*"], 3),
        ({"quant_algo": "FP8"}, ["model.layers.*.mlp"], 96),
        (INT8, [r"re:.*\.[01]\.mlp\.(gate|up)_proj$"], 4),
        (INT8, ["model.layers.0.mlp", "model.layers.1.mlp.up_proj"], 1),
        (INT8, ["re:(.*)*x"], None),
        (INT8, ["re:("], None),
    ],
)
def test_modules_left_unquantised_keep_16_bits(section, entries, matrices):
    whole, some = (
        shape_of("Llama-3.1-8B", quantization_config=section | {"ignore": ignore}).weight_bytes
        for ignore in ([], entries)
    )
    assert some == (None if matrices is None else whole + matrices * 4096 * 14336)


@settings(max_examples=100)
@given(st.lists(st.text("re:*.([?)]\\{1lm", max_size=8) | st.none(), max_size=4))
def test_any_list_of_modules_gives_a_size_in_bounds_or_none(entries):
    def size(**more):
        section = {"quant_method": "fp8", **more}
        return shape_of(
            "Llama-3.1-8B", num_hidden_layers=1, quantization_config=section
        ).weight_bytes

    assert size(ignore=entries) is None or size() <= size(ignore=entries) <= size(ignore=["*"])


def test_windowed_layers_stop_growing():
    shape = shape_of("gpt-oss-120b")
    assert shape.sliding_window == 128
    assert shape.kv_bytes(value_bytes=2, tokens=1000) == 36_864 * (1000 + 128)
    assert shape_of("Qwen2.5-7B").sliding_window is None


def test_what_cannot_be_known_is_unknown():
    novel = shape_of("Llama-3.1-8B", model_type="novel")
    assert (novel.params, novel.weight_bytes, novel.kv_bytes_per_token) == (None, None, 131_072)
    assert shape_of("Llama-3.1-8B", layer_types=["novel"] * 32).kv_bytes_per_token is None
    assert shape_of("Llama-3.1-8B", compress_ratios=[4, 128]).kv_bytes_per_token is None
    assert shape_of("Llama-3.1-8B", quantization_config={"quant_method": "x"}).weight_bytes is None
    assert fit(novel, card_bytes=80 * GIB, tp=1).fits is None


@pytest.mark.parametrize(
    ("changes", "context"),
    [
        ({"rope_scaling": {"type": "linear", "factor": 4}}, 131072),
        ({"rope_scaling": {"factor": 8, "original_max_position_embeddings": 8192}}, 32768),
        ({"max_position_embeddings": None}, None),
    ],
)
def test_context(changes, context):
    assert shape_of("Llama-3.1-8B", **changes).context == context


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_as_windows_saves_it(encoding, tmp_path):
    path = tmp_path / "mine.json"
    path.write_text(json.dumps(LLAMA, indent=2), encoding=encoding, newline="\r\n")
    assert read_shape(str(path)).kv_bytes_per_token == 131_072


def test_headers_are_counted_without_scales_masks_or_draft_layers(tmp_path):
    packed = {"quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 128}}
    tensors = {
        "model.embed_tokens.weight": ("BF16", 100, 64),
        "model.layers.0.mlp.experts.0.up.qweight": ("I32", 64, 16),
        "model.layers.0.mlp.experts.0.up.scales": ("BF16", 1, 128),
        "model.layers.0.attn.bias": ("F32", 64, 64),
        "model.layers.32.mlp.up.qweight": ("I32", 64, 16),
    }
    files = {"config.json": text(MODELS["Mixtral-8x7B"].config | packed)}
    files |= dict.fromkeys(("model.safetensors", "consolidated.safetensors"), safetensors(tensors))
    shape = read_shape(save(tmp_path, files))
    assert (shape.params, shape.active_params) == (6400 + 8192, 6400 + 8192 // 4)
    assert shape.weight_bytes == 12800 + 4096 + 256
    assert (shape.counted_from, shape.notes) == ("headers", ())


def test_missing_shards_and_short_files_are_told(tmp_path):
    whole = safetensors({"a": ("BF16", 100, 100)})
    shape = read_shape(save(tmp_path / "a", CONFIG | {"model-00001-of-00002.safetensors": whole}))
    assert (shape.counted_from, shape.local_path) == ("config", None)
    assert "Only 1 of the weight files" in shape.notes[0]
    short = {"model.safetensors": whole._replace(size=1000)}
    assert "truncated" in read_shape(save(tmp_path / "b", CONFIG | short)).notes[0]


def header(document):
    data = json.dumps(document).encode()
    return struct.pack("<Q", len(data)) + data


GGUF = llama_gguf(Q8_0)[0].start


@pytest.mark.parametrize(
    ("name", "data", "said"),
    [
        ("config.json", b"", "not valid JSON"),
        ("config.json", b"[" * 100_000, "nested too deeply"),
        ("config.json", b"{}", "names no architecture"),
        (
            "config.json",
            text(LLAMA | {"num_hidden_layers": 10**9}).start,
            "num_hidden_layers should",
        ),
        ("config.json", text(LLAMA | {"hidden_size": -1}).start, "hidden_size should"),
        ("config.json", text(LLAMA | {"vocab_size": "many"}).start, "vocab_size should"),
        ("model.safetensors", b"abc", "truncated"),
        ("model.safetensors", header({"a": 1})[:-2], "truncated"),
        ("model.safetensors", b"\xff" * 64, "header claims"),
        ("model.safetensors", b"version https://git-lfs", "Git LFS pointer"),
        ("model.safetensors", header({"a": 1}), "absurd entry"),
        (
            "model.safetensors",
            header({"a": {"dtype": "F32", "shape": [10**12], "data_offsets": [0, 8]}}),
            "absurd entry",
        ),
        ("m.gguf", b"<html>", "does not begin as a GGUF"),
        ("m.gguf", GGUF[:200], "truncated"),
        ("m.gguf", GGUF[:-5], "truncated"),
        ("m.gguf", b"GGUF" + struct.pack("<IQQ", 3, 1 << 60, 1), "tensors and"),
        ("m.gguf", b"GGUF" + struct.pack("<IQQQ", 3, 1, 1, 1 << 60), "absurd"),
        ("m.gguf", b"GGUF" + struct.pack(">IQQ", 3, 1, 1), "little-endian"),
        ("m-00001-of-00002.gguf", GGUF, "only 1 of its 2 parts"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damaged_files_are_named(name, data, said, tmp_path):
    files = (CONFIG if name.endswith("safetensors") else {}) | {name: File(data, len(data))}
    with pytest.raises(UnreadableModelError, match=said) as caught:
        read_shape(save(tmp_path, files))
    assert name in str(caught.value)


def test_a_path_that_is_not_there_is_not_asked_of_the_hub():
    for name in ("./absent", "absent/config.json", "absent.gguf", "", "a\0b"):
        with pytest.raises(ModelMissingError, match="no such file"):
            read_shape(name, env={"HF_HUB_OFFLINE": "1"})


ODD = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 70) | st.floats() | st.text("M*a", max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.just("factor"), inner),
    max_leaves=4,
)
KEYS = {key for model in MODELS.values() for key in model.config} | {"rope_scaling", "moe_layers"}


@settings(max_examples=150)
@given(
    st.sampled_from(list(MODELS)), st.dictionaries(st.sampled_from(sorted(KEYS)), ODD, max_size=3)
)
def test_any_config_gives_a_shape_or_a_message(name, changes):
    with contextlib.suppress(UnreadableModelError):
        shape = shape_of(name, **changes)
        assert (fit(shape, card_bytes=GIB, tp=2).kv_tokens or 0) >= 0
        assert 2 % auto_ep(shape, 2) == 0
        assert tp_problem(shape, 1) is None


@settings(max_examples=60)
@given(at=st.integers(0, 500), noise=st.binary(min_size=1, max_size=8))
def test_any_damage_to_a_gguf_gives_a_shape_or_a_message(at, noise, tmp_path_factory):
    path = tmp_path_factory.getbasetemp() / "noisy.gguf"
    path.write_bytes(GGUF[:at] + noise + GGUF[at + len(noise) :])
    with contextlib.suppress(UnreadableModelError):
        assert read_shape(str(path)).gguf_files == ("noisy.gguf",)


def test_a_folder_of_gguf_quantisations(tmp_path):
    first, second = llama_gguf(F16, parts=2)
    files = {
        "m-Q4_K_M.gguf": llama_gguf(Q4_K)[0],
        "m-Q8_0-imatrix.gguf": llama_gguf(Q8_0)[0],
        "F16/m-F16-00001-of-00002.gguf": first,
        "F16/m-F16-00002-of-00002.gguf": second,
        "mmproj-F16.gguf": File(b"GGUF", 1000),
        "imatrix_unsloth.gguf": File(b"GGUF", 1000),
        "m.imatrix.gguf": File(b"GGUF", 1000),
        "stats.gguf": gguf({"general.type": "imatrix"}, {}),
        "m-Q2_K.gguf": File(GGUF[:100], 100),
    }
    model = read_model(save(tmp_path, CONFIG | files))
    assert [each.quantization for each in model.variants] == ["Q4_K_M", "Q8_0", "F16"]
    assert model.projectors == {"mmproj-F16.gguf": 1000}
    for shape, bits in zip(model.variants, (4.5, 8.5, 16), strict=True):
        assert shape.params == pytest.approx(8.03e9, rel=0.001)
        assert shape.weight_bytes == shape.params * bits / 8
        assert (shape.kv_bytes_per_token, shape.licence) == (131_072, "llama3.1")
        assert ["m-Q2_K.gguf" in note for note in shape.notes] == [True]
    assert read_shape(str(tmp_path / "F16/m-F16-00002-of-00002.gguf")).params == shape.params
    with pytest.raises(ModelMissingError, match="projector"):
        read_shape(str(tmp_path / "mmproj-F16.gguf"))


@pytest.mark.parametrize(
    ("keys", "size"),
    [
        ({"attention.head_count_kv": [0, 0, 0, 8] * 8}, 131_072 // 4),
        ({"attention.head_count_kv": [4, 8] * 16}, None),
        ({"attention.key_length": 256, "attention.value_length": 256}, 262_144),
        ({"attention.kv_lora_rank": 512, "rope.dimension_count": 64}, 32 * 576 * 2),
    ],
)
def test_gguf_attention(keys, size, tmp_path):
    folder = save(tmp_path, {"m.gguf": llama_gguf(F16, **keys)[0]})
    assert read_shape(folder).kv_bytes_per_token == size
