"""`pdserve --help` and `validate`, beside a script that only imports the libraries they use."""

import statistics
import subprocess
import sys
import time

import harness

ROUNDS = 30
COMMANDS = {
    "imports only": [
        sys.executable,
        "-c",
        "import typer, ruamel.yaml; from pydantic import BaseModel, Field",
    ],
    "pdserve --help": [harness.PDSERVE, "--help"],
    "pdserve validate": [harness.PDSERVE, "validate", harness.ROOT / "topologies/2p2d-tp2.yaml"],
}


def seconds(argv):
    began = time.perf_counter()
    subprocess.run(argv, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - began


def main():
    rounds = [{name: seconds(argv) for name, argv in COMMANDS.items()} for _ in range(ROUNDS)]
    medians = {name: statistics.median(each[name] for each in rounds) for name in COMMANDS}
    baseline = medians.pop("imports only")
    print(f"imports only: {baseline * 1000:.0f} ms")
    for name, median in medians.items():
        harness.verdict(f"{name}, {median * 1000:.0f} ms", median / baseline, 1.5)


if __name__ == "__main__":
    main()
