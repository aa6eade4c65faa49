"""Small asyncio shapes that the supervisor's tasks share."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

T = TypeVar("T")


class TroubleError(Exception):
    """A process must be given up on. The message reads after its name: "decode-0 ..."."""

    def __init__(self, cause: str, output: str = "", *, external: bool = False) -> None:
        super().__init__(cause)
        self.output = output  # of a helper that failed in its place
        self.external = external  # no request can have done it


async def first_of(*work: Coroutine[Any, Any, T]) -> T:
    """The outcome of whichever ends first. The others are cancelled and waited for."""
    tasks = [asyncio.create_task(each) for each in work]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task.done()).result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def all_of(*work: Coroutine[Any, Any, T]) -> list[T]:
    """The first error cancels the rest, and is raised as it is."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(each) for each in work]
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return [task.result() for task in tasks]


class Background:
    """Owns tasks. One that raises is a bug, and is passed to `crashed` rather than lost."""

    def __init__(self, crashed: Callable[[BaseException], object]) -> None:
        self._crashed = crashed
        self._tasks: set[asyncio.Task[Any]] = set()

    def run(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._done)
        return task

    def _done(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self._crashed(error)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
