"""A keeper's copy of a log, on a socket that stands in for systemd's journal."""

import socket

from pdserve.child.keeper import Log


def test_whole_lines_arrive_masked_and_a_journal_that_does_not_read_blocks_nothing(tmp_path):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as journal:
        journal.bind(address := str(tmp_path / "j"))
        log = Log(str(file := tmp_path / "m%2Fdecode-0.log"), ["hunter22"], journal=address)
        for part in (b"key hun", b"ter22\r\nnext\n", b"flood\n" * 50_000):
            log.write(part)
        assert [journal.recv(999) for _ in range(2)] == [
            b"SYSLOG_IDENTIFIER=m/decode-0\nMESSAGE=%s\n" % line for line in (b"key ***", b"next")
        ]
    log.write(b"the journal has gone\n")
    assert file.read_text().endswith("flood\nthe journal has gone\n")
