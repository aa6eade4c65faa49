"""Diagnosis of a 1 GB log beside `grep`, and preflight beside `pdserve validate`."""

import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import harness

GIGABYTE = 10**9
ROUNDS = 9
DIAGNOSE = (
    "import sys, pathlib, pdserve.diagnosis.scan as scan\n"
    "assert 'cuda-out-of-memory' in [f.code for f in scan.diagnose([pathlib.Path(sys.argv[1])])]\n"
    # A child's rusage would count the memory of the process that forked it.
    "print(open('/proc/self/status').read().partition('VmHWM:')[2].split()[0])"
)
GREP = ["grep", "-ciE", "error|traceback|fail|exception|out of memory"]


def serving(rng):
    at = f"[2026-03-01 10:{rng.randrange(60):02}:{rng.randrange(60):02} TP0]"
    return (
        f"{at} Decode batch, #running-req: {rng.randrange(99)}, #token: {rng.randrange(10**5)}, "
        f"token usage: {rng.random():.2f}, cuda graph: True, gen throughput (token/s): 912.40\n"
        f'{at} INFO:     127.0.0.1:{rng.randrange(65536)} - "POST /generate HTTP/1.1" 200 OK\n'
    )


def flood(rng):
    return (
        f"[2026-03-01 10:00:00 TP0] Prefill transfer failed for rid={rng.getrandbits(128):x} "
        "with exception KVTransferError: Decode instance could be dead\n"
    )


def run(argv):
    """Seconds, and what it printed."""
    began = time.perf_counter()
    output = subprocess.run(argv, check=True, stdout=subprocess.PIPE).stdout
    return time.perf_counter() - began, output


def diagnosis(log, lines):
    rng = random.Random(0)
    chunk = "".join(lines(rng) for _ in range(5000)).encode()
    results = []
    for size in (GIGABYTE // 100, GIGABYTE):
        with log.open("wb") as file:
            file.writelines(chunk for _ in range(size // len(chunk) + 1))
            file.write(b"torch.OutOfMemoryError: CUDA out of memory\n")
        results.append(run([sys.executable, "-c", DIAGNOSE, log]))
    (_, small), (seconds, large) = results
    small, large = int(small) / 1024, int(large) / 1024
    grep, _ = run([*GREP, log])
    name = f"1 GB, {lines.__name__}"
    harness.verdict(f"{name}: {seconds:.1f} s, against grep's {grep:.1f} s", seconds / grep, 5)
    harness.verdict(f"{name}: {large:.0f} MB, against {small:.0f} MB for 10 MB", large / small, 1.1)


def preflight():
    file = harness.ROOT / "topologies/quickstart.yaml"
    commands = [[harness.PDSERVE, verb, file] for verb in ("validate", "doctor")]
    rounds = [[run(argv)[0] for argv in commands] for _ in range(ROUNDS + 1)][1:]
    validate, doctor = map(statistics.median, zip(*rounds, strict=True))
    harness.verdict("doctor FILE, cached model", doctor, 2, " s")
    harness.verdict(f"against validate's {validate:.2f} s", doctor / validate, 2)


def main():
    preflight()
    with tempfile.TemporaryDirectory() as folder:
        for lines in (serving, flood):
            diagnosis(Path(folder) / "worker.log", lines)


if __name__ == "__main__":
    main()
