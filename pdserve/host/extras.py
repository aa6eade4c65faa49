"""The command that adds an extra to this very installation.

pdserve is not on PyPI, so `pip install 'pdserve[x]'` may find nothing, or a stranger's package.
The installer's own records (PEP 610) say where it came from.
"""

import importlib.metadata
import importlib.util
import json
import re
import shlex
import shutil
import sys
import urllib.parse
from collections.abc import Collection
from pathlib import Path
from typing import Any


def install_command(*extras: str) -> str:
    """One line for a shell, in any folder. It keeps pdserve at the version that is installed."""
    try:
        installed = importlib.metadata.distribution("pdserve")
    except importlib.metadata.PackageNotFoundError:  # a checkout that is only on PYTHONPATH
        checkout = Path(__file__).parents[2]
        return _installer("", checkout) + shlex.join(["-e", f"{checkout}[{','.join(extras)}]"])
    origin = json.loads(installed.read_text("direct_url.json") or "{}")
    url = urllib.parse.urlsplit(origin.get("url", ""))
    path = Path(urllib.parse.unquote(url.path)) if url.scheme == "file" else None
    words = _from_origin(origin, path, ",".join(extras)) or _requirements(installed, extras)
    return _installer(installed.read_text("INSTALLER") or "", path) + shlex.join(words)


def _from_origin(origin: dict[str, Any], path: Path | None, extras: str) -> list[str]:
    if not origin or (path and not path.exists()):
        return []
    inner = origin.get("subdirectory", "")
    if vcs := origin.get("vcs_info"):
        url = f"{vcs['vcs']}+{origin['url']}@{vcs['commit_id']}"
    elif path and origin.get("dir_info", {}).get("editable"):
        return ["-e", f"{path / inner}[{extras}]"]
    elif path and path.is_dir():
        return []  # the folder may have moved on since, and installing it would be an upgrade
    else:
        url = origin["url"]
    return [f"pdserve[{extras}] @ {url}" + (inner and f"#subdirectory={inner}")]


def _requirements(installed: importlib.metadata.Distribution, extras: Collection[str]) -> list[str]:
    """What the extras stand for, which can be installed without pdserve's own source."""
    parts = (line.partition(";") for line in installed.requires or ())
    return [
        requirement.strip()
        for requirement, _, marker in parts
        if any(extra in extras for extra in re.findall(r"extra *== *['\"]([^'\"]+)", marker))
    ]


def _installer(used: str, checkout: Path | None) -> str:
    python = shlex.quote(sys.executable)
    has_pip = importlib.util.find_spec("pip") is not None
    # `make install` keeps a uv of its own if the machine has none.
    uv = "uv" if shutil.which("uv") else checkout and shutil.which(checkout / ".tools/bin/uv")
    if uv and (used.strip() == "uv" or not has_pip):
        return f"{shlex.quote(str(uv))} pip install --python {python} "
    return f"{python} -m ensurepip && " * (not has_pip) + f"{python} -m pip install "
