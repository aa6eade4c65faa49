"""Starts a router: `python -m pdserve.child.router MODULE ARGS...`.

It exists to hand over the keys for managing workers and for inference, which the routers take only
as arguments, without their showing in `ps`.
"""

import importlib
import os
import sys
import types


def main() -> None:
    module, *args = sys.argv[1:]
    key = os.environ.pop("PDSERVE_ROUTER_KEY")
    if api_key := os.environ.pop("PDSERVE_ROUTER_API_KEY", None):
        args.append(f"--api-key={api_key}")
    # sglang-router imports a debugging balancer that we never use. That in turn imports FastAPI
    # and, if it is installed, all of SGLang: 15 s and 800 MB.
    unused = sys.modules["sglang_router.mini_lb"] = types.ModuleType("mini_lb")
    unused.__dict__["MiniLoadBalancer"] = None
    sys.argv = [module, *args, "--control-plane-api-keys", f"pdserve:supervisor:admin:{key}"]
    importlib.import_module(module).main()


if __name__ == "__main__":
    main()
