"""Generations through a split, and a direct worker's judgement of them.

Greedy text in bfloat16 differs between healthy workers, from the first near tie on. So the direct
worker does not just write its own: it scores the very tokens that the split made, and the two sets
of log-probabilities must agree.
"""

import asyncio
import random
from collections.abc import Sequence
from dataclasses import dataclass

from pdserve.engine.client import Generation, WorkerClient
from pdserve.errors import PdserveError
from pdserve.host import http
from pdserve.supervisor.health.probes import make_prompt, text_error

TOKENS = 8
_PATIENCE = 600.0


@dataclass(frozen=True)
class Sample:
    prompt: list[int]
    made: Generation


def prompts(count: int, length: int = 0) -> list[list[int]]:
    """Random, so that no prefix cache has them. A model continues each from its very beginning."""
    rng, made = random.Random(), []
    for _ in range(count):
        probe = make_prompt(rng, None)
        filler = rng.choices(range(min(probe), max(probe) + 1), k=max(0, length - len(probe)))
        made.append(probe[:-4] + filler + probe[-4:])
    return made


async def generate(url: str, asked: Sequence[list[int]]) -> list[Sample]:
    """All at once, so that they share a batch."""
    async with http.local_session() as session, asyncio.timeout(_PATIENCE):
        client = WorkerClient(session, url)
        made = await asyncio.gather(
            *(client.generate(prompt, TOKENS, lambda: None, scored=True) for prompt in asked)
        )
    for each in made:
        if (len(each.tokens), len(each.logprobs)) != (TOKENS, TOKENS):
            raise PdserveError(
                f"{len(each.tokens)} tokens and {len(each.logprobs)} log-probabilities came back, "
                f"not {TOKENS} of each"
            )
    return list(map(Sample, asked, made))


async def judge(url: str, samples: Sequence[Sample], tolerance: float) -> str:
    """Raises `PdserveError` unless the direct worker at `url` agrees with every sample."""
    async with http.local_session() as session, asyncio.timeout(_PATIENCE):
        client = WorkerClient(session, url)
        scores = [await client.score(each.prompt + each.made.tokens) for each in samples]
    worst = max(
        text_error(each.made.logprobs, scored[-TOKENS:])
        for each, scored in zip(samples, scores, strict=True)
    )
    own = await generate(url, [each.prompt for each in samples])
    same = sum(a.made.tokens == b.made.tokens for a, b in zip(samples, own, strict=True))
    found = (
        f"{same} of {len(samples)} texts are a direct worker's; "
        f"log-probabilities differ by {worst:.3f} at worst, of {tolerance:g} allowed"
    )
    if worst > tolerance:
        raise PdserveError(found)
    return found
