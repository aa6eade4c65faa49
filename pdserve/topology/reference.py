"""Rewrites the manual's tables of keys: `python -m pdserve.topology.reference docs/topology.md`."""

import re
import sys
from pathlib import Path

from pdserve.topology import keys, schema
from pdserve.topology.declaration import Key, Node, Section

_TABLES = {
    "model": keys.OWN | keys.SHARED,
    "role": keys.ROLE,
    "host": {name: node for name, node in keys.FILE.items() if name not in keys.MODEL},
}


def refresh(page: str) -> str:
    """Each table stands below a comment that names it."""
    marked = r"(?m)^(<!-- (\w+) keys\b.*\n)(?:\|.*\n)*"
    return re.sub(marked, lambda match: match[1] + _table(_TABLES[match[2]]), page)


def _table(tree: keys.Tree) -> str:
    rows = [("key", "default", "a live change", "meaning"), ("---",) * 4]
    for name, node in keys.walk(tree):
        rows.append((f"`{name}`", _default(node), str(node.on_change), _meaning(node)))
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def _default(node: Node) -> str:
    if isinstance(node, Section):
        return "`true`" if node.default else "`false`"
    if node.shown_default:
        return node.shown_default
    if node.default in (..., None, ()):
        return "required" if node.default is ... else "none"
    return f"`{str(node.default).lower()}{'s' * str(node.kind).startswith('seconds')}`"


def _meaning(node: Node) -> str:
    choices = schema.choices(node) if isinstance(node, Key) and node.kind == "choice" else ()
    one_of = " or ".join(f"`{choice}`" for choice in choices)
    return " ".join(filter(None, (one_of and f"{one_of}.", node.help, node.notes)))


if __name__ == "__main__":
    file = Path(sys.argv[1])
    file.write_text(refresh(file.read_text(encoding="utf-8")), encoding="utf-8")
