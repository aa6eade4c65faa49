"""Reads an engine's or a router's output: how far a start has come, and what went wrong."""

import re

_ANSI = re.compile(r"\x1b\[[0-9;?]*[ -/]*[@-~]")
_OWN_PROBE = re.compile(r'"GET /(health|v1/loads|server_info|workers)\b')
_PHASES = {
    "server_args=": "starting its processes",
    "Init parallel begin": "joining its ranks",
    "Init torch distributed begin": "joining its ranks",
    "Load weight begin": "loading weights",
    "Load weight end": "allocating the KV cache",
    "DeepGEMM JIT Pre-Compile": "compiling kernels",
    "graph begin": "capturing CUDA graphs",
    "Uvicorn running on": "warming up",
}
_TRACEBACK = "Traceback (most recent call last)"
_FATAL_TRACEBACK = re.compile(r"hit an exception|Initialization failed")
_EXCEPTION = re.compile(r"[A-Za-z_][\w.]*(Error|Exception)\b.*")
_ERROR = re.compile(r"(^|: )error: |panicked at|Fatal Python error")
_ECHO = re.compile(r"sigquit|kill_process_tree|^\s+\[--|^usage: |server_args=", re.I)


def plain(line: str) -> str:
    """Without colour, or any other control character that a terminal would obey."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "", _ANSI.sub("", line))


def is_news(line: str) -> bool:
    """False for what a stuck worker still prints because we keep asking how it is."""
    return bool(line.strip()) and not _OWN_PROBE.search(line)


def phase(line: str) -> str | None:
    return next((name for sign, name in _PHASES.items() if sign in line), None)


def root_error(output: str, *, marked_only: bool = False) -> str | None:
    """The line that says why a process failed.

    When a worker's inner process fails, the last traceback is usually a consequence, and earlier
    ones may be harmless. SGLang marks the one that matters.
    """
    lines = [plain(line) for line in output.splitlines()]
    starts = [index for index, line in enumerate(lines) if _TRACEBACK in line]
    fatal = [index for index in starts if _FATAL_TRACEBACK.search(lines[index])]
    if marked_only and not fatal:
        return None
    for start in fatal[:1] or starts[-1:]:
        if found := next(filter(_EXCEPTION.fullmatch, lines[start:]), None):
            return found[:500]
    return next((line.strip()[:500] for line in lines if _ERROR.search(line)), None)


def excerpt(output: str, count: int = 20) -> list[str]:
    """The last lines that say something."""
    lines = [plain(line) for line in output.splitlines()]
    return [line[:240] for line in lines if is_news(line) and not _ECHO.search(line)][-count:]
