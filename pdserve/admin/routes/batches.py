"""The OpenAI Batch API: /v1/files and /v1/batches."""

import asyncio
import itertools
from collections.abc import Callable, Coroutine
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import FileResponse, JSONResponse
from fastapi.routing import APIRoute
from starlette.requests import ClientDisconnect

from pdserve.batch import upload
from pdserve.batch.api_error import ApiError
from pdserve.batch.record_store import Record, RecordStore, file_record
from pdserve.batch.service import BatchService, find


def router(service: BatchService) -> APIRouter:
    routes = APIRouter(prefix="/v1", route_class=_RefusingRoute, tags=["batch"])
    _add_files(routes, service.files)
    _add_batches(routes, service)
    return routes


def _add_files(routes: APIRouter, files: RecordStore) -> None:
    @routes.post("/files")
    async def upload_file(request: Request) -> Response:
        length = request.headers.get("content-length", "")
        if length.isdecimal() and int(length[:30]) > upload.LARGEST * 1.001:
            raise upload.too_large()
        id_ = files.new_id()
        await asyncio.to_thread(files.make_room, id_)
        try:
            kind = request.headers.get("content-type", "")
            form = await upload.receive(kind, request.stream(), files.content(id_))
            if form.fields.get("purpose") != b"batch":
                raise ApiError(400, "`purpose` must be batch.", "purpose")
            if any(name.startswith("expires_after") for name in form.fields):
                raise ApiError(400, "Files stay until they are deleted.", "expires_after")
            record = file_record(id_, form.filename or "upload", form.size, "batch")
            await asyncio.to_thread(files.put, record)
        except BaseException:
            await asyncio.to_thread(files.remove, id_)
            raise
        return JSONResponse(record)

    @routes.get("/files")
    async def list_files(request: Request) -> Response:
        return JSONResponse(await _page(files, request, default=1000, most=10000))

    @routes.get("/files/{file_id}")
    async def retrieve_file(file_id: str) -> Response:
        return JSONResponse(await find(files, file_id))

    @routes.get("/files/{file_id}/content")
    async def file_content(file_id: str) -> Response:
        await find(files, file_id)
        return FileResponse(
            files.content(file_id),
            headers={"X-Content-Type-Options": "nosniff"},
            media_type="application/octet-stream",
            filename=f"{file_id}.jsonl",
        )

    @routes.delete("/files/{file_id}")
    async def delete_file(file_id: str) -> Response:
        await find(files, file_id)
        await asyncio.to_thread(files.remove, file_id)
        return JSONResponse({"id": file_id, "object": "file", "deleted": True})


def _add_batches(routes: APIRouter, service: BatchService) -> None:
    @routes.post("/batches")
    async def create_batch(request: Request) -> Response:
        return JSONResponse(await service.create(await request.body()))

    @routes.get("/batches")
    async def list_batches(request: Request) -> Response:
        page = await _page(service.batches, request, default=20, most=100)
        return JSONResponse(page | {"data": list(map(service.current, page["data"]))})

    @routes.get("/batches/{batch_id}")
    async def retrieve_batch(batch_id: str) -> Response:
        return JSONResponse(await service.retrieve(batch_id))

    @routes.post("/batches/{batch_id}/cancel")
    async def cancel_batch(batch_id: str) -> Response:
        return JSONResponse(await service.cancel(batch_id))


async def _page(store: RecordStore, request: Request, *, default: int, most: int) -> Record:
    query = request.query_params
    limit, order = query.get("limit", str(default)), query.get("order", "desc")
    if not (limit.isdecimal() and len(limit) < 9 and 1 <= int(limit) <= most):
        raise ApiError(400, f"`limit` must be from 1 to {most}.", "limit")
    if order not in ("asc", "desc"):
        raise ApiError(400, "`order` must be asc or desc.", "order")
    purpose = query.get("purpose")
    records = store.records(
        query.get("after"), order == "desc", lambda each: purpose in (None, each.get("purpose"))
    )
    found = await asyncio.to_thread(lambda: list(itertools.islice(records, int(limit) + 1)))
    data = found[: int(limit)]
    return {
        "object": "list",
        "data": data,
        "first_id": data[0]["id"] if data else None,
        "last_id": data[-1]["id"] if data else None,
        "has_more": len(found) > len(data),
    }


class _RefusingRoute(APIRoute):
    """Keeps this shape to these routes, whatever application they are mounted in."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def guarded(request: Request) -> Response:
            try:
                return await handle(request)
            except ApiError as refusal:
                return _response(refusal)
            except ClientDisconnect:
                return _response(ApiError(400, "The request was cut off."))
            except OSError as error:
                return _response(ApiError(507, f"Cannot keep batch data: {error.strerror}."))

        return guarded


def _response(refusal: ApiError) -> Response:
    """In OpenAI's shape."""
    kind = "server_error" if refusal.status >= 500 else "invalid_request_error"
    message = str(refusal).encode(errors="replace").decode()
    error = {"message": message, "type": kind, "param": refusal.param, "code": None}
    # Without this header, OpenAI's clients try a 409 twice more.
    return JSONResponse({"error": error}, refusal.status, {"x-should-retry": "false"})
