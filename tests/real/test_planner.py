"""Plans against what real SGLang allocates."""

import re

from support import SMOL, complete, http, serve

from pdserve.host.discovery import discover
from pdserve.planner.choose import topology_for
from pdserve.sizing import support
from pdserve.sizing.fit import value_bytes
from pdserve.sizing.source import read_shape

MODELS = {"smol": SMOL, "gpt2": "distilbert/distilgpt2"}


def metrics_keys(folder):
    """For a topology. The Prometheus client reads the variable when the fork server imports it."""
    return {"args": {"--enable-metrics": True}, "env": {"PROMETHEUS_MULTIPROC_DIR": str(folder)}}


def assert_kv_size_is_exact(worker_url, model):
    """For a TP 1 worker with `metrics_keys`: everywhere but in this gauge, the size is rounded."""
    info = http.get(f"{worker_url}/server_info").json()
    metrics = http.get(f"{worker_url}/metrics").text
    name = re.escape(info["served_model_name"])  # workers that share the folder show each other's
    (gib,) = set(re.findall(rf'kv_cache_memory_usage_gb{{.*model_name="{name}".*}} (\S+)', metrics))
    slots = info["max_total_num_tokens"] + info["page_size"]  # one page takes padded writes
    each = value_bytes(info["dtype"], info["kv_cache_dtype"])
    assert float(gib) * 2**30 == slots * read_shape(model, quick=True).kv_bytes(value_bytes=each)


def test_planned_workers_start_and_allocate_the_planned_kv_cache(tmp_path):
    models = []
    for name, model in MODELS.items():
        keys, _ = topology_for(model, discover(), device="cpu")
        more = metrics_keys(tmp_path)
        more["args"] |= keys["args"]
        models.append({"model": keys["model"], "name": name, "direct": keys["direct"], **more})
    alone = dict.fromkeys(("model", "prefill", "decode"))
    with serve(tmp_path, **alone, models=models, engine="sglang", device="cpu") as deployment:
        workers = deployment.status().workers
        assert len(workers) == len(MODELS)
        for worker in workers:
            assert complete(deployment.router_url, model=worker.model)
            assert_kv_size_is_exact(worker.url, MODELS[worker.model])


def test_the_list_of_architectures_is_that_of_the_pinned_release():
    assert support.pinned_architectures() == support.installed_architectures()
