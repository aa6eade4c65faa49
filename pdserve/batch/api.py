"""The OpenAI Batch API: /v1/files and /v1/batches. Whoever mounts it checks who is asking."""

import asyncio
import contextlib
import itertools
import os
import shutil
from pathlib import Path

from fastapi import APIRouter, Request, Response
from fastapi.responses import FileResponse, JSONResponse

from pdserve.batch import orders, upload
from pdserve.batch.foreman import FINAL, Foreman, Live, Target
from pdserve.batch.refusals import RefusalError, RefusingRoute
from pdserve.batch.shelf import Record, Shelf, file_record

__all__ = ["Service", "Target"]

_MOST_UNFINISHED = 1000


class Service:
    def __init__(self, folder: Path, target: Target) -> None:
        self._files, self._batches = Shelf.pair(folder)
        self._foreman = Foreman(self._batches, str(folder), target)
        self._new: asyncio.Queue[Live] = asyncio.Queue()
        self._born = (self._files.new_id(), self._batches.new_id())
        self._loaded = asyncio.Event()
        self.router = APIRouter(prefix="/v1", route_class=RefusingRoute, tags=["batch"])
        for method, path, handler in (
            ("POST", "/files", self.upload_file),
            ("GET", "/files", self.list_files),
            ("GET", "/files/{file_id}", self.retrieve_file),
            ("GET", "/files/{file_id}/content", self.file_content),
            ("DELETE", "/files/{file_id}", self.delete_file),
            ("POST", "/batches", self.create_batch),
            ("GET", "/batches", self.list_batches),
            ("GET", "/batches/{batch_id}", self.retrieve_batch),
            ("POST", "/batches/{batch_id}/cancel", self.cancel_batch),
        ):
            self.router.add_api_route(path, handler, methods=[method])

    async def run(self) -> None:
        """Resumes stored jobs, and runs them and new ones until it is cancelled."""
        with contextlib.suppress(OSError):
            for job in await asyncio.to_thread(self._recover):
                self._take(job)
        self._loaded.set()
        async with asyncio.TaskGroup() as group:
            while True:
                group.create_task(self._foreman.see_through(await self._new.get()))

    def _recover(self) -> list[Live]:
        for shelf, born in zip((self._files, self._batches), self._born, strict=True):
            shelf.sweep(before=born)
        stored = filter(None, map(self._batches.stored, self._batches.ids()))
        return [Live(*each) for each in stored if each[0].get("status") not in FINAL]

    def _take(self, job: Live) -> None:
        self._foreman.live[job.record["id"]] = job
        self._new.put_nowait(job)

    async def upload_file(self, request: Request) -> Response:
        length = request.headers.get("content-length", "")
        if length.isdecimal() and int(length[:30]) > upload.LARGEST * 1.001:
            raise upload.too_large()
        id_ = self._files.new_id()
        await asyncio.to_thread(self._files.make_room, id_)
        try:
            kind = request.headers.get("content-type", "")
            form = await upload.receive(kind, request.stream(), self._files.content(id_))
            if form.fields.get("purpose") != b"batch":
                raise RefusalError(400, "`purpose` must be batch.", "purpose")
            if any(name.startswith("expires_after") for name in form.fields):
                raise RefusalError(400, "Files stay until they are deleted.", "expires_after")
            record = file_record(id_, form.filename or "upload", form.size, "batch")
            await asyncio.to_thread(self._files.put, record)
        except BaseException:
            await asyncio.to_thread(self._files.remove, id_)
            raise
        return JSONResponse(record)

    async def list_files(self, request: Request) -> Response:
        return JSONResponse(await _page(self._files, request, default=1000, most=10000))

    async def retrieve_file(self, file_id: str) -> Response:
        return JSONResponse(await _find(self._files, file_id))

    async def file_content(self, file_id: str) -> Response:
        await _find(self._files, file_id)
        return FileResponse(
            self._files.content(file_id),
            headers={"X-Content-Type-Options": "nosniff"},
            media_type="application/octet-stream",
            filename=f"{file_id}.jsonl",
        )

    async def delete_file(self, file_id: str) -> Response:
        await _find(self._files, file_id)
        await asyncio.to_thread(self._files.remove, file_id)
        return JSONResponse({"id": file_id, "object": "file", "deleted": True})

    async def create_batch(self, request: Request) -> Response:
        await self._loaded.wait()
        record = await asyncio.to_thread(
            orders.batch_record, self._batches.new_id(), await request.body()
        )
        if len(self._foreman.live) >= _MOST_UNFINISHED:
            raise RefusalError(429, f"{_MOST_UNFINISHED} batches are unfinished. Wait or cancel.")
        if (await _find(self._files, record["input_file_id"]))["purpose"] != "batch":
            raise RefusalError(400, "That file is a batch's output.", "input_file_id")
        job = Live(record, {k: self._files.new_id() for k in ("output_file_id", "error_file_id")})

        async def accept() -> None:
            await asyncio.to_thread(self._keep, job)
            self._take(job)

        await asyncio.shield(accept())
        return JSONResponse(record)

    def _keep(self, job: Live) -> None:
        """With its own link to the input, so that the file may be deleted while it runs."""
        id_ = job.record["id"]
        self._batches.make_room(id_)
        paths = self._files.content(job.record["input_file_id"]), self._batches.content(id_)
        try:
            os.link(*paths)
        except OSError:
            shutil.copyfile(*paths)
        self._batches.put(job.record, **job.private)

    def _current(self, record: Record) -> Record:
        return job.record if (job := self._foreman.live.get(record["id"])) else record

    async def list_batches(self, request: Request) -> Response:
        page = await _page(self._batches, request, default=20, most=100)
        return JSONResponse(page | {"data": list(map(self._current, page["data"]))})

    async def retrieve_batch(self, batch_id: str) -> Response:
        job = self._foreman.live.get(batch_id)
        return JSONResponse(job.record if job else await _find(self._batches, batch_id))

    async def cancel_batch(self, batch_id: str) -> Response:
        await self._loaded.wait()
        if job := self._foreman.live.get(batch_id):
            await self._foreman.enter(job, "cancelling")
        record = job.record if job else await _find(self._batches, batch_id)
        if not record["cancelling_at"]:
            raise RefusalError(409, f"The batch has already ended: it is {record['status']}.")
        return JSONResponse(record)


async def _find(shelf: Shelf, id_: str) -> Record:
    if (record := await asyncio.to_thread(shelf.get, id_)) is None:
        raise RefusalError(404, f"Nothing has the id {id_[:80]!r}.")
    return record


async def _page(shelf: Shelf, request: Request, *, default: int, most: int) -> Record:
    query = request.query_params
    limit, order = query.get("limit", str(default)), query.get("order", "desc")
    if not (limit.isdecimal() and len(limit) < 9 and 1 <= int(limit) <= most):
        raise RefusalError(400, f"`limit` must be from 1 to {most}.", "limit")
    if order not in ("asc", "desc"):
        raise RefusalError(400, "`order` must be asc or desc.", "order")
    purpose = query.get("purpose")
    records = shelf.records(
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
