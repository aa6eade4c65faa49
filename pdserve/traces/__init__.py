"""Recorded workloads: Mooncake JSONL, Azure CSV, ShareGPT and plain prompts, told by content."""

from pdserve.traces.reader import read
from pdserve.traces.request import BLOCK_TOKENS, Message, TraceRequest, estimate_tokens

__all__ = ["BLOCK_TOKENS", "Message", "TraceRequest", "estimate_tokens", "read"]
