from pdserve.batch.replies import RowReply


def test_retry_after_is_obeyed_within_reason():
    waits = [RowReply.of(429, b"", "", text).retry_after for text in ("2", "9" * 500, "soon")]
    assert waits == [2, 300, 0]
