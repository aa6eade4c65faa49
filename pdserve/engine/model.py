"""Where a model's files are, and the child that fetches them."""

import json
import re
from pathlib import Path

from pdserve.errors import UsageError
from pdserve.host.spec import ProcessSpec, python_module
from pdserve.topology.model import SingleNodeTopology


def local_folder(topology: SingleNodeTopology) -> str | None:
    """None for a model that has to be fetched."""
    if topology.engine == "simulated":
        return topology.model_path
    try:
        path = Path(topology.model_path).expanduser()
        if path.exists() or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", topology.model_path):
            return topology.model_path if "://" in topology.model_path else str(path.absolute())
    except (OSError, RuntimeError):  # unreadable, or under an unknown user's home
        return topology.model_path
    return None


def require(topology: SingleNodeTopology, folder: str) -> None:
    """A URL is left to SGLang, which has loaders for some."""
    if topology.engine == "sglang" and "://" not in folder:
        try:
            Path(folder).stat()
        except OSError as error:
            raise UsageError(
                f"cannot read the model {folder}: {error.strerror}\n"
                "  Name a folder, or a hub id such as Qwen/Qwen3-8B."
            ) from None


def vocabulary_size(folder: str) -> int | None:
    try:
        config = json.loads((Path(folder) / "config.json").read_bytes())
        return int(config.get("text_config", config)["vocab_size"])
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return None


def fetch_process(topology: SingleNodeTopology) -> ProcessSpec:
    revision = [topology.revision] if topology.revision else []
    argv = python_module("pdserve.child.fetch", topology.model_path, *revision)
    return ProcessSpec("model", "fetch", argv, dict(topology.env))


def fetch_progress(line: str) -> tuple[int, int] | None:
    match = re.fullmatch(r"progress (\d+) (\d+)", line)
    return (int(match[1]), int(match[2])) if match else None


def fetched_folder(output: str) -> str | None:
    return next(iter(re.findall(r"^folder (.+)$", output, re.M)), None)
