from pathlib import Path

from support import REAL, causes, complete, restarts, serve, wait_for

from pdserve.store import Store


def test_bfloat16_raises_no_alarm_and_corrupted_kv_does(tmp_path):
    def probes():
        log = Store(deployment.name).log("decode-0").read_text()
        return log.count("POST /generate")

    flag = tmp_path / "corrupt"
    env = {"PYTHONPATH": str(Path(__file__).parent / "corrupter"), "CORRUPT_WHILE": str(flag)}
    with serve(tmp_path, **REAL, env=env, health={"interval": 0.2}) as deployment:
        wait_for(lambda: probes() >= 20, timeout=300)
        assert "not proved" not in causes(deployment, "deployment")

        flag.touch()
        wait_for(lambda: restarts(deployment), timeout=300)
        flag.unlink()
        assert "wrong text" in causes(deployment, "prefill-0") + causes(deployment, "decode-0")
        wait_for(lambda: deployment.status().state == "ready", timeout=300)
        copied = complete(deployment.router_url, prompt="red fox owl, " * 4 + "red", temperature=0)
        assert copied.startswith(" fox owl")
