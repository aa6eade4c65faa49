"""Checks a request for a new batch, and makes its record."""

import json
import re
import time

from pdserve.batch.api_error import ApiError
from pdserve.batch.endpoints import ENDPOINTS
from pdserve.batch.record_store import Record

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_LATER = (
    *("errors", "output_file_id", "error_file_id", "in_progress_at", "finalizing_at"),
    *("completed_at", "failed_at", "expired_at", "cancelling_at", "cancelled_at", "usage", "model"),
)
_KEYS = ("input_file_id", "endpoint", "completion_window", "metadata")


def batch_record(id_: str, body: bytes) -> Record:
    try:
        order = json.loads(body)
        json.dumps(order, ensure_ascii=False).encode()  # half a surrogate pair cannot be sent back
    except (ValueError, RecursionError):
        order = None
    if not isinstance(order, dict):
        raise ApiError(400, "The body must be a JSON object.")
    if unknown := next((k for k in order if k not in _KEYS and order[k] is not None), None):
        raise ApiError(400, f"`{unknown[:80]}` is not supported.", unknown[:80])
    if not isinstance(order.get("input_file_id"), str):
        raise ApiError(400, "`input_file_id` must be a file's id.", "input_file_id")
    if order.get("endpoint") not in ENDPOINTS:
        raise ApiError(400, f"`endpoint` must be one of {', '.join(ENDPOINTS)}.", "endpoint")
    window = re.fullmatch(r"([1-9][0-9]{0,4})([smhd])", str(order.get("completion_window")))
    if window is None:
        fault = "`completion_window` must be a time such as 24h, 90m or 7d."
        raise ApiError(400, fault, "completion_window")
    if not _are_labels(metadata := order.get("metadata")):
        fault = "`metadata` takes up to 16 keys of 64 characters, with strings of up to 512."
        raise ApiError(400, fault, "metadata")
    now = int(time.time())
    return dict.fromkeys(_LATER) | {
        "id": id_,
        "object": "batch",
        "endpoint": order["endpoint"],
        "input_file_id": order["input_file_id"],
        "completion_window": window[0],
        "status": "validating",
        "created_at": now,
        "expires_at": now + int(window[1]) * _UNITS[window[2]],
        "request_counts": {"total": 0, "completed": 0, "failed": 0},
        "metadata": metadata,
    }


def _are_labels(metadata: object) -> bool:
    return metadata is None or (
        isinstance(metadata, dict)
        and len(metadata) <= 16
        and all(len(k) <= 64 and isinstance(v, str) and len(v) <= 512 for k, v in metadata.items())
    )
