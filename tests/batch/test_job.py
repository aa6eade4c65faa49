"""Whole jobs, in this process, against a scripted server."""

import asyncio
import contextlib
import gzip
import itertools
import json
import threading
from dataclasses import replace

import pytest
from batch_support import chunks, jsonl, parsed, row, texts, write_rows
from support import wait_for

from pdserve.batch import job
from pdserve.batch.chunk_store import ChunkStore
from pdserve.batch.feed import Feed
from pdserve.batch.locations import Location, StoreError
from pdserve.batch.reading import Source
from pdserve.batch.sender import Policy, sending
from pdserve.batch.server import BatchServer
from pdserve.batch.validation import validate
from pdserve.cluster.targets import AtUrl
from pdserve.errors import PdserveError, UsageError

QUICK = Policy(concurrency=4, backoff=0.001, patience=60)
ECHOED = [(f"r{number}", f"row {number}") for number in range(12)]
REFUSAL = (401, {"error": {"message": "no"}})


@pytest.fixture
def run(tmp_path, scripted):
    source = write_rows(tmp_path / "in.jsonl", 12)

    def run(policy=QUICK, output="out.jsonl", model=None, source=source, **options):
        places = Source(Location.at(str(source))), Location.at(str(tmp_path / output))
        target = AtUrl(f"{scripted.url}/v1/", model, "TEST_BATCH_KEY")
        wanted = job.BatchJob(*places, **{"chunk_rows": 3} | options)
        return job.run(wanted, lambda checked: target(checked, policy, print), len)

    return run


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def half_done(run, scripted, out):
    def refuse_the_rest(prompt, _):
        return int(prompt.split()[1]) >= 6 and wait_for(lambda: len(chunks(out)) == 2) and REFUSAL

    scripted.script = refuse_the_rest
    with pytest.raises(PdserveError, match=r"(?s)wants an API key.*same command resumes"):
        run(replace(QUICK, concurrency=1), labels={"team": "a"})
    assert not out.exists()
    scripted.script = lambda *_: None
    scripted.tries.clear()


def test_rows_come_out_in_order_though_the_first_ends_last(run, scripted, out, monkeypatch):
    monkeypatch.setenv("TEST_BATCH_KEY", "secret")
    last = threading.Event()
    scripted.script = lambda prompt, _: (
        last.set() if prompt == "row 11" else prompt == "row 0" and not last.wait(60)
    )
    summary = run()
    assert texts(out.read_text()) == ECHOED
    assert (summary["completed"], summary["failed"], scripted.keys) == (12, 0, {"Bearer secret"})
    assert sorted(path.name for path in out.parent.iterdir()) == ["in.jsonl", "out.jsonl"]


@pytest.mark.parametrize(
    ("reply", "tries", "code"),
    [
        ((400, {"error": {"message": "too long"}}), 1, "http_400"),
        ((404, b"<html>"), 1, "http_404"),
        ((501, {}), 1, "http_501"),
        ((302, {}), 1, "http_302"),
        ((200, b"not JSON"), 1, "invalid_response"),
        ((500, {}), 6, "http_500"),
        ((503, {}), 6, "http_503"),
        ((200, {"choices": [{"finish_reason": "abort"}]}), 6, "aborted"),
        ("drop", 6, "connection_error"),
    ],
)
def test_only_what_is_transient_is_retried(run, scripted, out, reply, tries, code):
    scripted.script = lambda prompt, _: prompt == "row 5" and reply
    summary = run()
    found = texts(out.read_text())
    assert found.pop(5)[1]["code"] == code
    assert found == ECHOED[:5] + ECHOED[6:]
    assert (scripted.tries["row 5"], summary["failed"]) == (tries, 1)
    assert summary["first_error"].startswith(f"r5: {code}")


def test_a_row_that_never_gets_a_reply_times_out(run, scripted, out):
    over = threading.Event()
    scripted.script = lambda prompt, _: prompt == "row 5" and over.wait(60) and "drop"
    run(replace(QUICK, timeout=1, retries=0))
    over.set()
    assert parsed(out.read_text())[5]["error"]["code"] == "timeout"


def test_an_outage_longer_than_any_row_s_retries_fails_no_row(run, scripted, out):
    scripted.script = lambda *_: scripted.tries["row 0"] < 8 and (503, {})
    run()
    assert texts(out.read_text()) == ECHOED


