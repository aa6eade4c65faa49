"""An SGLang plugin that damages the KV which a decode has received, while a file exists."""

import os
from pathlib import Path


def _damage(arrived, queue, *_args, **_kwargs):
    if arrived and Path(os.environ["CORRUPT_WHILE"]).exists():
        pool = queue.scheduler.token_to_kv_pool_allocator.get_kvcache()
        for request in arrived:
            table = queue.scheduler.req_to_token_pool.req_to_token
            slots = table[request.kv.req_pool_idx, : len(request.origin_input_ids)].long()
            # Every value lands one slot off. All the numbers are still plausible ones.
            for layer in pool.v_buffer:
                layer[slots] = layer[slots].roll(1, 0)


def hooks():
    from sglang.srt.plugins.hook_registry import HookRegistry

    HookRegistry.register(
        "sglang.srt.disaggregation.decode.DecodeTransferQueue.pop_transferred", _damage
    )
