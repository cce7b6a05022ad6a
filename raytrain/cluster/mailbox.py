"""Carrying events from workers to the driver, and a wish to stop the other way, without making a worker wait."""

import math
import time
import uuid
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any, Self

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raytrain.events import Event, Listener
from raytrain.process import repeating

_POLL_SECONDS = 0.25


def on_this_node() -> dict[str, Any]:
    """The options of an actor that only passes messages."""
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    return {"num_cpus": 0, "scheduling_strategy": here}


class EventMailbox:
    def __init__(self) -> None:
        self._events: list[Event] = []
        self._orders = False, math.inf
        self._marks: dict[str, int] = {}
        self._parcels: dict[str, object] = {}

    def post(self, event: Event) -> None:
        self._events.append(event)

    def exchange(self, stopping: bool, seconds_left: float) -> list[Event]:
        events, self._events, self._orders = self._events, [], (stopping, seconds_left)
        return events

    def orders(self) -> tuple[bool, float]:
        return self._orders

    def leave(self, key: str, parcel: object) -> None:
        self._parcels[key] = parcel

    def collect(self, key: str) -> object:
        return self._parcels.pop(key, None)

    def set_mark(self, key: str, step: int) -> None:
        self._marks[key] = step

    def mark(self, key: str) -> int:
        return self._marks.get(key, 0)


class Position:
    """A step that one process sets, and others read."""

    def __init__(self, channel: "Channel") -> None:
        self._actor, self._key = channel.actor, uuid.uuid4().hex

    def set(self, step: int) -> None:
        self._actor.set_mark.remote(self._key, step)

    def get(self) -> int:
        return int(ray.get(self._actor.mark.remote(self._key)))


@dataclass
class Channel:
    """A worker's end."""

    actor: Any
    trial: int | None = None
    _question: "ray.ObjectRef[tuple[bool, float]] | None" = field(default=None, init=False)
    _deadline: float = field(default=math.inf, init=False)
    _asked_at: float = field(default=0.0, init=False)

    def for_trial(self, number: int) -> "Channel":
        return Channel(self.actor, number)

    def report(self, event: Event) -> None:
        self.actor.post.remote(replace(event, trial=self.trial))

    def leave(self, key: str, parcel: object) -> None:
        self.actor.leave.remote(key, parcel)

    def collect(self, key: str) -> Any:
        """Waits for what is left under the key."""
        while (parcel := ray.get(self.actor.collect.remote(key))) is None:
            time.sleep(_POLL_SECONDS / 10)
        return parcel

    def should_stop(self) -> bool:
        if self._question is not None and ray.wait([self._question], timeout=0)[0]:
            stopping, seconds_left = ray.get(self._question)
            self._deadline = self._asked_at + seconds_left  # The machines' clocks may differ.
            if stopping:
                return True
            self._question = None
        if self._question is None and time.monotonic() - self._asked_at >= _POLL_SECONDS:
            self._question, self._asked_at = self.actor.orders.remote(), time.monotonic()
        return False

    def seconds_left(self) -> float:
        """Until the sweep's deadline, as `should_stop` last heard of it."""
        return self._deadline - time.monotonic()


class Mailbox:
    """The driver's end. It calls the listeners, and `wants_stop`, on a thread of its own.

    If one of them fails, the workers are told to save and stop, and the error is raised when the block ends.
    """

    def __init__(
        self,
        name: str,
        *listeners: Listener,
        wants_stop: Callable[[], bool],
        seconds_left: Callable[[], float] = lambda: math.inf,
    ) -> None:
        self._seconds_left = seconds_left
        self._name = f"{name}-events-{uuid.uuid4().hex[:6]}"
        self._listeners = listeners
        self._wants_stop = wants_stop
        self._stack = ExitStack()
        self.failure: BaseException | None = None

    def __enter__(self) -> Self:
        self.channel = Channel(ray.remote(EventMailbox).options(name=self._name, **on_this_node()).remote())
        self._stack.enter_context(repeating(self._relay, _POLL_SECONDS, "relay", at_end=True))
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()
        ray.kill(self.channel.actor)
        if self.failure:
            raise self.failure

    def _relay(self) -> None:
        try:
            stopping = bool(self.failure) or self._wants_stop()
            for event in ray.get(self.channel.actor.exchange.remote(stopping, self._seconds_left())):
                for listen in self._listeners:
                    listen(event)
        except BaseException as error:  # noqa: BLE001 - `__exit__` raises it again.
            self.failure = self.failure or error
