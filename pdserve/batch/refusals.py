"""The Batch API's errors, in OpenAI's shape."""

from collections.abc import Callable, Coroutine
from typing import Any

from fastapi import Request, Response
from fastapi.responses import JSONResponse
from fastapi.routing import APIRoute
from starlette.requests import ClientDisconnect


class RefusalError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param

    def response(self) -> Response:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        message = str(self).encode(errors="replace").decode()
        error = {"message": message, "type": kind, "param": self.param, "code": None}
        # Without this header, OpenAI's clients try a 409 twice more.
        return JSONResponse({"error": error}, self.status, {"x-should-retry": "false"})


class RefusingRoute(APIRoute):
    """Keeps this shape to these routes, whatever application they are mounted in."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def guarded(request: Request) -> Response:
            try:
                return await handle(request)
            except RefusalError as refusal:
                return refusal.response()
            except ClientDisconnect:
                return RefusalError(400, "The request was cut off.").response()
            except OSError as error:
                return RefusalError(507, f"Cannot keep batch data: {error.strerror}.").response()

        return guarded
