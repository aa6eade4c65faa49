"""A node's place in its job, a cluster's replicas, and a rank's command line."""

import asyncio
import json

import pytest
from ruamel.yaml import YAML
from support import ROOT

from pdserve.cluster import documents, indexed_job
from pdserve.cluster.documents import private
from pdserve.cluster.indexed_job import IndexedNode
from pdserve.cluster.rank import RankInfo, allocate_rank
from pdserve.cluster.resources import ReplicaResources, resources_for
from pdserve.errors import UsageError
from pdserve.host import host_file

JOB = {"JOB_COMPLETION_INDEX": "1", "NUM_INSTANCES": "2", "MASTER_ADDR": "a.b", "MASTER_PORT": "9"}
SLURM = {"SLURM_NODEID": "2", "SLURM_NNODES": "3", "SLURM_JOB_NODELIST": "gpu[03-04,07],x1"}


def test_kubernetes_and_slurm_give_a_node_its_place():
    assert indexed_job.read(JOB) == IndexedNode(1, 2, "a.b", 9)
    assert indexed_job.read(SLURM) == IndexedNode(2, 3, "gpu03", 6379)
    assert indexed_job.first_host("r[1-2]n[08,10]") == "r1n08"


@pytest.mark.parametrize(
    ("env", "said"),
    [
        ({}, "(?s)NUM_INSTANCES is not set.*JOB_COMPLETION_INDEX is not.*MASTER_ADDR is not"),
        (JOB | {"JOB_COMPLETION_INDEX": "2"}, "from 0 to 1"),
        (JOB | {"NUM_INSTANCES": "two"}, "NUM_INSTANCES is 'two'"),
        (JOB | {"MASTER_PORT": "70000"}, "MASTER_PORT is '70000'"),
        (JOB | {"MASTER_ADDR": "10.0.0.1:6379"}, "with no port"),
        (SLURM | {"SLURM_LOCALID": "1"}, "ntasks-per-node"),
    ],
)
def test_each_variable_is_checked(env, said):
    with pytest.raises(UsageError, match=said):
        indexed_job.read(env)


def test_the_kubernetes_job_sets_what_a_node_reads():
    service, job = YAML(typ="safe").load_all(ROOT / "launch/batch-job.yaml")
    pod = job["spec"]["template"]["spec"]
    env = {each["name"]: each.get("value", "") for each in pod["containers"][0]["env"]}
    member = indexed_job.read(env | {"JOB_COMPLETION_INDEX": "0"})
    assert member.nodes == job["spec"]["completions"] == job["spec"]["parallelism"]
    assert member.leader == f"{job['metadata']['name']}-0.{pod['subdomain']}"
    assert pod["subdomain"] == service["metadata"]["name"]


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


def test_a_rank_holds_its_share_and_is_told_of_the_whole(monkeypatch):
    monkeypatch.delenv("SGLANG_HOST_IP", raising=False)
    document = private(direct(16, engine="simulated", args="--enable-dp-attention --dp-size 2"))
    with allocate_rank(document, RankInfo(1, 2, "127.0.0.3", "127.0.0.2:9")) as allocation:
        spec = allocation.process("direct-0")
    flags = ("--tp-size", "--nnodes", "--node-rank", "--dist-init-addr")
    assert [spec.argv[spec.argv.index(f) + 1] for f in flags] == ["16", "2", "1", "127.0.0.2:9"]
    assert (spec.gpu_ids, spec.env["SGLANG_HOST_IP"]) == (tuple(range(8)), "127.0.0.3")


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
