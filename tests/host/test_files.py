import pytest
from hypothesis import given
from hypothesis import strategies as st

from pdserve.host.files import LogReader, write_atomically


@given(st.lists(st.text("ab é", max_size=5), max_size=8), st.integers(0, 10))
def test_a_reader_starts_with_the_last_lines(tmp_path, lines, back):
    (tmp_path / "log").write_text("".join(f"{line}\n" for line in lines))
    assert LogReader(tmp_path / "log", back).read() == (lines[-back:] if back else [])


def test_a_failed_write_leaves_the_old_file(tmp_path):
    write_atomically(tmp_path / "state", "old")
    (tmp_path / ".state.new").symlink_to("/dev/full")
    with pytest.raises(OSError, match="No space"):
        write_atomically(tmp_path / "state", "new")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
