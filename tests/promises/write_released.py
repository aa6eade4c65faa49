"""Wrote released/, and is run only with the Python of a checkout of the release, commit 24dcf09.

    python write_released.py FOLDER interface|keys|stored|measurements

`measurements` needs SGLang, since a run on the simulated engine is not kept. What a later version
adds belongs in a folder of its own: never write these files again with today's code.
"""

import dataclasses
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import released_interface
from released_interface import BATCH_RUN, TUNE, batch_client

import pdserve

RELEASE = Path(pdserve.__file__).parent.parent
SCRATCH = Path("/tmp/pdserve-release")  # it shows in what is stored
COMMAND = [sys.executable, "-m", "pdserve"]
SERVED = """\
model: org/tiny
engine: simulated
prefill: {count: 1}
decode: {count: 1}
args: --sim-step-ms 15 --max-running-requests 1
router: {port: 0}
"""
EVERY_KEY = """\
version: 1
model: org/model
name: served
revision: v2
prefill: {count: 2, tp: 2, gpus: "0,1,2,3", ep: 1, args: --chunked-prefill-size 64, env: {A: p}}
decode: {count: 2, tp: 2, gpus: [7, 6, 5, 4], ep: 1, args: {enable-metrics: yes}, env: [A=d]}
direct: {count: 1, tp: 1, gpus: 8, ep: auto, args: [--page-size, 16], env: {A: 010}}
transfer: {backend: Mooncake, force_rdma: true, ib_device: [mlx5_0, mlx5_1], role_switch: false}
args: --context-length 32k
env: {B: no}
trust_remote_code: true
rebalance: {min_prefill: 2, min_decode: 2, window: 1m, cooldown: 0.5h}
device: cpu
engine: sglang
launcher: exec
spare: true
gpu-budget: 9
share_gpus: true
waive: gpu-busy, driver
router:
  host: 0.0.0.0
  port: 8080
  implementation: smg
  args: --policy round_robin
  api_key: $KEY
  allow_unauthenticated: true
admin: {port: 8081}
ports: {prefill: 40000, decode: 41000, direct: 42000, bootstrap: 43000}
timeouts: {stall: 1, cpu_only: 2s, proof: 3m, drain: 4h}
health: {interval: 1, hang: 7, tolerance: 0, max_restarts: 3, stable: 4, reconcile: 5}
"""
TUNED = """\
model: org/tiny
engine: simulated
direct: {count: 1}
gpu_budget: 1
args: --sim-step-ms 100 --max-running-requests 1
router: {port: 0}
"""


def run(words):
    return subprocess.run([*COMMAND, *words.split()], check=True, stdout=subprocess.PIPE).stdout


def wait_for(condition):
    while not condition():
        time.sleep(0.005)


def up():
    process = subprocess.Popen([*COMMAND, "up", "served.yaml"], stdout=subprocess.PIPE)
    assert process.stdout.readline().startswith(b"ready:")
    return process, pdserve.AdminClient("served").status()


def submit(client, file):
    uploaded = client.files.create(file=Path(file), purpose="batch")
    return client.batches.create(
        input_file_id=uploaded.id,
        endpoint="/v1/completions",
        completion_window="99999d",
        metadata={"from": file},
    ).id


def write_rows(file, count):
    with Path(file).open("w") as rows:
        for number in range(count):
            body = {"model": "tiny", "prompt": f"row {number}", "max_tokens": 8}
            row = {"custom_id": f"r{number}", "method": "POST", "url": "/v1/completions"}
            print(json.dumps(row | {"body": body}), file=rows)


def keys():
    Path("every-key.yaml").write_text(EVERY_KEY)
    held = dataclasses.asdict(pdserve.load_topology("every-key.yaml"))
    Path("every-key.json").write_text(json.dumps(held) + "\n")


def stored():
    Path("served.yaml").write_text(SERVED)
    Path("tuned.yaml").write_text(TUNED)
    write_rows("two.jsonl", 2)
    write_rows("rows.jsonl", 16)
    shutil.copytree(RELEASE / "topologies", "topologies")
    Path("host.json").write_bytes(
        run(f"doctor --json --host-file {RELEASE}/tests/hosts/nvlink-pairs.json")
    )
    run(TUNE)

    supervisor, status = up()
    run("bench --requests 4 --concurrency 1 --input-len 8 --output-len 2 --out bench")
    run("scale --decode 2")
    run("assign org/second --direct 1 --tp 2")
    with batch_client(status) as client:
        done = submit(client, "two.jsonl")
        wait_for(lambda: client.batches.retrieve(done).status == "completed")
    run("down")
    supervisor.wait()
    Path("home/stopped").mkdir()
    for name in ("status.json", "lock"):
        shutil.copy(f"home/served/{name}", "home/stopped")

    supervisor, status = up()
    job = subprocess.Popen([*COMMAND, *BATCH_RUN.split(), "--concurrency=1", "--label=run=first"])
    wait_for(lambda: len(list(Path().glob("out.jsonl.chunks/rows-*.jsonl"))) >= 2)
    job.kill()
    job.wait()
    with batch_client(status) as client:
        cut = Path("home/served/batch/batches", submit(client, "rows.jsonl"))
        wait_for(lambda: any(cut.glob("output.chunks/rows-*.jsonl")))
    supervisor.kill()
    supervisor.wait()
    time.sleep(3)  # for its children to follow
    for pattern in ("home/served/logs", "home/served/[ap]*-token", "home/*/processes.json"):
        for path in Path().glob(pattern):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    for path in (*Path().rglob("*.html"), *Path().rglob("*.sock"), *Path().rglob("*.log")):
        path.unlink()


def measurements():
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    topology = pdserve.build_single_node_topology(
        model_path=model,
        prefill_worker_count=0,
        decode_worker_count=0,
        direct_worker_count=1,
        device="cpu",
        router_port=0,
    )
    kept = Path("home/.measurements.jsonl")
    with pdserve.serve(topology):
        for _ in range(30):  # a run that the machine held up is not kept
            if not kept.exists():
                run("bench --requests 3 --concurrency 1 --input-len 32 --output-len 4")
    kept.rename("measurements.jsonl")
    shutil.rmtree("home")


def interface():
    lines = released_interface.today(Path.cwd())
    for path in Path().iterdir():
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    Path("interface.txt").write_text("".join(f"{line}\n" for line in sorted(lines)))


if __name__ == "__main__":
    folder, scratch = Path(sys.argv[1]).absolute(), SCRATCH / sys.argv[2]
    scratch.mkdir(parents=True)
    os.chdir(scratch)
    os.environ["PDSERVE_HOME"] = str(scratch / "home")
    {part.__name__: part for part in (interface, keys, stored, measurements)}[sys.argv[2]]()
    shutil.copytree(scratch, folder, dirs_exist_ok=True)
    shutil.rmtree(scratch)
