"""Naming the rank that the others wait for. A back end's own timeout names none, and NCCL's kills the process."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, TypeVar

from torch.distributed import distributed_c10d

from raytrain._errors import TrainingError
from raytrain.training._world import World

_T = TypeVar("_T")
_LOOKS_PER_TIMEOUT = 10
BACKEND_GRACE = 1.5
"""The back end's timeout is this many times the job's, so that the watchdog speaks first."""


def watched(work: Callable[[], _T], world: World, timeout: float) -> _T:
    """Run `work` on a thread, which is abandoned if another rank keeps it waiting for `timeout` seconds."""
    if world.size == 1:
        return work()
    outcome: Future[_T] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:  # noqa: BLE001 - `result` raises it again.
            outcome.set_exception(error)

    store = distributed_c10d._get_default_store()
    keys = [f"raytrain/collectives/{rank}" for rank in range(world.size)]
    threading.Thread(target=run, name="training", daemon=True).start()
    entered, waiting_since = 0, time.monotonic()
    while not wait([outcome], timeout / _LOOKS_PER_TIMEOUT).done:
        before, entered = entered, _collectives_entered()
        store.add(keys[world.rank], entered - before)
        behind = [rank for rank, key in enumerate(keys) if store.add(key, 0) < entered]
        if entered != before or not behind:
            waiting_since = time.monotonic()
        elif time.monotonic() - waiting_since >= timeout:
            raise TrainingError(
                f"rank {', '.join(map(str, behind))} is stuck: rank {world.rank} has waited {timeout:g} s for it. "
                "If it is only slow, raise scaling.timeout."
            )
    return outcome.result()


def _collectives_entered() -> int:
    groups: list[Any] = list(distributed_c10d._world.pg_map)
    return sum(group._get_sequence_number_for_group() for group in groups)
