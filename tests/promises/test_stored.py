"""All that the release stored still opens, whole. write_released.py made the files."""

import csv
import dataclasses
import json
import shutil
from pathlib import Path

import pytest
from released_interface import BATCH_RUN, HERE, TUNE, ask, batch_client
from support import Cli, complete, wait_for

import pdserve

RELEASED = HERE / "released"


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """The deployment whose supervisor was killed, started again by today's code."""
    folder = shutil.copytree(RELEASED, tmp_path_factory.mktemp("served") / "copy")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PDSERVE_HOME", str(folder / "home"))
        patch.chdir(folder)
        with pdserve.serve(pdserve.load_topology("served.yaml"), name="served") as deployment:
            yield deployment


@pytest.fixture
def untouched(tmp_path, monkeypatch):
    folder = shutil.copytree(RELEASED, tmp_path / "copy")
    monkeypatch.setenv("PDSERVE_HOME", str(folder / "home"))
    monkeypatch.chdir(folder)


def stored(name):
    return json.loads((RELEASED / name).read_text())


def lines(*files):
    return [json.loads(line) for file in sorted(files) for line in file.read_text().splitlines()]


def like(old, new):
    """`new`, less the fields that `old` does not have."""
    if isinstance(old, dict) and isinstance(new, dict):
        return {key: like(old[key], new[key]) for key in old if key in new}
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return list(map(like, old, new))
    return new


TOPOLOGIES = {
    "topologies/1p1d.yaml": "prefill-0@0 decode-0@1",
    "topologies/2p2d-tp2.yaml": "prefill-0@0,1 prefill-1@2,3 decode-0@4,5 decode-1@6,7",
    "topologies/direct.yaml": "direct-0@0 direct-1@1 direct-2@2 direct-3@3",
    "topologies/mixed.yaml": "prefill-0@0 decode-0@1 decode-1@2 direct-0@3",
    "topologies/mooncake-rdma.yaml": "prefill-0@0,1 decode-0@2,3",
    "topologies/one-gpu.yaml": "prefill-0@0 decode-0@0",
    "topologies/quickstart.yaml": "prefill-0@0 decode-0@1",
    "topologies/two-models.yaml": (
        "Qwen3-32B/prefill-0@0,1 Qwen3-32B/decode-0@2,3 Qwen3-32B/decode-1@4,5 "
        "Qwen3-8B/direct-0@6 Qwen3-8B/direct-1@7"
    ),
    "tune/best.yaml": "direct-0@0",
}


@pytest.mark.parametrize("file", TOPOLOGIES)
def test_a_topology_file_gives_the_same_workers(file):
    workers = pdserve.load_topology(RELEASED / file).workers
    found = " ".join(f"{w.worker_id}@{','.join(map(str, w.gpu_ids))}" for w in workers)
    assert found == TOPOLOGIES[file]


def test_every_key_of_a_topology_file_means_the_same():
    topology = pdserve.load_topology(RELEASED / "every-key.yaml")
    held = stored("every-key.json")
    assert like(held, json.loads(json.dumps(dataclasses.asdict(topology)))) == held


def test_a_host_file():
    inventory = stored("host.json")["inventory"]
    assert len(inventory["gpus"]) == 8
    found = ask("doctor", "--host-file", RELEASED / "host.json")["inventory"]
    assert like(inventory, found) == inventory


@pytest.mark.usefixtures("untouched")
def test_the_status_after_a_stop_and_after_a_kill():
    stopped = stored("home/stopped/status.json")
    assert stopped["state"] == "stopped"
    assert like(stopped, ask("status", "--name", "stopped")) == stopped

    killed = ask("status", "--name", "served")
    assert (killed["state"], killed["pid"]) == ("failed", None)
    models = stored("home/served/status.json")["models"]
    assert [like(*pair) for pair in zip(models, killed["models"], strict=True)] == models
    assert [(w["id"], w["gpu_ids"], w["state"]) for w in killed["workers"]] == [
        ("tiny/prefill-0", [0], "stopped"),
        ("tiny/decode-0", [1], "stopped"),
        ("tiny/decode-1", [2], "stopped"),
        ("org/second/direct-0", [3, 4], "stopped"),
    ]


