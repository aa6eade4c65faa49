"""`python -m pdserve.bench` is `pdserve bench`."""

import sys

from pdserve.cli import main

sys.argv.insert(1, "bench")
main()
