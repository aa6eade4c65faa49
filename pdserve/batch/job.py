"""A job from end to end: validate, resume, run, combine."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

from pdserve.batch.feed import Feed
from pdserve.batch.journal import Journal
from pdserve.batch.places import Place
from pdserve.batch.reading import Source
from pdserve.batch.survey import Survey, survey
from pdserve.errors import PdserveError, UsageError

_REPORT_EVERY = 0.25


class Progress(NamedTuple):
    rows: int
    ended: int
    failed: int


class Work(NamedTuple):
    """Where a job runs."""

    model: str | None  # a job is resumed only on the model that began it
    run: Callable[[Feed], Awaitable[None]]  # starts what is needed, and returns once all is stored


@dataclass(frozen=True)
class Job:
    source: Source
    output: Place
    labels: Mapping[str, str] = field(default_factory=dict)
    chunk_rows: int | None = None
    overwrite: bool = False
    restart: bool = False


def run(
    job: Job, arrange: Callable[[Survey], Work], report: Callable[[Progress], object]
) -> dict[str, Any]:
    """Returns a summary. `arrange` is called only for a valid input with somewhere to go."""
    if (job.source.place.fs, job.source.place.path) == (job.output.fs, job.output.path):
        raise UsageError("the output would replace the input\n  Name another --output.")
    began = time.monotonic()
    checked = survey(job.source)
    journal = Journal(job.output, overwrite=job.overwrite)
    with journal.held():
        journal.open(checked.digest, job.labels, restart=job.restart)
        if journal.summary is None:
            work = arrange(checked)
            journal.begin(work.model)
            try:
                with contextlib.closing(Feed(checked, journal, job.chunk_rows)) as feed:
                    asyncio.run(watched(feed, work.run, report))
                seconds = round(time.monotonic() - began, 2)
                journal.combine(checked.rows, {"resumed": feed.resumed, "seconds": seconds})
            except PdserveError as error:
                if isinstance(error, UsageError) or not journal.spans:
                    raise
                kept = f"Finished chunks are in {journal.folder.name}"
                raise PdserveError(f"{error}\n  {kept}, and the same command resumes.") from None
        return journal.publish()


async def watched(
    feed: Feed, work: Callable[[Feed], Awaitable[None]], report: Callable[[Progress], object]
) -> None:
    async def keep_reporting() -> NoReturn:
        while True:
            report(Progress(feed.rows, *await feed.progress()))
            await asyncio.sleep(_REPORT_EVERY)

    if not feed.complete:
        reporting = asyncio.create_task(keep_reporting())
        try:
            await work(feed)
        finally:
            reporting.cancel()
    report(Progress(feed.rows, feed.stored, feed.failed))
