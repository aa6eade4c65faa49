"""Reading signs of life, progress and failure."""

import math
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pdserve.diagnosis.scan import root_error
from pdserve.engine import logs
from pdserve.process.tree import Usage
from pdserve.supervisor.health.probe_timeout import Wait
from pdserve.supervisor.health.probes import make_prompt, text_error
from pdserve.supervisor.processes.startup import Patience
from pdserve.topology.model import Timeouts


@pytest.mark.parametrize(
    ("news", "each_10_seconds", "gives_up_at"),
    [
        (False, Usage(), 300),
        (False, Usage(cpu_seconds=0.2, bytes_read=20_000), 300),  # it only answers our probes
        (False, Usage(cpu_seconds=10), 1800),
        (False, Usage(bytes_read=10 << 20), None),
        (False, Usage(resident=100 << 20), None),
        (True, Usage(), None),
    ],
)
def test_a_start_is_given_up_only_for_lack_of_progress(news, each_10_seconds, gives_up_at):
    patience = Patience(Timeouts())
    late = (t for t in range(10, 86400, 10) if patience.spend(10, news, Usage(), each_10_seconds))
    assert next(late, None) == gives_up_at


@pytest.mark.parametrize(
    ("busy_until", "later_probe", "stuck_at"),
    [
        ({}, None, 12),
        ({"p": 100}, None, 112),
        ({"p": 999}, (10, 11), 15),  # overtaken, so the prefill's queue is not the reason
        ({"p": 100}, (1, 99), 112),  # they began too close together to tell
        ({"d": 50, "p": 100}, (10, 11), 112),  # it was still waiting for the decode then
    ],
)
def test_a_queue_excuses_a_probe_until_a_later_one_gets_through(busy_until, later_probe, stuck_at):
    def stuck(now):
        passed = {"p": later_probe} if later_probe and now >= later_probe[1] else {}
        return wait.is_stuck(now, [w for w, end in busy_until.items() if now <= end], passed)

    wait = Wait(patience=12, heard_at=0)
    assert next(filter(stuck, range(500))) == stuck_at


def test_our_own_probes_are_not_news():
    assert not logs.is_news('INFO: 127.0.0.1:5 - "GET /health HTTP/1.1" 503 Service Unavailable')
    assert logs.is_news("Load weight begin.")


HARMLESS = "Traceback (most recent call last):\n  File 'a'\nhub.EntryNotFoundError: 404\n"
FATAL = (
    "[TP0] Scheduler hit an exception: Traceback (most recent call last):\n"
    "  File 'b'\n    raise ValueError(x)\n"
    "\x1b[31mtorch.OutOfMemoryError: CUDA out of memory\x1b[0m\n"
)
ECHO = "Traceback (most recent call last):\n  File 'c'\nEOFError\n"


@pytest.mark.parametrize(
    ("output", "error"),
    [
        (HARMLESS + FATAL + ECHO, "torch.OutOfMemoryError: CUDA out of memory"),
        (HARMLESS + ECHO, "EOFError"),
        (
            "usage: x\nsglang serve: error: unrecognized: --x\n",
            "sglang serve: error: unrecognized: --x",
        ),
        ("Ignore import error when loading a model\n", None),
    ],
)
def test_the_real_error_is_found(output, error):
    assert root_error(output) == error


def test_an_old_traceback_is_not_blamed_for_a_kill():
    assert root_error(HARMLESS, marked_only=True) is None


@given(st.text())
def test_no_output_can_drive_a_terminal(output):
    shown = "".join(logs.excerpt(f"\x1b]0;{output}\x07\x1b[2J")) + (root_error(output) or "")
    assert not set(shown) & set("\x1b\x07\x9b")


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
