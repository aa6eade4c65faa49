"""Subjects for preflight, made as `up` makes them."""

import dataclasses
import json
import struct

from support import ROOT, write_topology

import pdserve
from pdserve import preflight
from pdserve.engine import command
from pdserve.host import host_file

CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 1536,
    "intermediate_size": 6144,
    "num_hidden_layers": 24,
    "num_attention_heads": 12,
    "num_key_value_heads": 12,
    "max_position_embeddings": 8192,
    "vocab_size": 32000,
    "torch_dtype": "bfloat16",
}


def model(folder, gib=2):
    """Its weights are a hole in the file."""
    folder = folder / "model"
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CONFIG))
    size = gib << 30
    tensor = {"dtype": "BF16", "shape": [size // 2], "data_offsets": [0, size]}
    header = json.dumps({"model.layers.0.mlp.up_proj.weight": tensor}).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(header)) + header)
        file.truncate(file.tell() + size)
    return str(folder)


def host(name="nvswitch", **changes):
    return dataclasses.replace(host_file.read(ROOT / f"tests/hosts/{name}.json"), **changes)


def with_gpus(inventory, **changes):
    gpus = tuple(dataclasses.replace(gpu, **changes) for gpu in inventory.gpus)
    return dataclasses.replace(inventory, gpus=gpus)


def launch(folder, **keys):
    keys = {"engine": "sglang", "gpu_budget": 8} | keys
    keys["model"] = keys.get("model") or model(folder)
    topology = pdserve.load_topology(write_topology(folder, **keys))
    backend = topology.transfer_backend
    if backend == "auto":
        backend = "mooncake" if topology.force_rdma or topology.device == "cpu" else "nixl"
    setting = command.Setting("sglang", backend, tuple("01234567"), (0, 1), {})
    local = keys["model"] if keys["model"].startswith("/") else None
    ports = command.WorkerPorts(1, 2)
    processes = {
        worker.worker_id: command.worker_process(topology, worker, ports, setting, local)
        for worker in topology.workers
    }
    return preflight.Launch(topology, backend, processes, local)


def verdicts(findings):
    return {each.code: str(each.severity) for each in findings}
