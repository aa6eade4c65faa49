"""A plan against what real SGLang allocates."""

import re

from support import http

from pdserve.sizing.fit import value_bytes
from pdserve.sizing.source import read_shape

GPT2 = "distilbert/distilgpt2"


def assert_kv_size_is_exact(worker_url, model):
    """For a worker of `model` at TP 1 that was started with --enable-metrics.

    That gauge is the size of the engine's own tensors. Everywhere else it is rounded.
    """
    info = http.get(f"{worker_url}/server_info").json()
    metrics = http.get(f"{worker_url}/metrics").text
    (gib,) = re.findall(r"^sglang:kv_cache_memory_usage_gb\{.*\} (\S+)$", metrics, re.MULTILINE)
    slots = info["max_total_num_tokens"] + info["page_size"]  # one page takes padded writes
    each = value_bytes(info["dtype"], info["kv_cache_dtype"])
    assert float(gib) * 2**30 == slots * read_shape(model, quick=True).kv_bytes(value_bytes=each)
    return info
