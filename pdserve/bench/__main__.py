"""`python -m pdserve.bench` is `pdserve bench`."""

import sys

from pdserve.cli import app, bench, main

app.add_typer(bench.app)
sys.argv.insert(1, "bench")
main()
