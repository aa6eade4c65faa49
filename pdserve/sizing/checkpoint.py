"""The shape of a checkpoint in transformers' layout: a config, and weights beside it."""

import dataclasses
import re

from pdserve.sizing import dimensions, quantization, safetensors_header
from pdserve.sizing.config import Config, parse_json, printable
from pdserve.sizing.repository import Repository
from pdserve.sizing.shape import Shape

MAX_CONFIG = 8 << 20
_INDEX = "model.safetensors.index.json"
_SIDECAR = "hf_quant_config.json"
_MAX_LOCAL_INDEX = 64 << 20
_SMALL_INDEX = 1 << 20
_OTHER_RUNTIMES = re.compile(
    r"\.(bin|pt|pth|gguf|onnx|onnx_data|h5|msgpack|tflite|ot|mlmodel)$", re.IGNORECASE
)


def _config(repository: Repository, file: str, limit: int = MAX_CONFIG) -> Config:
    where = repository.where(file)
    present = file in repository.sizes
    return Config(parse_json(repository.read_whole(file, limit), where) if present else {}, where)


def weight_files(repository: Repository, *, quick: bool = False) -> list[str]:
    """Those that SGLang would load. Some repositories hold the weights twice."""
    top = sorted(file for file in repository.sizes if "/" not in file)
    files = [file for file in top if file.endswith(".safetensors")]
    layouts = {re.sub(r"\d+(?=-of-)", "", file) for file in files}
    small = (repository.sizes.get(_INDEX) or 0) <= _SMALL_INDEX
    if len(layouts) > 1 and small and (not quick or repository.path(_INDEX)):
        listed = map(str, _config(repository, _INDEX).section("weight_map").keys.values())
        if indexed := sorted(set(listed).intersection(files)):
            return indexed
    files = [file for file in files if not file.startswith(("consolidated", "adapter_"))] or files
    return files or [file for file in top if re.fullmatch(r"pytorch_model.*\.bin", file)]


def is_whole(files: list[str]) -> bool:
    """Whether there are weights, and as many shards as their names say."""
    totals = (re.search(r"-of-0*(\d{1,6})\.", file) for file in files)
    return bool(files) and len(files) >= max((int(each[1]) for each in totals if each), default=1)


def read(repository: Repository, config_file: str, *, quick: bool) -> Shape:
    config, sidecar = _config(repository, config_file), _config(repository, _SIDECAR)
    stored_as = quantization.read(config.text_model(), sidecar)
    shape = dimensions.from_config(config, stored_as)
    files = weight_files(repository, quick=quick)
    if is_whole(files):
        shape = _weigh(shape, repository, files, stored_as.bits if stored_as else None, quick)
    else:
        shape = _without_weights(shape, repository, files)
    wanted = (file for file in repository.sizes if "/" not in file)
    missing = [
        repository.sizes[file]
        for file in wanted
        if (file in files or not _OTHER_RUNTIMES.search(file)) and not repository.path(file)
    ]
    here = is_whole(files) and all(map(repository.path, files))
    return dataclasses.replace(
        shape,
        source=repository.name,
        configs={"config.json": config.keys} | ({_SIDECAR: sidecar.keys} if sidecar.keys else {}),
        licence=repository.licence or _licence_in_card(repository),
        download_bytes=None if None in missing else sum(filter(None, missing)),
        local_path=str(repository.root) if here else None,
    )


def _weigh(
    shape: Shape, repository: Repository, files: list[str], bits: int | None, quick: bool
) -> Shape:
    cheap = all(map(repository.path, files)) and len(files) <= 32
    counted = None
    if files[0].endswith(".safetensors") and (cheap or not quick):
        counted = safetensors_header.count(repository, files, layers=shape.layers, bits=bits)
    if counted and counted.params:
        if counted.short_files:
            repository.notes.append(
                f"{counted.short_files} of {len(files)} weight files are truncated: they end "
                "before their tensors do, and will not load until fetched again."
            )
        # Where experts go by another name than `experts`, the config's count of them stands.
        named = counted.expert_params or (shape.expert_params or 0) > counted.params
        plain = "float32" if counted.float32_size * 2 > counted.size else None
        return dataclasses.replace(
            shape,
            params=counted.params if bits or not shape.quantization else shape.params,
            weight_bytes=counted.size,
            expert_params=counted.expert_params if named else shape.expert_params,
            expert_bytes=counted.expert_size if named else shape.expert_bytes,
            dtype=plain or (None if shape.dtype == "float32" else shape.dtype),
            counted_from="headers",
        )
    sizes = [repository.sizes[file] if quick else repository.size(file) for file in files]
    if not all(sizes):
        return shape
    total = sum(filter(None, sizes))
    wide = not shape.quantization and shape.params and total > 3.5 * shape.params
    return dataclasses.replace(
        shape,
        weight_bytes=total,
        dtype="float32" if wide else shape.dtype,
        counted_from="file sizes",
    )


def _without_weights(shape: Shape, repository: Repository, files: list[str]) -> Shape:
    if files:
        repository.notes.append(f"Only {len(files)} of the weight files are in {repository.name}.")
    if not repository.path(_INDEX):
        return shape
    size = _config(repository, _INDEX, _MAX_LOCAL_INDEX).section("metadata").get("total_size")
    # Some indexes were written before the weights were quantised.
    if (
        not isinstance(size, int)
        or not 0 < size < 1 << 46
        or (shape.quantization and shape.weight_bytes)
    ):
        return shape
    return dataclasses.replace(shape, weight_bytes=size, counted_from="file sizes")


def _licence_in_card(repository: Repository) -> str | None:
    if not repository.path("README.md"):
        return None
    card = repository.read("README.md", 0, 64 << 10).decode(errors="replace").split("---")
    front = card[1] if len(card) > 2 and not card[0].strip("\ufeff \r\n") else ""
    found = dict(re.findall(r"^(license(?:_name)?): *['\"]?([\w.+-]+)", front, re.MULTILINE))
    return printable(found.get("license_name") or found.get("license"))
