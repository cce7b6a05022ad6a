"""Carrying log lines from a worker to the driver's terminal, without making the worker wait."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

_POLL_SECONDS = 0.5


class _Mailbox:
    def __init__(self) -> None:
        self._lines: list[dict[str, Any]] = []

    def post(self, line: dict[str, Any]) -> None:
        self._lines.append(line)

    def collect(self) -> list[dict[str, Any]]:
        lines, self._lines = self._lines, []
        return lines


@contextmanager
def relayed_to(show: Callable[[dict[str, Any]], None]) -> Iterator[Callable[[dict[str, Any]], None]]:
    """A function that can be sent to a worker, and hands its argument to `show` here."""
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    mailbox: Any = ray.remote(_Mailbox).options(num_cpus=0, scheduling_strategy=here).remote()
    done = threading.Event()

    def relay() -> None:
        finished = False
        while not finished:
            finished = done.wait(_POLL_SECONDS)
            for line in ray.get(mailbox.collect.remote()):
                show(line)

    with ThreadPoolExecutor(1, "relay") as thread:
        relaying = thread.submit(relay)
        try:
            yield lambda line: mailbox.post.remote(line)
        finally:
            done.set()
    relaying.result()
