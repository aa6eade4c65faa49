"""Hugging Face's folders on this machine, found from an environment that need not be ours."""

import contextlib
import re
from collections.abc import Mapping
from pathlib import Path


def _home(env: Mapping[str, str]) -> Path:
    caches = env.get("XDG_CACHE_HOME") or f"{env.get('HOME', '~')}/.cache"
    return Path(env.get("HF_HOME") or f"{caches}/huggingface").expanduser()


def hub_folder(env: Mapping[str, str]) -> Path:
    """Where downloads go."""
    given = env.get("HF_HUB_CACHE") or env.get("HUGGINGFACE_HUB_CACHE")
    return Path(given).expanduser() if given else _home(env) / "hub"


def is_offline(env: Mapping[str, str]) -> bool:
    value = env.get("HF_HUB_OFFLINE") or env.get("TRANSFORMERS_OFFLINE") or ""
    return value.upper() in ("1", "ON", "YES", "TRUE")


def token(env: Mapping[str, str]) -> str | None:
    found = env.get("HF_TOKEN") or env.get("HUGGING_FACE_HUB_TOKEN") or ""
    if not found:
        with contextlib.suppress(OSError, ValueError):
            found = Path(env.get("HF_TOKEN_PATH") or _home(env) / "token").expanduser().read_text()
    # An HTTP library quotes a malformed header in its error, token and all.
    return found.strip() if re.fullmatch(r"[!-~]+", found.strip()) else None


def snapshot(repository: str, revision: str | None, env: Mapping[str, str]) -> Path | None:
    """The cached folder of a branch, tag or commit."""
    folder = hub_folder(env) / f"models--{repository.replace('/', '--')}"
    commit = revision or "main"
    with contextlib.suppress(OSError, ValueError):
        if not re.fullmatch(r"[0-9a-f]{40}", commit):
            commit = (folder / "refs" / commit).read_text().strip()
        if re.fullmatch(r"[0-9a-f]{40}", commit) and (folder / "snapshots" / commit).is_dir():
            return folder / "snapshots" / commit
    return None
