"""Reading signs of life, progress and failure."""

import math
import random

from hypothesis import given
from hypothesis import strategies as st

from pdserve.supervisor.health.probes import make_prompt, text_error


@given(st.randoms(), st.none() | st.integers(3, 200_000))
def test_probe_prompts_stay_within_the_vocabulary(rng, vocabulary):
    assert all(0 < token < (vocabulary or 3000) for token in make_prompt(rng, vocabulary))


def test_probe_prompts_do_not_repeat():
    rng = random.Random(0)
    assert len({tuple(make_prompt(rng, None)[:4]) for _ in range(1000)}) == 1000


def test_text_is_judged_by_the_tokens_that_came_from_transferred_kv():
    assert text_error([-9, -1, -2], [0, -1, -2]) == 0
    assert text_error([0, -1, -2], [0, -4, -1]) == 2
    assert text_error([0, math.nan], [0, -1]) == math.inf
