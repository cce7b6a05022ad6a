"""One served copy of a model. A row that makes it fail harms no other, and a long generation holds up no short one."""

import threading
import traceback
from collections import deque
from typing import NamedTuple

from raytrain.data.inputs import Line
from raytrain.inference.predictor import Predictor, Trained
from raytrain.training.world import lone_world

_GENERATIONS_AT_A_TIME = 8


class Failure(NamedTuple):
    cause: str
    trace: str


Answers = list[dict[str, object] | Failure]


def batches_at_a_time(trained: Trained) -> int:
    return _GENERATIONS_AT_A_TIME if trained.generates else 1


class Replica:
    """Several threads may call it. They take turns, and one that generates gives way after each token."""

    def __init__(self, trained: Trained, *, on_gpu: bool, threads: int) -> None:
        # One thread for loading: a second team of OpenMP's would put the working team to sleep between operations.
        self._world, self._threads = lone_world(on_gpu, threads=1), threads
        self._predict, self._turn = Predictor(trained, self._world.device), _FairLock()
        if trained.generates and (network := getattr(self._predict.model, "network", None)):
            network.register_forward_pre_hook(lambda *_: self._turn.give_way())

    def predict(self, lines: list[Line]) -> Answers:
        with self._turn:
            self._world.settle(self._threads)
            return self._isolated(lines)

    def _isolated(self, lines: list[Line]) -> Answers:
        try:
            return list(self._predict(lines))
        except Exception as error:  # noqa: BLE001 - it goes to the request that caused it, and to the log.
            if len(lines) == 1:
                return [Failure(f"{lines[0].place}: {type(error).__name__}: {error}", traceback.format_exc())]
        return [answer for line in lines for answer in self._isolated([line])]


class _FairLock:
    """Threads get it in the order in which they asked, which Python's own lock does not promise."""

    def __init__(self) -> None:
        self._changed, self._queue = threading.Condition(), deque[int]()

    def __enter__(self) -> None:
        with self._changed:
            self._queue.append(threading.get_ident())
            self._changed.wait_for(lambda: self._queue[0] == threading.get_ident())

    def __exit__(self, *_: object) -> None:
        with self._changed:
            self._queue.popleft()
            self._changed.notify_all()

    def give_way(self) -> None:
        self.__exit__()
        self.__enter__()
