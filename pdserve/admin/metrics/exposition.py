"""Prometheus's text format: reads it, adds labels, and joins many processes' pages into one."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

_NAME = r"[a-zA-Z_:][a-zA-Z0-9_:]*"
_PAIR = r'([a-zA-Z_][a-zA-Z0-9_]*)="((?:[^"\\]++|\\[\\"n])*+)"'
_NUMBER = r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?|[-+]?Inf|NaN"
_LABEL = re.compile(_PAIR)
_SAMPLE = re.compile(
    rf"(?P<name>{_NAME})(?:\{{(?P<labels>(?:{_PAIR}(?:,|(?=\}})))*+)\}})? +(?P<value>{_NUMBER})"
    r"(?: -?[0-9]+)? *"
)
_HEADING = re.compile(rf"# (HELP|TYPE) ({_NAME}) (.*)")
_PARTS = {"histogram": ("_bucket", "_sum", "_count"), "summary": ("_sum", "_count")}
_KINDS = ("counter", "gauge", *_PARTS)


@dataclass
class Family:
    kind: str = "untyped"
    help: str = ""
    lines: list[str] = field(default_factory=list)


def labels(pairs: Mapping[str, object]) -> str:
    def escaped(value: object) -> str:
        return str(value).replace("\\", r"\\").replace('"', r"\"").replace("\n", r"\n")

    return ",".join(f'{name}="{escaped(value)}"' for name, value in pairs.items())


def samples(text: str, name: str) -> Iterator[tuple[dict[str, str], float]]:
    """Those of one name, with their labels still escaped. It does not parse the others."""
    for line in text.split("\n"):
        if line.startswith(name) and (found := _SAMPLE.fullmatch(line)) and found["name"] == name:
            yield dict(_LABEL.findall(found["labels"] or "")), float(found["value"])


class Page:
    """Each family has one heading, and its samples stand together, whoever they came from."""

    def __init__(self) -> None:
        self._families: dict[str, Family] = {}

    def family(self, name: str, kind: str, help_: str) -> Family:
        return self._families.setdefault(name, Family(kind, help_))

    def take_in(self, text: str, ours: Mapping[str, str]) -> None:
        """A label of theirs that has the name of one of ours becomes `exported_NAME`, as it
        would in Prometheus. One bad line would fail the whole scrape, so it is left out.
        """
        added, clashes = labels(ours), [f'{name}="' for name in ours]
        said: dict[tuple[str, str], str] = {}
        owners: dict[str, str] = {}  # a histogram's or a summary's parts
        for line in text.split("\n"):
            if heading := _HEADING.fullmatch(line):
                what, name, words = heading.groups()
                said[what, name] = words
                if what == "TYPE":
                    owners |= {name + part: name for part in _PARTS.get(words, ())}
            elif sample := _SAMPLE.fullmatch(line):
                name, theirs = owners.get(sample["name"], sample["name"]), sample["labels"] or ""
                kind = said.get(("TYPE", name), "")
                kind = kind if kind in _KINDS else "untyped"
                family = self.family(name, kind, said.get(("HELP", name), ""))
                if any(clash in theirs for clash in clashes):
                    theirs = _without_clashes(theirs, ours)
                if family.kind == kind:
                    both = f"{added},{theirs}".strip(",")
                    family.lines.append(f"{sample['name']}{{{both}}} {sample['value']}")

    def render(self) -> str:
        lines = []
        for name, family in self._families.items():
            if family.lines:
                lines += [f"# HELP {name} {family.help}"] if family.help else []
                lines += [f"# TYPE {name} {family.kind}", *family.lines]
        return "\n".join([*lines, ""])


def _without_clashes(theirs: str, ours: Mapping[str, str]) -> str:
    pairs = dict(_LABEL.findall(theirs))
    for name in ours:
        if name in pairs:
            free = name
            while free in pairs or free in ours:
                free = f"exported_{free}"
            pairs[free] = pairs.pop(name)
    return ",".join(f'{name}="{value}"' for name, value in pairs.items())
