import dataclasses
import time
from typing import TYPE_CHECKING, Annotated

import typer

from pdserve.cli.options import Json, Name, print_json
from pdserve.errors import PdserveError

if TYPE_CHECKING:
    from pdserve.status.requests import RequestRecord


def run(
    request: Annotated[
        str | None, typer.Argument(metavar="[ID]", help="The x-request-id of one to explain.")
    ] = None,
    slowest: Annotated[bool, typer.Option("--slowest", help="Slowest first, not newest.")] = False,
    failed: Annotated[bool, typer.Option("--failed", help="Only failed or refused ones.")] = False,
    key: Annotated[str | None, typer.Option(metavar="NAME", help="Only this key's.")] = None,
    limit: Annotated[int, typer.Option("-n", min=1, max=10_000, help="How many.")] = 20,
    name: Name = None,
    as_json: Json = False,
) -> None:
    """List recent requests, with their workers, retries and times."""
    from pdserve.admin.client import AdminClient
    from pdserve.tables import aligned

    found = AdminClient(name).requests(
        request, failed=failed, slowest=slowest, limit=limit, key=key
    )
    if request and not found:
        raise PdserveError(
            f"no recent request has the id {request}\n"
            "  The gateway keeps the last few thousand, until it restarts."
        )
    if as_json:
        print_json({"requests": [dataclasses.asdict(each) for each in found]})
    elif not found:
        print("no such requests" if failed or key else "no requests yet")
    else:
        rows = [[*_COLUMNS, "KEY", "TOKENS"], *([*_row(each), *_usage(each)] for each in found)]
        shown = None if any(each.key for each in found) else len(_COLUMNS)
        print(*aligned([row[:shown] for row in rows]), sep="\n")
        for each in found if request else ():
            print(f"\n{each.method} {each.path}", *aligned(_attempts(each)), sep="\n")


_COLUMNS = ("TIME", "ID", "MODEL", "OUTCOME", "HELD", "FIRST BYTE", "TOTAL", "RETRIES", "WORKERS")


def _seconds(value: float | None) -> str:
    return f"{value:.3f}s" if value else "-"


def _row(request: "RequestRecord") -> list[str]:
    outcome = (request.outcome, request.status, request.error)
    return [
        time.strftime("%H:%M:%S", time.localtime(request.time)),
        request.id,
        request.model or "-",
        " ".join(dict.fromkeys(str(part) for part in outcome if part)),
        *map(_seconds, (request.held, request.first_byte, request.duration)),
        str(request.retries),
        " > ".join(request.attempts[-1].workers) if request.attempts else "-",
    ]


def _usage(request: "RequestRecord") -> list[str]:
    return [request.key or "-", f"{request.prompt_tokens}+{request.completion_tokens}"]


def _attempts(request: "RequestRecord") -> list[list[str]]:
    return [
        ["START", "WORKERS", "CALL", "PREFILL", "FIRST BYTE", "TOTAL", "ENDING"],
        *(
            [
                f"+{each.start:.3f}s",
                " > ".join(each.workers),
                each.path,
                *map(_seconds, (each.prefill, each.first_byte, each.duration)),
                each.ending,
            ]
            for each in request.attempts
        ),
    ]
