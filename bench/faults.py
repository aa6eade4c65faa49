"""How pdserve heals, and what that costs. All parts take about 45 minutes."""

import argparse
import random

import harness
from endurance import chaos, overload
from fault_matrix import matrix, rolling
from overhead import idle, throughput
from restart_time import restart
from wrong_text import wrong_text

PARTS = {
    part.__name__: part
    for part in (matrix, rolling, restart, wrong_text, chaos, overload, idle, throughput)
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    for name in options.only:
        with harness.part(name) as folder:
            PARTS[name](folder, random.Random(options.seed))


if __name__ == "__main__":
    main()