@pytest.mark.usefixtures("untouched")
def test_events():
    events = lines(RELEASED / "home/served/events.jsonl")
    assert len(events) > 20
    assert like(events, ask("events", "--name", "served")["events"]) == events


@pytest.mark.usefixtures("untouched")
def test_measurements():
    from pdserve.planner.measurements import recorded

    [row] = lines(Path(shutil.copy("measurements.jsonl", "home/.measurements.jsonl")))
    [found] = recorded()
    names = ("model", "gpu", "input_len", "output_len", "concurrency", "ttft_ms", "tpot_ms")
    assert {name: getattr(found, name) for name in names} == {name: row[name] for name in names}
    assert found.layout.roles == {"direct": (1, 1)}


@pytest.mark.slow
@pytest.mark.usefixtures("untouched")
def test_a_tuning_journal_is_resumed_with_no_trial_run_again():
    before, after = stored("tune/result.json"), Cli(Path.cwd()).json(*TUNE.split())
    assert (len(before["trials"]), after["starts"]) == (7, 0)
    for key in ("trials", "winner", "layouts"):
        assert like(before[key], after[key]) == before[key]


@pytest.mark.slow
def test_assignments(served):
    workers = [(w.model, w.role, len(w.gpu_ids)) for w in served.status().workers]
    assert sorted(workers) == [
        ("org/second", "direct", 2),
        ("tiny", "decode", 1),
        ("tiny", "decode", 1),
        ("tiny", "prefill", 1),
    ]
    assert complete(served.router_url, model="org/second")


@pytest.mark.slow
def test_the_batch_apis_files_and_jobs(served):
    folder = RELEASED / "home/served/batch"
    done, cut = (each["record"] for each in lines(*folder.glob("batches/*/record.json")))
    assert (done["status"], cut["status"]) == ("completed", "in_progress")
    with batch_client(served.status()) as client:
        files = [each["record"] for each in lines(*folder.glob("files/*/record.json"))]
        assert len(files) == 3
        for file in files:
            assert like(file, client.files.retrieve(file["id"]).to_dict()) == file
            content = folder / "files" / file["id"] / "content.jsonl"
            assert client.files.content(file["id"]).content == content.read_bytes()
        assert like(done, client.batches.retrieve(done["id"]).to_dict()) == done

        wait_for(lambda: client.batches.retrieve(cut["id"]).status == "completed")
        batch = client.batches.retrieve(cut["id"])
        rows = list(map(json.loads, client.files.content(batch.output_file_id).text.splitlines()))
    assert batch.metadata == {"from": "rows.jsonl"}
    assert_resumed(rows, folder / "batches" / cut["id"] / "output.chunks")


@pytest.mark.slow
@pytest.mark.usefixtures("served")
def test_the_chunks_of_a_batch_run():
    summary = Cli(Path.cwd()).json(*BATCH_RUN.split())
    assert (summary["resumed"], summary["labels"]) == (4, {"run": "first"})
    assert_resumed(lines(Path("out.jsonl")), RELEASED / "out.jsonl.chunks")


def assert_resumed(rows, chunks):
    """An answer has a random id, so one that is equal was not asked for again."""
    assert [(row["custom_id"], row["error"]) for row in rows] == [
        (f"r{n}", None) for n in range(16)
    ]
    kept = lines(*chunks.glob("rows-*.jsonl"))
    assert kept
    assert rows[: len(kept)] == kept


@pytest.mark.slow
@pytest.mark.usefixtures("served")
def test_a_bench_result_can_be_reproduced_and_laid_beside_a_new_one():
    """pdserve never reads one again. People's scripts read old and new alike."""
    old = stored("bench/result.json")
    Cli(Path.cwd()).run(*old["reproduce"].split()[1:], "--out", "again")
    new = json.loads(Path("again/result.json").read_text())
    assert old.keys() <= new.keys()
    for key in ("format", "kind", "model", "workload", "requests", "input_tokens", "output_tokens"):
        assert like(old[key], new[key]) == old[key]
    for name in ("summary.csv", "requests.csv"):
        before, after = (
            next(csv.reader(file.read_text(encoding="utf-8-sig").splitlines()))
            for file in (RELEASED / "bench" / name, Path("again", name))
        )
        assert set(before) <= set(after)
