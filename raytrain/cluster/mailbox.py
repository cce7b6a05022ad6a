"""Carrying lines from workers to the driver, and a wish to stop the other way, without making a worker wait."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

_POLL_SECONDS = 0.25


class _Mailbox:
    def __init__(self) -> None:
        self._lines: list[dict[str, Any]] = []
        self._stopping = False

    def post(self, line: dict[str, Any]) -> None:
        self._lines.append(line)

    def exchange(self, stopping: bool) -> list[dict[str, Any]]:
        lines, self._lines, self._stopping = self._lines, [], stopping
        return lines

    def stopping(self) -> bool:
        return self._stopping


class Channel:
    """A worker's end."""

    def __init__(self, mailbox: Any, heading: dict[str, Any] | None = None) -> None:
        self._mailbox = mailbox
        self._heading = heading or {}
        self._question: Any = None
        self._asked_at = 0.0

    def headed(self, **heading: Any) -> "Channel":
        """One that adds these fields to every line."""
        return Channel(self._mailbox, heading)

    def report(self, line: dict[str, Any]) -> None:
        self._mailbox.post.remote(line | self._heading)

    def should_stop(self) -> bool:
        if self._question is not None and ray.wait([self._question], timeout=0)[0]:
            if ray.get(self._question):
                return True
            self._question = None
        if self._question is None and time.monotonic() - self._asked_at >= _POLL_SECONDS:
            self._question, self._asked_at = self._mailbox.stopping.remote(), time.monotonic()
        return False


@contextmanager
def relayed_to(
    listeners: Sequence[Callable[[dict[str, Any]], None]], stopping: Callable[[], bool]
) -> Iterator[Channel]:
    """The functions are called here, on a thread of their own."""
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    mailbox: Any = ray.remote(_Mailbox).options(num_cpus=0, scheduling_strategy=here).remote()
    done = threading.Event()

    def relay() -> None:
        finished = False
        while not finished:
            finished = done.wait(_POLL_SECONDS)
            for line in ray.get(mailbox.exchange.remote(stopping())):
                for listen in listeners:
                    listen(line)

    with ThreadPoolExecutor(1, "relay") as thread:
        relaying = thread.submit(relay)
        try:
            yield Channel(mailbox)
        finally:
            done.set()
    ray.kill(mailbox)
    relaying.result()
