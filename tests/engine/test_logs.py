from hypothesis import given
from hypothesis import strategies as st

from pdserve.diagnosis.scan import root_error
from pdserve.engine import logs


def test_our_own_probes_are_not_news():
    assert not logs.is_news('INFO: 127.0.0.1:5 - "GET /health HTTP/1.1" 503 Service Unavailable')
    assert logs.is_news("Load weight begin.")


@given(st.text())
def test_no_output_can_drive_a_terminal(output):
    shown = "".join(logs.excerpt(f"\x1b]0;{output}\x07\x1b[2J")) + (root_error(output) or "")
    assert not set(shown) & set("\x1b\x07\x9b")
