"""Finds a module, such as `layers.3.mlp.up_proj`, in the lists of a quantisation config."""

import fnmatch
import re
from collections.abc import Callable, Iterable, Mapping

MAX_PATTERNS = 1024
_WRAPPERS = re.compile(r"^(?:(?:model|language_model|backbone)\.)+")
# A stranger's expression could take for ever: these repeat a group, or repeat over four times.
_SLOW = re.compile(r"\)[*+{]|(?:[*+{][^*+{]*){5}")


def _plain(name: str) -> str:
    """Qwen's linear attention stores its input projection in parts. The largest stands for all."""
    return re.sub(r"in_proj_qkvz?$", "in_proj", _WRAPPERS.sub("", name)).rstrip(".")


def matcher(entries: Iterable[object], *, parents: bool) -> Callable[[str], bool] | None:
    """An entry is part of a module's path, a glob, or `re:` and an expression.

    With `parents`, naming a module names those inside it. None if the list cannot be followed.
    """
    texts = {entry for entry in entries if isinstance(entry, str)}
    expressions = {text for text in texts if text.startswith("re:")}
    globs = {_plain(text) for text in texts - expressions if "*" in text}
    paths = {_plain(text) for text in texts - expressions}
    patterns = expressions | globs
    if len(patterns) > MAX_PATTERNS or any(len(text) > 500 for text in patterns):
        return None
    if any(map(_SLOW.search, expressions)):
        return None
    try:
        compiled = [re.compile(text.removeprefix("re:")) for text in expressions]
    except (re.error, OverflowError):
        return None
    either = "|".join(fnmatch.translate(glob + end) for glob in globs for end in ("", ".*"))
    globbed = re.compile(either or "(?!)")

    def matches(name: str) -> bool:
        parts = name.split(".")
        ends = range(1, len(parts) + 1) if parents else [len(parts)]
        return (
            any(".".join(parts[start:end]) in paths for end in ends for start in range(end))
            or bool(globbed.match(name))
            or any(each.match(f"model.{name}") for each in compiled)
        )

    return matches


def lookup(table: Mapping[str, str]) -> Callable[[str], str | None]:
    """The value for a module, or for the nearest one that contains it."""
    plain = {_plain(name): value for name, value in table.items()}

    def find(name: str) -> str | None:
        while name and name not in plain:
            name = name.rpartition(".")[0]
        return plain.get(name)

    return find
