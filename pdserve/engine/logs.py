"""Reads an engine's or a router's output: how far a start has come, and what is worth showing."""

import re

_ANSI = re.compile(r"\x1b\[[0-9;?]*[ -/]*[@-~]")
_OWN_PROBE = re.compile(r'"GET /(health|v1/loads|server_info|workers)\b')
COMPILING = "compiling kernels"
_PHASES = {
    "server_args=": "starting its processes",
    "Init parallel begin": "joining its ranks",
    "Init torch distributed begin": "joining its ranks",
    "Load weight begin": "loading weights",
    "Load weight end": "allocating the KV cache",
    "DeepGEMM JIT Pre-Compile": COMPILING,
    "graph begin": "capturing CUDA graphs",
    "Uvicorn running on": "warming up",
}
_ECHO = re.compile(r"sigquit|kill_process_tree|^\s+\[--|^usage: |server_args=", re.I)


def plain(line: str) -> str:
    """Without colour, or any other control character that a terminal would obey."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "", _ANSI.sub("", line))


def is_news(line: str) -> bool:
    """False for what a stuck worker still prints because we keep asking how it is."""
    return bool(line.strip()) and not _OWN_PROBE.search(line)


def phase(line: str) -> str | None:
    return next((name for sign, name in _PHASES.items() if sign in line), None)


def excerpt(output: str, count: int = 20) -> list[str]:
    """The last lines that say something."""
    lines = [plain(line) for line in output.splitlines()]
    return [line[:240] for line in lines if is_news(line) and not _ECHO.search(line)][-count:]
