"""Answers what only an import can: `python -m pdserve.child.inspect_engine QUESTION`.

The questions are `flags`, `driver`, `nixl` and `mooncake`.
The answer is JSON on a line that begins with `answer `, since the imports print too.
"""

import argparse
import ctypes
import gc
import importlib
import json
import os
import sys
from typing import Any

_BACKENDS = {"mooncake": "mooncake.engine", "nixl": "nixl._api"}


def describe(parser: argparse.ArgumentParser) -> list[dict[str, Any]]:
    flags = []
    for action in parser._actions:
        # Any other type is a function, which may turn a value into one of the choices.
        kind = {None: "str", str: "str", int: "int", float: "float"}.get(action.type)  # type: ignore[arg-type]
        choices = [str(each) for each in action.choices or ()] if kind == "str" else []
        if action.option_strings:
            names = list(action.option_strings)
            flag = {"names": names, "nargs": action.nargs, "type": kind, "choices": choices}
            if removed := getattr(action, "error_message", None):  # SGLang's DeprecatedAction
                flag["removed"] = str(removed)
            flags.append(flag)
    return flags


def _flags() -> list[dict[str, Any]]:
    from sglang.srt.plugins import load_plugins

    load_plugins()  # they add choices
    from sglang.srt.server_args import ServerArgs

    parser = argparse.ArgumentParser(conflict_handler="resolve")
    parser.add_argument("--model-type")  # `sglang serve` takes this one out before it parses
    ServerArgs.add_cli_args(parser)
    return describe(parser)


def _driver() -> int | None:
    version = ctypes.c_int()
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    # A forward-compatibility library loads anywhere, and starts only on cards that it supports.
    failed = cuda.cuInit(0) or cuda.cuDriverGetVersion(ctypes.byref(version))
    return None if failed else version.value // 1000


def _import_error(module: str) -> str | None:
    try:
        try:
            importlib.import_module(module)
        except ImportError as error:
            if "libcud" not in str(error):
                raise
            importlib.import_module("torch")  # as a worker has: it brings CUDA's libraries
            importlib.import_module(module)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None


def main() -> None:
    gc.disable()  # imports make millions of objects, and this process is short
    question = sys.argv[1]
    ask = {"flags": _flags, "driver": _driver}.get(question)
    answer = ask() if ask else _import_error(_BACKENDS[question])
    print(f"\nanswer {json.dumps(answer)}", flush=True)
    os._exit(0)  # unloading these libraries takes seconds


if __name__ == "__main__":
    main()
