"""Input, output and a model on a real S3 server: SeaweedFS, on loopback."""

import contextlib
import json
import shutil
import subprocess

import pytest
from batch_support import DIRECT, jsonl, row, simulated_texts, texts
from support import ROOT, wait_for

from pdserve.host.ports import PortBook

pytestmark = pytest.mark.slow

KEYS = {"AWS_ACCESS_KEY_ID": "test-key", "AWS_SECRET_ACCESS_KEY": "test-secret"}


@contextlib.contextmanager
def seaweed(folder):
    weed = shutil.which("weed", path=ROOT / ".tools/seaweedfs/bin") or shutil.which("weed")
    assert weed, "these tests need SeaweedFS: run `sh launch/test-tools.sh`"
    credentials = dict(zip(("accessKey", "secretKey"), KEYS.values(), strict=True))
    identity = {"name": "test", "credentials": [credentials], "actions": ["Admin", "Read", "Write"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    with contextlib.closing(PortBook(scatter=True)) as book:
        parts = ("master", "volume", "filer", "s3")
        ports = {f"{part}.port{kind}": book.pick() for part in parts for kind in ("", ".grpc")}
        flags = ports | {
            **dict.fromkeys(("ip", "ip.bind", "s3.ip.bind"), "127.0.0.1"),
            "master.telemetry": "false",
            "master.peers": "none",
            "master.volumeSizeLimitMB": 16,
            "volume.max": 32,
            "volume.minFreeSpace": 0,
            "s3.port.iceberg": 0,
            "s3.config": "s3.json",
            "dir": ".",
        }
        argv = [weed, "-logdir=.", "server", "-s3", *(f"-{k}={v}" for k, v in flags.items())]
        with (
            (folder / "weed.log").open("w") as log,
            subprocess.Popen(argv, cwd=folder, stdout=log, stderr=log) as server,
        ):
            try:
                yield f"http://127.0.0.1:{ports['s3.port']}", server
            finally:
                server.kill()


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    """The synchronous client, since s3fs leaves its session to be closed at exit."""
    import botocore.session
    from botocore.config import Config

    folder = tmp_path_factory.mktemp("s3")
    with seaweed(folder) as (url, server), pytest.MonkeyPatch.context() as patch:
        nowhere = dict.fromkeys(("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"), "/dev/null")
        local = {"AWS_ENDPOINT_URL": url, "AWS_DEFAULT_REGION": "us-east-1", "no_proxy": "*"}
        for name, value in (KEYS | nowhere | local | {"AWS_EC2_METADATA_DISABLED": "true"}).items():
            patch.setenv(name, value)
        for name in ("AWS_PROFILE", "AWS_SESSION_TOKEN", "AWS_ENDPOINT_URL_S3"):
            patch.delenv(name, raising=False)
        once = Config(retries={"max_attempts": 0})
        client = botocore.session.get_session().create_client("s3", config=once)

        def takes_writes():
            assert server.poll() is None, (folder / "weed.log").read_text()
            with contextlib.suppress(Exception):
                client.create_bucket(Bucket="jobs")
            with contextlib.suppress(Exception):
                return client.put_object(Bucket="jobs", Key="ready", Body=b"x")
            return False

        with contextlib.closing(client):
            wait_for(takes_writes, 180)
            yield client


def put(s3, key, text):
    s3.put_object(Bucket="jobs", Key=key, Body=text.encode())


def keys(s3, prefix):
    return [o["Key"] for o in s3.list_objects_v2(Bucket="jobs", Prefix=prefix).get("Contents", [])]


def test_a_killed_job_resumes_from_its_chunks_in_s3_with_its_model_staged_once(cli, s3):
    put(s3, "a/in.jsonl", jsonl(map(row, range(300))))
    put(s3, "models/tiny/config.json", "{}")
    put(s3, "models/tiny/shards/weights", "0123")
    command = ("batch", "run", "s3://jobs/a/in.jsonl", "--output", "s3://jobs/a/out[1].jsonl")
    command += ("--topology", cli.topology(model="s3://jobs/models/tiny", **DIRECT))
    process = cli.start(*command, "--concurrency", 1, "--chunk-size", 2)
    wait_for(
        lambda: (
            process.poll() is not None
            or any(key.endswith(".jsonl") for key in keys(s3, "a/out[1].jsonl.chunks/"))
        )
    )
    assert process.poll() is None, process.communicate()
    process.kill()
    process.wait()
    assert "a/out[1].jsonl" not in keys(s3, "a/")
    (weights,) = cli.folder.glob("home/.models/*/tiny/shards/weights")
    staged = weights.stat().st_mtime_ns

    assert cli.json(*command, "--chunk-size", 100)["resumed"] > 0
    output = s3.get_object(Bucket="jobs", Key="a/out[1].jsonl")["Body"].read()
    assert texts(output) == simulated_texts(300)
    assert [key for key in keys(s3, "a/") if key[-1] != "/"] == ["a/in.jsonl", "a/out[1].jsonl"]
    assert (weights.read_text(), weights.stat().st_mtime_ns) == ("0123", staged)
    assert "exists" in cli.run(*command, code=2).stderr


def test_a_store_s_refusal_is_a_message(cli, s3, scripted, monkeypatch):
    put(s3, "b/in.txt", "Hello\n")
    command = ("batch", "run", "s3://jobs/b/in.txt", "--url", scripted.url, "-o", "s3://jobs/b/out")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong-secret")
    said = cli.run(*command, code=1).stderr
    assert said.startswith("cannot look at s3://jobs/b/in.txt: ")
    assert "wrong-secret" not in said
