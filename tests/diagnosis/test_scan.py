"""The files in logs/ are cut down from real SGLang and both routers, with faults provoked."""

import gzip
import json
import time
import tracemalloc
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pdserve.diagnosis import sources
from pdserve.diagnosis.scan import diagnose, diagnose_text
from pdserve.errors import UsageError

LOGS = Path(__file__).parent / "logs"
PROVOKED = {
    "bootstrap": "bootstrap-port-in-use",
    "choice": "flag-value",
    "context": "context-too-long",
    "flag": "unknown-flag",
    "hca": "rdma-unavailable",
    "ib": "ib-device-absent",
    "mem": "weights-do-not-fit",
    "page-decode": "page-size-mismatch",
    "proxy": "http-proxy",
    "sglang-router-metrics": "metrics-port-in-use",
    "sglang-router-port": "port-in-use",
    "smg-metrics": "metrics-port-in-use",
    "smg-port": "port-in-use",
    "tp": "tp-does-not-divide",
}
BUSY = "[2026-03-01 10:00:00] Decode batch, #running-req: 3, #token: 97, token usage: 0.01\n"
STRANGE = "Traceback (most recent call last):\n  File \"a.py\", line 1\n    f()\nKeyError: 'odd'\n"


def real(name):
    return (LOGS / f"{name}.txt").read_bytes().decode()


def codes(findings, severity="error"):
    return [each.code for each in findings if each.severity == severity]


def written(folder, **logs):
    for name, text in logs.items():
        (folder / f"{name}.log").write_text(text)
    return [folder / f"{name}.log" for name in logs]


@pytest.mark.parametrize(("name", "code"), PROVOKED.items())
def test_a_provoked_fault_comes_first(name, code):
    found = codes(diagnose([LOGS / f"{name}.txt"]))
    assert found[0] == code
    assert set(found[1:]) <= {"child-died", "transfer-init", "bootstrap-registration"}


@pytest.mark.parametrize("name", ["healthy-prefill", "healthy-no-warmup", "healthy-router"])
def test_a_healthy_log_has_no_findings(name):
    assert diagnose_text(real(name), name) == []


@pytest.mark.parametrize(
    "wrap",
    [
        "2026-12-25T14:45:07.123456789Z {}".format,
        "2026-12-25T14:45:07.1Z stderr F {}".format,
        "Dec 25 14:45:07 gpu-1 python[77]: {}".format,
        "2026-12-25T16:45:07+0200 gpu-1 python[77]: {}".format,
        "prefill-1  | {}".format,
        "\x1b[36m(Engine pid=41, ip=10.0.0.1)\x1b[0m {}".format,
        "[rank0]: {}".format,
        "0: {}".format,
        "\x1b[31m{}\x1b[0m\r".format,
        lambda line: json.dumps({"log": f"{line}\n", "time": "2026-12-25T14:45:07.1Z"}),
    ],
)
def test_a_collector_changes_nothing(wrap):
    for name in ("tp", "hca", "sglang-router-metrics", "healthy-no-warmup"):
        wrapped = "".join(f"{wrap(line)}\n" for line in real(name).splitlines())
        plain = "\n".join(real(name).splitlines())
        assert diagnose_text(wrapped, "log") == diagnose_text(plain, "log")


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-16"),
        lambda text: text.encode("utf-16-le"),
        lambda text: text.encode("utf-8-sig"),
        lambda text: gzip.compress(text.encode()),
        lambda text: gzip.compress(text.encode("utf-16"))[:-6],
        lambda text: text.encode() + bytes(range(256)) * 2000,
    ],
)
def test_the_way_it_was_saved_changes_nothing(tmp_path, save):
    (tmp_path / "log").write_bytes(save(real("tp")))
    assert diagnose([tmp_path]) == diagnose_text(real("tp"), str(tmp_path / "log"))


@settings(max_examples=25)
@given(st.integers(450, 3000), st.sampled_from(["tp", "hca", "healthy-no-warmup"]))
def test_where_blocks_end_changes_nothing(size, name):
    path = LOGS / f"{name}.txt"
    whole = diagnose([path])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sources, "BLOCK", size)
        assert diagnose([path]) == whole


def test_a_consequence_comes_last_however_early_and_loud(tmp_path):
    echo = "[2026-03-01 10:00:00] Could not fetch prefill parallel info from here\n" * 500
    logs = written(
        tmp_path,
        decode=echo,
        late="[2026-03-01 10:00:09] RuntimeError: Page size mismatch\n",
        early="E0301 10:00:05.1 7 rdma.cpp:1] GID is NULL\n",
    )
    assert codes(diagnose(logs)) == ["bad-gid", "page-size-mismatch", "bootstrap-unreachable"]


def test_a_router_writes_utc_and_a_worker_local_time(tmp_path, monkeypatch):
    logs = written(
        tmp_path,
        router="2026-03-01 01:00:30 ERROR smg::server: Too many open files\n",
        worker="[2026-03-01 10:00:20] CUDA out of memory\n",
    )
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "JST-9")
        time.tzset()
        found = codes(diagnose(logs))
    time.tzset()
    assert found == ["cuda-out-of-memory", "open-files"]


def test_the_zone_of_another_host_is_taken_from_its_log(tmp_path):
    logs = written(
        tmp_path,
        router="2026-03-01 01:00:30 ERROR smg::server: Too many open files\n",
        worker="[1772326801.5] [h:1:0] ucp.c:1 UCX  INFO  up\n[2026-03-01 10:00:02] up\n"
        "[2026-03-01 10:00:20] CUDA out of memory\n",
    )
    assert codes(diagnose(logs)) == ["cuda-out-of-memory", "open-files"]


