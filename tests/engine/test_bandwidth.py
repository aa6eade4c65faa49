import pytest

from pdserve.engine.bandwidth import Transfer, between, shortfall


def page(*ranks):
    names = ("total_mb_count", "total_mb_sum", "latency_ms_sum")
    return "".join(
        f'sglang:kv_transfer_{name}{{tp_rank="{number}"}} {value}\n'
        for number, rank in enumerate(ranks)
        for name, value in zip(names, rank, strict=True)
    )


@pytest.mark.parametrize(
    ("before", "after", "timed"),
    [
        ("", page((1, 2, 500)), Transfer(2 << 20, 0.5)),
        (page((5, 9, 9), (5, 9, 9)), page((6, 10, 19), (6, 10, 259)), Transfer(1 << 20, 0.25)),
        (page((5, 9, 9)), page((7, 10, 19)), None),  # another request got in between
        ("", "", None),
    ],
)
def test_one_transfer_is_timed_by_its_slowest_rank(before, after, timed):
    assert between(before, after) == timed


@pytest.mark.parametrize(
    ("megabytes", "seconds", "transport", "warns"),
    [
        (512, 1, "nvlink", True),
        (512, 1, "tcp", False),
        (512, 0.02, "nvlink", False),
        (1, 5, "nvlink", False),
        (40, 0.05, "nvlink", False),
        (512, 10, "unknown", True),
    ],
)
def test_only_a_large_slow_transfer_warns(megabytes, seconds, transport, warns):
    assert bool(shortfall(Transfer(megabytes << 20, seconds), transport)) == warns
