import importlib.util
import json
import shutil
from pathlib import Path

import pytest
from support import SMOL


def pytest_collection_modifyitems(items):
    for item in items:
        if Path(__file__).parent in item.path.parents:
            item.add_marker("real")


@pytest.fixture(scope="session", autouse=True)
def _engine_is_installed():
    assert importlib.util.find_spec("sglang"), "these tests need SGLang: run `make install`"


@pytest.fixture(scope="session")
def two_layer_model(tmp_path_factory):
    """A Llama with seeded random weights. Unlike SmolLM2's, its heads divide by two."""
    import numpy as np
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import save_file

    folder = tmp_path_factory.mktemp("model")
    for name in ("tokenizer.json", "tokenizer_config.json", "config.json"):
        shutil.copy(hf_hub_download(SMOL, name), folder / name)
    config = json.loads((folder / "config.json").read_text()) | {
        "hidden_size": 128,
        "intermediate_size": 256,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
    }
    (folder / "config.json").write_text(json.dumps(config))
    shapes = {"embed_tokens": (config["vocab_size"], 128), "norm": (128,)}
    for layer in range(2):
        parts = {"input_layernorm": (128,), "post_attention_layernorm": (128,)}
        parts |= {f"self_attn.{p}_proj": (128 if p in "qo" else 64, 128) for p in "qkvo"}
        parts |= {
            "mlp.gate_proj": (256, 128),
            "mlp.up_proj": (256, 128),
            "mlp.down_proj": (128, 256),
        }
        shapes |= {f"layers.{layer}.{part}": shape for part, shape in parts.items()}
    rng = np.random.default_rng(0)
    weights = {
        f"model.{name}.weight": rng.normal(len(shape) == 1, 0.2, shape).astype("float32")
        for name, shape in shapes.items()
    }
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    return str(folder)
