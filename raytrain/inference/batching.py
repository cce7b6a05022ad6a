"""Gathering the rows of many requests into batches."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from typing import Generic, NamedTuple, TypeVar

from raytrain.data.inputs import Line

_T = TypeVar("_T")
_BATCH_ROWS = 64
_BATCH_BYTES = 64 * 2**10
"""A longer row goes alone, so that no short one waits in its batch."""
_GATHERING_SECONDS = 0.002


class _Waiting(NamedTuple, Generic[_T]):
    line: Line
    request: object
    answer: asyncio.Future[_T]


class Batcher(Generic[_T]):
    """Sends up to `at_a_time` batches at once. Meanwhile rows wait for the next, in the order in which they came.

    A batch takes as long as its slowest row. So with `apart`, requests share a batch only if no other could be sent.
    """

    def __init__(self, send: Callable[[list[Line]], Awaitable[Sequence[_T]]], at_a_time: int, *, apart: bool) -> None:
        self._send = send
        self._at_a_time = at_a_time
        self._apart = apart
        self._waiting = deque[_Waiting[_T]]()
        self._senders: set[asyncio.Task[None]] = set()
        self._under_way = 0

    async def __call__(self, lines: list[Line]) -> list[_T]:
        """If this is cancelled, the rows that still wait are never sent."""
        own = [_Waiting[_T](line, lines, asyncio.get_running_loop().create_future()) for line in lines]
        self._waiting.extend(own)
        self._senders = {sender for sender in self._senders if not sender.done()}
        for _ in range(min(self._at_a_time - len(self._senders), len(lines))):
            self._senders.add(asyncio.create_task(self._send_all()))
        return await asyncio.gather(*(each.answer for each in own))

    async def _send_all(self) -> None:
        await asyncio.sleep(_GATHERING_SECONDS)
        while batch := self._take():
            self._under_way += 1
            [found] = await asyncio.gather(self._send([each.line for each in batch]), return_exceptions=True)
            self._under_way -= 1
            for place, (_, _, answer) in enumerate(batch):
                if answer.cancelled():
                    continue
                if isinstance(found, BaseException):
                    answer.set_exception(found)
                else:
                    answer.set_result(found[place])

    def _take(self) -> list[_Waiting[_T]]:
        self._waiting = deque(each for each in self._waiting if not each.answer.cancelled())
        batch: list[_Waiting[_T]] = []
        size, one_request = 0, self._apart and self._under_way + 1 < self._at_a_time
        while self._waiting and len(batch) < _BATCH_ROWS:
            size += len(self._waiting[0].line.row)
            if batch and (size > _BATCH_BYTES or (one_request and self._waiting[0].request is not batch[0].request)):
                break
            batch.append(self._waiting.popleft())
        return batch
