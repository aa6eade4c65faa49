"""Launch to first token on the CPU: pdserve beside a plain launch script. Real SGLang."""

import argparse
import statistics
import time

import harness


def with_pdserve():
    began = time.monotonic()
    with harness.supervised(harness.QUICKSTART) as status:
        harness.first_token(status["router_url"], "smol")
        return time.monotonic() - began


def by_hand():
    with harness.ByHand(harness.QUICKSTART) as script:
        began = time.monotonic()
        script.start_workers()
        workers = time.monotonic() - began
        script.start_router()
        harness.first_token(script.url, "smol")
        return time.monotonic() - began, workers


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    with harness.scratch():
        with_pdserve()  # fetches the model and warms the page cache, for both sides
        ratios = []
        for _ in range(rounds):
            (theirs, workers), ours = by_hand(), with_pdserve()
            print(
                f"by hand {theirs:.1f} s (workers {workers:.1f} s), pdserve {ours:.1f} s",
                flush=True,
            )
            ratios.append(ours / theirs)
    harness.verdict("launch to first token, median ratio", statistics.median(ratios), 0.35)


if __name__ == "__main__":
    main()
