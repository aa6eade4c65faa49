"""From a kill to proved again on real SGLang, beside a cold start of one worker by hand."""

import os
import signal
import time

import harness

from pdserve.store import Store


def _cold(folder):
    with harness.ByHand(harness.real(folder)) as script:
        script.workers[1:] = []
        began = time.monotonic()
        script.start_workers()
        return time.monotonic() - began


def _spares_made():
    log = Store("bench").log("spare-0")
    return log.read_text().count("spare is ready") if log.exists() else 0


def _restarts(folder, **keys):
    times = []
    with harness.supervised(harness.real(folder, **keys)) as status:
        for done, victim in enumerate(status["workers"]):
            if keys.get("spare"):
                harness.wait_for(lambda done=done: _spares_made() > done)
            began = time.monotonic()
            os.kill(victim["pid"], signal.SIGKILL)
            harness.wait_for(lambda done=done: harness.restarts() > done)
            harness.wait_for(lambda: harness.status().state == "ready")
            times.append(time.monotonic() - began)
    return times


def restart(folder, _rng):
    cold = _cold(folder)
    print(f"Real SGLang on the CPU. One worker by hand, cold: {cold:.1f} s")
    for name, keys in (("fork", {}), ("exec with a spare", {"launcher": "exec", "spare": True})):
        prefill, decode = _restarts(folder, **keys)
        label = f"{name}: prefill {prefill:.1f} s, decode {decode:.1f} s; the slower"
        harness.verdict(label, max(prefill, decode) / cold, 0.3)
