from hypothesis import given
from hypothesis import strategies as st

from pdserve.child.keeper import Log
from pdserve.host.files import LogReader


@given(st.lists(st.integers(1, 9), max_size=12))
def test_a_secret_is_masked_wherever_reads_split_it(sizes):
    log, data = Log("/dev/null", ["hunter2hunter2"]), b"hunt hunter2hunter2 and hunter2hunter2\n"
    for size in (*sizes, len(data)):
        log.write(data[:size])
        data = data[size:]
    assert log.tail == b"hunt *** and ***\n"


def test_logs_rotate_and_a_reader_misses_no_line(tmp_path):
    log, reader, seen = (
        Log(str(tmp_path / "a.log"), [], limit=100),
        LogReader(tmp_path / "a.log"),
        [],
    )
    for number in range(200):
        log.write(b"line %d\n" % number)
        while number % 3 == 1 and (lines := reader.read()):
            seen += lines
    assert seen == [f"line {number}" for number in range(200)]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.log", "a.log.1", "a.log.2"]
