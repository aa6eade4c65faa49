"""A prefix cache as SGLang's: a radix tree of whole pages, whose least used leaf goes first."""

import bisect
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field


@dataclass(eq=False)
class _Branch:
    tokens: Sequence[int]
    parent: "_Branch | None"
    children: dict[int, "_Branch"] = field(default_factory=dict)  # by their first token


class RadixCache:
    def __init__(self, page_size: int = 1) -> None:
        self._page = page_size
        self.flush()

    def flush(self) -> None:
        self.size = 0
        self._root = _Branch((), None)
        self._by_use: OrderedDict[_Branch, None] = OrderedDict()

    def match(self, tokens: Sequence[int]) -> int:
        """How many of the first tokens it holds."""
        branch, found = self._descend(tokens)
        self._touch(branch)
        return found - found % self._page

    def insert(self, tokens: Sequence[int]) -> None:
        tokens = tokens[: len(tokens) - len(tokens) % self._page]
        branch, found = self._descend(tokens)
        if found < len(tokens):
            leaf = branch.children[tokens[found]] = _Branch(tokens[found:], branch)
            branch, self.size = leaf, self.size + len(leaf.tokens)
        self._touch(branch)

    def shrink(self, size: int) -> None:
        while self._by_use and self.size > size:
            leaf, _ = self._by_use.popitem(last=False)
            assert leaf.parent
            del leaf.parent.children[leaf.tokens[0]]
            self.size -= len(leaf.tokens)

    def _descend(self, tokens: Sequence[int]) -> tuple[_Branch, int]:
        branch, found = self._root, 0
        while found < len(tokens) and (child := branch.children.get(tokens[found])):
            common = _common(child.tokens, tokens[found : found + len(child.tokens)])
            if common < len(child.tokens):
                head = branch.children[tokens[found]] = _Branch(child.tokens[:common], branch)
                child.tokens, child.parent = child.tokens[common:], head
                head.children[child.tokens[0]] = child
                return head, found + common
            branch, found = child, found + common
        return branch, found

    def _touch(self, branch: _Branch) -> None:
        """Upwards, so that the least used is always a leaf."""
        while branch.parent:
            self._by_use[branch] = None
            self._by_use.move_to_end(branch)
            branch = branch.parent


def _common(first: Sequence[int], second: Sequence[int]) -> int:
    if first == second:
        return len(first)
    lengths = range(1, min(len(first), len(second)) + 1)
    return bisect.bisect(lengths, False, key=lambda length: first[:length] != second[:length])
