"""What a worker probably has in its prefix cache: what it was sent last."""

import bisect
from collections import OrderedDict

from pdserve.gateway.flow.prompts import PromptOutline

MAX_BLOCKS = 50_000  # about 7 MB


class PrefixIndex:
    def __init__(self) -> None:
        self.size = 0  # bytes of prompts
        self._blocks: OrderedDict[int, int] = OrderedDict()

    def match(self, prompt: PromptOutline) -> float:
        """The share of the prompt that it has."""
        count = bisect.bisect(prompt.blocks, False, key=lambda block: block not in self._blocks)
        return prompt.ends[count - 1] / prompt.size if count else 0

    def add(self, prompt: PromptOutline, capacity: float) -> None:
        """From the end backwards, so that no block is forgotten before those that follow it."""
        known, starts = self._blocks, (0, *prompt.ends)
        for place in reversed(range(len(prompt.blocks))):
            if (block := prompt.blocks[place]) in known:
                known.move_to_end(block)
            else:
                size = known[block] = starts[place + 1] - starts[place]
                self.size += size
        while self.size > capacity or len(known) > MAX_BLOCKS:
            self.size -= known.popitem(last=False)[1]
