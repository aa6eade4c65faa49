from hypothesis import given
from hypothesis import strategies as st

from pdserve.batch.feed import cut
from pdserve.batch.rows import RowRequest


@given(st.lists(st.tuples(st.integers(1, 5), st.booleans()), max_size=8), st.integers(1, 6))
def test_new_chunks_and_stored_ones_cover_each_row_once(pieces, size):
    done, rows = {}, 0
    for length, stored in pieces:
        done |= {rows: rows + length} if stored else {}
        rows += length
    covered = [position for first, end in done.items() for position in range(first, end)]
    for chunk in cut((RowRequest(str(n), "", b"", None) for n in range(rows)), done, size):
        positions = [int(each.custom_id) for each in chunk.requests]
        assert positions == list(range(chunk.first, chunk.first + len(positions)))
        assert len(positions) <= size
        covered += positions
    assert sorted(covered) == list(range(rows))
