"""Reads a model's shape from whatever names it: a hub id, a folder, a config or a GGUF file."""

import contextlib
import dataclasses
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from pdserve.sizing import cache, checkpoint, gguf, gguf_files, repository
from pdserve.sizing.errors import (
    HubUnreachableError,
    ModelMissingError,
    UnreadableModelError,
)
from pdserve.sizing.repository import Repository
from pdserve.sizing.shape import Shape

_CONFIG = "config.json"
_ON_THE_HUB = re.compile(
    r"(?:hf://|https?://(?:huggingface|hf)\.co/)?"
    r"(?P<repository>\w[\w.-]{0,95}(?:/\w[\w.-]{0,95})?)"
    r"(?:/(?:tree|blob|resolve)/(?P<branch>[\w.-]+))?"
    r"(?:/(?P<file>[^@]+\.gguf)|/config\.json|:(?P<label>[\w.-]+))?/?(?:@(?P<revision>\S+))?",
    re.ASCII,
)
_NAME_ONE = "Name a hub id such as Qwen/Qwen3-8B, a folder, a config.json or a GGUF file."


@dataclass(frozen=True)
class ModelShapes:
    variants: tuple[Shape, ...]  # one, or each GGUF quantisation from the smallest up
    projectors: Mapping[str, int | None]  # bytes by file

    @property
    def has_choices(self) -> bool:
        return len(self.variants) > 1


def read_shape(
    model: str,
    *,
    revision: str | None = None,
    env: Mapping[str, str] = os.environ,
    timeout: float = 20,
    quick: bool = False,
) -> Shape:
    """Of several GGUF quantisations, the smallest.

    `quick` takes the cache's word if it has the weights, and else reads no headers from the hub.
    """
    return read_model(model, revision=revision, env=env, timeout=timeout, quick=quick).variants[0]


def read_model(
    model: str,
    *,
    revision: str | None = None,
    env: Mapping[str, str] = os.environ,
    timeout: float = 20,
    quick: bool = False,
) -> ModelShapes:
    model = model.strip()
    path = Path(os.path.abspath(os.path.expanduser(model)))  # noqa: PTH100, PTH111 - neither raises
    if model and os.path.exists(path):  # noqa: PTH110
        return _local(path, quick)
    named = _ON_THE_HUB.fullmatch(model)
    if not named or named["repository"].lower().endswith((".json", ".gguf", ".safetensors")):
        raise ModelMissingError(f"cannot read {model!r}: no such file or folder\n  {_NAME_ONE}")
    revision = revision or named["revision"] or named["branch"]
    found = _remote(
        named["repository"], revision, named["file"] or named["label"], env, timeout, quick
    )
    variants = tuple(dataclasses.replace(shape, revision=revision) for shape in found.variants)
    return dataclasses.replace(found, variants=variants)


def _local(path: Path, quick: bool) -> ModelShapes:
    if path.is_dir():
        return _read(repository.folder(path, str(path)), quick=quick)
    files = repository.folder(path.parent, str(path.parent), depth=0)
    if gguf_files.is_gguf(path.name):
        return _read(files, quick=quick, chosen=path.name)
    if files.read(path.name, 0, 4) == b"GGUF":
        return _gguf(files, [(path.name,)])
    if path.suffix == ".safetensors":
        return _read(files, quick=quick)
    if path.name == _CONFIG:
        return _finish(files, [checkpoint.read(files, _CONFIG, quick=quick)])
    # Weights beside a config of another name need not be its own.
    alone = dataclasses.replace(
        files, sizes={path.name: files.sizes.get(path.name)}, root=path.parent
    )
    shape = checkpoint.read(alone, path.name, quick=quick)
    return _finish(alone, [dataclasses.replace(shape, source=str(path))])


def _remote(
    name: str,
    revision: str | None,
    chosen: str | None,
    env: Mapping[str, str],
    timeout: float,
    quick: bool,
) -> ModelShapes:
    snapshot = cache.snapshot(name, revision, env)
    cached = repository.folder(snapshot, name) if snapshot else None
    if cached and not (_CONFIG in cached.sizes or gguf_files.quantisations(cached.sizes)):
        cached = None
    whole = cached and checkpoint.is_whole(checkpoint.weight_files(cached))
    if cached and whole and quick:
        return _read(cached, quick=quick, chosen=chosen)
    try:
        if cache.is_offline(env):
            raise HubUnreachableError(
                f"cannot read {name}: it is not in the cache, and HF_HUB_OFFLINE is set\n"
                "  Unset it, or name a local folder or config.json."
            )
        from pdserve.sizing.hub import Hub  # httpx takes longer to import than a local plan does

        with contextlib.closing(Hub(name, revision, env, timeout)) as hub:
            hub.open()
            return _read(hub, quick=quick, chosen=chosen)
    except HubUnreachableError:
        if not cached:
            raise
    if not cache.is_offline(env):
        cached.notes.append("The hub could not be reached, so this is read from the cache.")
    found = _read(cached, quick=quick, chosen=chosen)
    unknown = tuple(dataclasses.replace(shape, download_bytes=None) for shape in found.variants)
    return found if whole else dataclasses.replace(found, variants=unknown)


def _read(files: Repository, *, quick: bool, chosen: str | None = None) -> ModelShapes:
    """`chosen` is a GGUF file, or the label of a quantisation."""
    quantisations = gguf_files.quantisations(files.sizes)
    if chosen:
        wanted = [
            parts
            for parts in quantisations
            if chosen in parts or gguf_files.label(parts[0]) == chosen.upper()
        ]
        if not wanted:
            labels = ", ".join(gguf_files.label(each[0]) or each[0] for each in quantisations)
            beside = (
                "is a projector or an importance matrix" if chosen in files.sizes else "is missing"
            )
            raise ModelMissingError(
                f"cannot read {files.where(chosen)}: it {beside}\n"
                f"  The GGUF weights there: {labels or 'none'}."
            )
        return _gguf(files, wanted)
    if _CONFIG in files.sizes and (not quantisations or checkpoint.weight_files(files, quick=True)):
        return _finish(files, [checkpoint.read(files, _CONFIG, quick=quick)])
    if quantisations:
        smallest = min(quantisations, key=lambda parts: sum(files.sizes[f] or 0 for f in parts))
        return _gguf(files, [smallest] if quick else quantisations)
    adapter = "adapter_config.json" in files.sizes
    raise UnreadableModelError(
        f"cannot read {files.name}: it has no config.json and no GGUF weights\n  "
        + ("It is an adapter: name its base model." if adapter else _NAME_ONE)
    )


def _gguf(files: Repository, quantisations: list[tuple[str, ...]]) -> ModelShapes:
    if not (shapes := list(gguf.read(files, quantisations))):
        raise UnreadableModelError(
            f"cannot read {files.name}: no GGUF file there holds a language model's weights\n  "
            + ("\n  ".join(files.notes) or _NAME_ONE)
        )
    return _finish(files, sorted(shapes, key=lambda shape: shape.weight_bytes or 0))


def _finish(files: Repository, shapes: list[Shape]) -> ModelShapes:
    beside = filter(gguf_files.is_projector, files.sizes if shapes[0].gguf_files else ())
    return ModelShapes(
        tuple(
            dataclasses.replace(shape, gated=files.gated, notes=tuple(files.notes))
            for shape in shapes
        ),
        {file: files.sizes[file] for file in sorted(beside)},
    )