def test_an_outage_without_end_fails_the_job_and_not_its_rows(run, scripted, out):
    scripted.script = lambda *_: (502, {"error": "no workers"})
    with pytest.raises(PdserveError, match=r"has answered nothing for 0\.1 s: no workers"):
        run(replace(QUICK, patience=0.1))
    assert [path.name for path in out.parent.iterdir()] == ["in.jsonl"]


NO_MODEL = (404, {"error": {"message": "No worker available for model 'tiny'"}})
MISROUTED = (400, {"message": "Disaggregated request received without bootstrap room id"})
OUTAGES = [NO_MODEL, MISROUTED, (404, b"nginx"), (403, {}), (302, {}), (200, b"<p>"), (522, {})]


@pytest.mark.parametrize("retries", [0, 5])
@pytest.mark.parametrize("reply", OUTAGES)
def test_a_refusal_that_every_row_gets_for_a_while_fails_none(run, scripted, out, reply, retries):
    scripted.script = lambda *_: 3 < scripted.tries.total() < 60 and reply
    run(replace(QUICK, retries=retries, concurrency=1, backoff=1e-9))
    assert texts(out.read_text()) == ECHOED


@pytest.mark.parametrize("listed", [["tiny"], ["other"], []])
def test_a_model_that_stays_away_fails_the_job_and_keeps_its_chunks(
    run, scripted, out, half_done, listed
):
    scripted.script, scripted.models = lambda *_: NO_MODEL, listed
    with pytest.raises(PdserveError, match=r"(?s)No worker available.*same command resumes"):
        run(replace(QUICK, patience=0.05), model="tiny")
    scripted.script = lambda *_: None
    assert (run(model="tiny")["resumed"], texts(out.read_text())) == (6, ECHOED)


def test_a_mistyped_model_fails_its_row_at_once(run, scripted, tmp_path):
    (source := tmp_path / "two.jsonl").write_text(jsonl([row(0, model="tnyi"), row(1), row(2)]))
    scripted.script = lambda *_: scripted.bodies[-1][1]["model"] == "tnyi" and NO_MODEL
    summary = run(replace(QUICK, concurrency=1), source=source)
    assert (summary["completed"], summary["failed"], scripted.tries["row 0"]) == (2, 1, 1)


@pytest.mark.parametrize("reply", [NO_MODEL, (503, {})])
def test_one_model_s_answers_do_not_hide_another_s_outage(run, scripted, tmp_path, reply):
    scripted.models.append("big")
    source = tmp_path / "two.jsonl"
    source.write_text(jsonl([row(0, model="big"), *map(row, range(1, 300))]))
    away = ("row 0", "Hi")
    scripted.script = lambda prompt, _: prompt in away and scripted.tries["row 0"] < 9 and reply
    assert run(source=source, chunk_rows=300)["failed"] == 0


def test_a_server_that_says_too_many_gets_them_later(run, scripted, out):
    scripted.script = lambda prompt, tries: prompt != "Hi" and tries < 3 and (429, {})
    run(replace(QUICK, concurrency=None, retries=1))
    assert texts(out.read_text()) == ECHOED


def test_numbers_that_json_lacks_do_not_spoil_a_line(run, scripted, out):
    scripted.script = lambda *_: (200, b'{"logprob":\n-Infinity}')
    run()
    assert [each["response"]["body"] for each in parsed(out.read_text())] == [
        {"logprob": None}
    ] * 12


def test_a_resumed_job_sends_only_what_is_left_and_keeps_its_labels(run, scripted, out, half_done):
    summary = run(chunk_rows=5, labels={"try": "2"})
    assert texts(out.read_text()) == ECHOED
    assert set(scripted.tries) == {f"row {number}" for number in range(6, 12)}
    assert (summary["resumed"], summary["labels"]) == (6, {"team": "a", "try": "2"})
    assert json.loads(out.with_suffix(".jsonl.job.json").read_text())["summary"] == summary


def test_chunks_of_another_input_or_model_are_refused_and_kept(run, out, half_done):
    with pytest.raises(UsageError, match="came from the model tiny, not other"):
        run(model="other")
    write_rows(out.with_name("in.jsonl"), 12, temperature=1)
    with pytest.raises(UsageError, match="has changed"):
        run()
    assert len(chunks(out)) == 2
    assert run(restart=True)["resumed"] == 0


def test_a_damaged_chunk_is_made_again(run, out, half_done):
    chunks(out)[0].write_text("{}\n")
    with pytest.raises(PdserveError, match="damaged"):
        run()
    assert run()["resumed"] == 9
    assert texts(out.read_text()) == ECHOED


