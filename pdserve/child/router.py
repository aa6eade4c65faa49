"""Starts a router: `python -m pdserve.child.router MODULE ARGS...`.

It exists to hand over the worker-management key, which the routers take only as an argument,
without that key showing in `ps`.
"""

import importlib
import os
import sys


def main() -> None:
    module, *args = sys.argv[1:]
    key = os.environ.pop("PDSERVE_ROUTER_KEY")
    # sglang-router imports all of SGLang, if it is installed, for tracing in its debug balancer.
    sys.modules["sglang"] = None  # type: ignore[assignment]
    sys.argv = [module, *args, "--control-plane-api-keys", f"pdserve:supervisor:admin:{key}"]
    importlib.import_module(module).main()


if __name__ == "__main__":
    main()
