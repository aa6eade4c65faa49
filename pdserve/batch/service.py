"""The Batch API's stored files and jobs: it takes new jobs, and resumes those that it finds."""

import asyncio
import contextlib
import os
import shutil
from pathlib import Path

from pdserve.batch import orders
from pdserve.batch.foreman import FINAL, Foreman, Live, Target
from pdserve.batch.refusals import RefusalError
from pdserve.batch.shelf import Record, Shelf

_MOST_UNFINISHED = 1000


class Service:
    def __init__(self, folder: Path, target: Target) -> None:
        self.files, self.batches = Shelf.pair(folder)
        self._foreman = Foreman(self.batches, str(folder), target)
        self._new: asyncio.Queue[Live] = asyncio.Queue()
        self._born = (self.files.new_id(), self.batches.new_id())
        self._loaded = asyncio.Event()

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
        for shelf, born in zip((self.files, self.batches), self._born, strict=True):
            shelf.sweep(before=born)
        stored = filter(None, map(self.batches.stored, self.batches.ids()))
        return [Live(*each) for each in stored if each[0].get("status") not in FINAL]

    def _take(self, job: Live) -> None:
        self._foreman.live[job.record["id"]] = job
        self._new.put_nowait(job)

    async def create(self, body: bytes) -> Record:
        await self._loaded.wait()
        record = await asyncio.to_thread(orders.batch_record, self.batches.new_id(), body)
        if len(self._foreman.live) >= _MOST_UNFINISHED:
            raise RefusalError(429, f"{_MOST_UNFINISHED} batches are unfinished. Wait or cancel.")
        if (await find(self.files, record["input_file_id"]))["purpose"] != "batch":
            raise RefusalError(400, "That file is a batch's output.", "input_file_id")
        job = Live(record, {k: self.files.new_id() for k in ("output_file_id", "error_file_id")})

        async def accept() -> None:
            await asyncio.to_thread(self._keep, job)
            self._take(job)

        await asyncio.shield(accept())
        return record

    def _keep(self, job: Live) -> None:
        """With its own link to the input, so that the file may be deleted while it runs."""
        id_ = job.record["id"]
        self.batches.make_room(id_)
        paths = self.files.content(job.record["input_file_id"]), self.batches.content(id_)
        try:
            os.link(*paths)
        except OSError:
            shutil.copyfile(*paths)
        self.batches.put(job.record, **job.private)

    def current(self, record: Record) -> Record:
        return job.record if (job := self._foreman.live.get(record["id"])) else record

    async def retrieve(self, batch_id: str) -> Record:
        job = self._foreman.live.get(batch_id)
        return job.record if job else await find(self.batches, batch_id)

    async def cancel(self, batch_id: str) -> Record:
        await self._loaded.wait()
        if job := self._foreman.live.get(batch_id):
            await self._foreman.enter(job, "cancelling")
        record = job.record if job else await find(self.batches, batch_id)
        if not record["cancelling_at"]:
            raise RefusalError(409, f"The batch has already ended: it is {record['status']}.")
        return record


async def find(shelf: Shelf, id_: str) -> Record:
    if (record := await asyncio.to_thread(shelf.get, id_)) is None:
        raise RefusalError(404, f"Nothing has the id {id_[:80]!r}.")
    return record