def test_a_manifest_from_the_future_is_left_alone(run, out, half_done):
    (chunks(out)[0].parent / "job.json").write_text('{"format": 2}')
    with pytest.raises(UsageError, match="newer pdserve"):
        run()
    assert len(chunks(out)) == 2


def test_nothing_is_overwritten_unasked(run, scripted, out):
    out.write_text("mine")
    for options in ({}, {"output": "in.jsonl", "overwrite": True}, {"output": "."}):
        with pytest.raises(UsageError):
            run(**options)
    assert (out.read_text(), scripted.bodies) == ("mine", [])
    run(overwrite=True)
    assert texts(out.read_text()) == ECHOED


def test_an_output_that_appears_meanwhile_is_kept_and_so_is_the_work(run, scripted, out):
    scripted.script = lambda *_: out.write_text("mine") and None
    with pytest.raises(UsageError, match="exists"):
        run()
    assert out.read_text() == "mine"
    run(overwrite=True)
    assert (texts(out.read_text()), scripted.tries.total()) == (ECHOED, 12)


def test_two_jobs_cannot_write_one_output(run, out):
    with ChunkStore(Location.at(str(out))).held(), pytest.raises(PdserveError, match="another job"):
        run()


def test_a_crash_at_any_step_of_storing_is_resumed(run, out, monkeypatch):
    class Crash(BaseException):
        pass

    def crashing(step):
        def counted(*args):
            if next(steps) >= last:
                raise Crash  # also in every handler, as nothing runs after a real one
            return step(*args)

        return counted

    last = -1
    while True:
        last += 1
        steps = itertools.count()
        out.unlink(missing_ok=True)
        try:
            with monkeypatch.context() as patch:
                patch.setattr(Location, "move_to", crashing(Location.move_to))
                patch.setattr(Location, "remove", crashing(Location.remove))
                run(chunk_rows=6)
            break
        except (Crash, BaseExceptionGroup):
            pass
        assert not out.exists() or texts(out.read_text()) == ECHOED
        run()
        assert (texts(out.read_text()), len(list(out.parent.iterdir()))) == (ECHOED, 2)
    assert last >= 8


def test_a_chunk_that_cannot_be_stored_ends_the_job_for_every_lane(tmp_path, scripted):
    checked = validate(Source(Location.at(str(write_rows(tmp_path / "in.jsonl", 2)))))

    async def run(feed):
        async with sending(BatchServer(scripted.url), QUICK) as sender:
            ends = feed.completed(), feed.through(sender)
            return await asyncio.gather(*ends, return_exceptions=True)

    with contextlib.closing(Feed(checked, ChunkStore(Location.at(f"{tmp_path}/gone/out")))) as feed:
        (tmp_path / "gone").write_text("not a folder")
        assert [type(end) for end in asyncio.run(run(feed))] == [StoreError] * 2


def test_plain_prompts_go_to_the_server_s_model(run, scripted, tmp_path):
    (source := tmp_path / "in.txt").write_text("Hello\n")
    run(source=source, output="out.jsonl.gz")
    assert scripted.bodies[0][1] == {"model": "tiny", "max_tokens": 256, "prompt": "Hello"}
    assert texts(gzip.decompress((tmp_path / "out.jsonl.gz").read_bytes())) == [("row-1", "Hello")]
    scripted.models.append("other")
    with pytest.raises(UsageError, match="Pick one with --model"):
        run(source=source)


def test_a_cancelled_lane_stores_its_chunk_and_stays_cancelled(tmp_path, scripted, monkeypatch):
    checked = validate(Source(Location.at(str(write_rows(tmp_path / "in.jsonl", 2)))))
    chunk_store, storing, go = (
        ChunkStore(Location.at(f"{tmp_path}/out")),
        threading.Event(),
        threading.Event(),
    )
    store = chunk_store.store
    monkeypatch.setattr(
        chunk_store, "store", lambda *a: (storing.set(), go.wait(60), store(*a))[-1]
    )

    async def run(feed):
        async with sending(BatchServer(scripted.url), QUICK) as sender:
            lane = asyncio.create_task(feed.through(sender))
            await asyncio.to_thread(storing.wait, 60)
            lane.cancel()
            await asyncio.wait([lane], timeout=0.05)
            go.set()
            await asyncio.wait([lane])
            return lane.cancelled()

    with chunk_store.held(), contextlib.closing(Feed(checked, chunk_store, 2)) as feed:
        assert (asyncio.run(run(feed)), feed.stored) == (True, 2)
