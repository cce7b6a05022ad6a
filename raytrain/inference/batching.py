"""Gathering the rows of many requests into batches. Ray Serve's own `batch` works only inside a replica."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from typing import Generic, TypeVar

from raytrain.data.inputs import Line

_T = TypeVar("_T")
_BATCH_ROWS = 64
_BATCH_BYTES = 64 * 2**10
"""A longer row goes alone, so that no short one waits in its batch."""
_GATHERING_SECONDS = 0.002


class Batcher(Generic[_T]):
    """Sends up to `at_a_time` batches at once. Meanwhile rows wait for the next, in the order in which they came."""

    def __init__(self, send: Callable[[list[Line]], Awaitable[Sequence[_T]]], at_a_time: int) -> None:
        self._send = send
        self._at_a_time = at_a_time
        self._waiting = deque[tuple[Line, asyncio.Future[_T]]]()
        self._senders: set[asyncio.Task[None]] = set()

    async def __call__(self, line: Line) -> _T:
        answer: asyncio.Future[_T] = asyncio.get_running_loop().create_future()
        self._waiting.append((line, answer))
        self._senders = {sender for sender in self._senders if not sender.done()}
        if len(self._senders) < self._at_a_time:
            self._senders.add(asyncio.create_task(self._send_all()))
        return await answer

    async def _send_all(self) -> None:
        await asyncio.sleep(_GATHERING_SECONDS)
        while batch := self._take():
            [found] = await asyncio.gather(self._send([line for line, _ in batch]), return_exceptions=True)
            for place, (_, answer) in enumerate(batch):
                if answer.cancelled():
                    continue
                if isinstance(found, BaseException):
                    answer.set_exception(found)
                else:
                    answer.set_result(found[place])

    def _take(self) -> list[tuple[Line, asyncio.Future[_T]]]:
        batch: list[tuple[Line, asyncio.Future[_T]]] = []
        size = 0
        while self._waiting and len(batch) < _BATCH_ROWS:
            size += len(self._waiting[0][0].row)
            if batch and size > _BATCH_BYTES:
                break
            batch.append(self._waiting.popleft())
        return batch