def test_an_unknown_error_is_quoted_with_its_place():
    hub = STRANGE.replace("KeyError", "huggingface_hub.errors.RemoteEntryNotFoundError")
    (found,) = diagnose_text(hub + "Loading:  50%|#| 1/2 [00:01<00:01]\r" + STRANGE, "w.log")
    assert (found.code, found.severity) == ("unknown-error", "error")
    assert found.evidence == "w.log:8: KeyError: 'odd'"


def test_an_error_that_was_survived_is_a_warning_until_it_recurs():
    assert codes(diagnose_text(STRANGE + BUSY, "log"), "warning") == ["unknown-error"]
    assert diagnose_text(STRANGE + BUSY + STRANGE, "log")[0].evidence.startswith("log:9:")
    assert codes(diagnose_text(f"Scheduler hit an exception: {STRANGE}{BUSY}", "log"))


def test_an_optional_library_that_was_done_without_is_no_error():
    absent = "OSError: libx.so: cannot open shared object file\n"
    ipv6 = "[W301 10:00:00.1 socket.cpp:1] [c10d] errno: 99 - Cannot assign requested address\n"
    assert codes(diagnose_text(absent + ipv6 + BUSY, "log")) == []
    assert codes(diagnose_text(absent + BUSY + absent, "log")) == ["missing-library"]


def test_a_prompt_that_quotes_an_error_is_no_error():
    line = "[2026-03-01 10:00:00] Receive: obj=Req(text='Traceback (most recent call last): "
    assert diagnose_text(line + "CUDA out of memory')\n", "log") == []


def test_an_earlier_run_is_not_blamed_but_an_earlier_life_is(tmp_path):
    def life(minute, text=""):
        begin = f"--- 2026-03-01 10:{minute}:00 pdserve starts x\n"
        return begin + (text and f"[2026-03-01 10:{minute}:30] {text}\n")

    logs = written(
        tmp_path,
        prefill=life(10, "GID is NULL") + life(20, "CUDA out of memory") + life(21),
        decode=life(10) + life(20, "Lost connection with prefill instance"),
    )
    found = diagnose(logs)
    assert codes(found) == ["cuda-out-of-memory", "worker-dead"]
    assert codes(found, "info") == ["bad-gid"]


@pytest.mark.parametrize("age", [1, 2])
def test_an_earlier_run_is_not_blamed_from_a_rotated_log(tmp_path, age):
    begin = "--- 2026-03-01 10:{}:00 pdserve starts x\n".format
    (tmp_path / f"x.log.{age}").write_text(begin(10) + "[2026-03-01 10:10:30] GID is NULL\n")
    (tmp_path / "x.log").write_text(begin(20) + "[2026-03-01 10:20:30] CUDA out of memory\n")
    assert codes(diagnose([tmp_path])) == ["cuda-out-of-memory"]
    (tmp_path / "x.log").write_text("[2026-03-01 10:20:30] CUDA out of memory\n")  # the same life
    assert codes(diagnose([tmp_path])) == ["bad-gid", "cuda-out-of-memory"]


def test_since_skips_the_beginning_and_keeps_line_numbers(tmp_path):
    old = "GID is NULL\n"
    (log,) = written(tmp_path, worker=old + STRANGE)
    (found,) = diagnose([log], since={log: len(old)})
    assert found.evidence.startswith(f"{log}:5:")
    assert len(diagnose([log], since={log: 10**6})) == 2  # it was rotated


def test_memory_is_flat_over_long_logs_and_giant_lines(tmp_path):
    (log,) = written(tmp_path, big=BUSY * 150_000 + "x" * 12_000_000 + " CUDA out of memory\n")
    tracemalloc.start()
    try:
        (found,) = diagnose([log])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 8_000_000
    assert found.evidence.startswith(f"{log}:150001: ...x")
    assert found.evidence.endswith("CUDA out of memory")


def test_an_empty_log_is_not_called_healthy(tmp_path):
    assert codes(diagnose(written(tmp_path, worker="\n")), "info") == ["not-checked"]
    (tmp_path / "worker.log").write_bytes(bytes(range(128, 256)))
    assert codes(diagnose([tmp_path]), "info") == ["not-checked"]


def test_what_cannot_be_read_is_bad_input(tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "a.zip").write_bytes(b"PK\x03\x04 and so on")
    (tmp_path / "a.gz").write_bytes(b"\x1f\x8b" + b"junk" * 10)
    for name, why in {
        "no": "No such",
        "empty": "no logs",
        "a.zip": "Unpack",
        "a.gz": "damaged",
    }.items():
        with pytest.raises(UsageError, match=why):
            diagnose([tmp_path / name])


PARTS = [
    *STRANGE.splitlines(),
    "\n",
    "\r",
    "\x1b]0;",
    "ERROR ",
    "[9999-99-99 99:99:99] ",
    '{"log":',
]
PARTS += ["[0000-01-01 00:00:00] ", "E1399 00:00:00.1 ", "Feb 31 00:00:00 a b: ", "[9999999999.9]"]


@given(st.lists(st.sampled_from([*PARTS, "\x07", "\x9b", "\ud800", "\0", " "]), max_size=30))
def test_any_text_is_read_and_cannot_drive_a_terminal(parts):
    shown = "".join(map(str, diagnose_text("".join(parts), "log")))
    assert not set(shown) & set("\x1b\x07\x9b\r")
