"""A node's place in its job, a cluster's replicas, and a rank's command line."""

import asyncio
import json

import pytest
from support import ROOT

from pdserve.cluster import documents
from pdserve.cluster.resources import ReplicaResources, resources_for
from pdserve.errors import UsageError
from pdserve.host import host_file


def direct(tp, **keys):
    return {"model": "m", "direct": {"tp": tp}, "gpu_budget": 64} | keys


def hosts(*gpus):
    return [{"CPU": 8, "GPU": count} for count in gpus]


@pytest.mark.parametrize(
    ("document", "cluster", "replicas", "nodes", "shape"),
    [
        (direct(2), hosts(8, 3, 0), None, None, ReplicaResources(5, 1, {"GPU": 2})),
        (direct(2), hosts(8, 8), 3, None, ReplicaResources(3, 1, {"GPU": 2})),
        (direct(16), hosts(8, 8, 8, 8, 8), None, None, ReplicaResources(2, 2, {"GPU": 8})),
        (direct(16), hosts(6, 6, 6, 6), None, None, ReplicaResources(1, 4, {"GPU": 4})),
        (direct(4), hosts(8, 2), None, 2, ReplicaResources(1, 2, {"GPU": 2})),
        (direct(1, device="cpu"), hosts(0, 0), None, None, ReplicaResources(2, 1, {"CPU": 8})),
        (direct(1, device="cpu"), hosts(0, 0), 4, None, ReplicaResources(4, 1, {"CPU": 4})),
    ],
)
def test_replicas_fill_the_cluster(document, cluster, replicas, nodes, shape):
    assert resources_for(document, cluster, replicas, nodes) == shape


@pytest.mark.parametrize(
    ("document", "cluster", "nodes", "said"),
    [
        (direct(1), hosts(0), None, "no GPUs"),
        (direct(16), hosts(8), None, "room for 0 replicas"),
        (direct(3), hosts(8, 8), 2, "cannot be divided"),
        ({"model": "m", "prefill": {}, "decode": {}}, hosts(1, 1), None, "one undivided worker"),
    ],
)
def test_what_does_not_fit_is_refused(document, cluster, nodes, said):
    with pytest.raises(UsageError, match=said):
        resources_for(document, cluster, None, nodes)


def test_a_model_too_large_for_one_host_is_planned_across_the_fewest(tmp_path, monkeypatch):
    llama_405b = {"architectures": ["LlamaForCausalLM"], "model_type": "llama"}
    llama_405b |= {"hidden_size": 16384, "intermediate_size": 53248, "num_hidden_layers": 126}
    llama_405b |= {"num_attention_heads": 128, "num_key_value_heads": 8, "vocab_size": 128256}
    llama_405b |= {"torch_dtype": "bfloat16", "max_position_embeddings": 8192}
    (tmp_path / "config.json").write_text(json.dumps(llama_405b))
    eight_h100 = host_file.read(ROOT / "tests/hosts/nvswitch.json")
    monkeypatch.setattr(documents, "discover", lambda: eight_h100)
    request = documents.ModelRequest(str(tmp_path))
    document, _ = asyncio.run(documents.planned(request, nodes=None, most_nodes=4))
    assert resources_for(document, hosts(8, 8, 8, 8), None, None) == ReplicaResources(
        2, 2, {"GPU": 8}
    )
    with pytest.raises(UsageError, match="cannot serve"):
        asyncio.run(documents.planned(request, nodes=None, most_nodes=1))
