import pytest

from pdserve.diagnosis.scan import root_error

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
