"""Sorts the GGUF files of a repository into quantisations and projectors, by their names."""

import re
from collections.abc import Iterable

_PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
_LABEL = re.compile(
    r"(?<![a-z0-9])((?:UD-)?(?:[IT]?Q\d(?:_[a-z0-9]{1,3})*|BF16|FP?16|FP?32|[MN][XV]FP4(?:_MOE)?))"
    r"(?![a-z0-9])",
    re.IGNORECASE,
)


def _base(file: str) -> str:
    return file.rpartition("/")[2].lower()


def is_gguf(file: str) -> bool:
    return file.lower().endswith(".gguf")


def is_projector(file: str) -> bool:
    return is_gguf(file) and "mmproj" in _base(file)


def is_importance_matrix(file: str) -> bool:
    """Weights that were quantised with one often say so too, but they also name a quantisation."""
    return "imatrix" in _base(file) and (
        _base(file).startswith("imatrix") or not label(_base(file))
    )


def label(file: str) -> str | None:
    found = _LABEL.findall(unsplit(file))
    return found[-1].upper() if found else None


def unsplit(file: str) -> str:
    return _PART.sub("", file)


def parts_expected(file: str) -> int:
    return int(part[2]) if (part := _PART.search(file)) else 1


def quantisations(files: Iterable[str]) -> list[tuple[str, ...]]:
    """Each one's files, in order."""
    groups: dict[tuple[str, int], list[str]] = {}
    for file in sorted(files):
        if is_gguf(file) and not is_projector(file) and not is_importance_matrix(file):
            groups.setdefault((unsplit(file), parts_expected(file)), []).append(file)
    return [tuple(parts) for parts in groups.values()]
