import pytest
from hypothesis import given
from hypothesis import strategies as st

from pdserve import encoding

CODECS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
LOG = "[2026-01-01 10:00:00] torch.OutOfMemoryError: CUDA out of memory\n" * 3


@given(st.text(st.characters(exclude_categories=["Cs", "Cc"])), st.sampled_from(CODECS))
def test_text_comes_back_from_any_unicode_encoding(text, codec):
    assert encoding.decode(f"a:{text}".encode(codec)) == f"a:{text}"


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize("start", ["", "\x1b[31m", "━━ ", "错误 "])
def test_a_log_is_read_whatever_it_starts_with(codec, start):
    data = (start + LOG).encode(codec)
    assert data.decode(encoding.detect_in_log(data)) == start + LOG


@pytest.mark.parametrize("start", [b"\0" * 5000, b"\0" * 511, b"\1\0\0\0\0\0\0\x41"])
def test_zeros_from_truncation_or_docker_do_not_make_a_log_wide(start):
    assert encoding.detect_in_log(start + LOG.encode()) == "utf-8"
