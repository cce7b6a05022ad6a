"""The replicas of `raytrain serve`. They are actors of the command's own, so they end with it, however it ends.

Ray Serve is left alone, since its proxies and its settings belong to the whole cluster.
"""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, cast

import ray

from raytrain.cluster.compat import is_alive
from raytrain.cluster.placement import Placement
from raytrain.data.inputs import Line
from raytrain.errors import TrainingError, UserError
from raytrain.inference.predictor import Trained
from raytrain.inference.replica import Answers, Replica, batches_at_a_time
from raytrain.inference.web import Backend, unavailable

_ANSWER_SECONDS = 120


class ModelReplica(Replica):
    def __init__(self, trained: Trained, placement: Placement) -> None:
        self._fault: UserError | None = None
        try:
            super().__init__(trained, on_gpu=placement.on_gpu, threads=placement.threads)
        except UserError as error:  # Ray would wrap it in an error of its own.
            self._fault = error

    def fault(self) -> UserError | None:
        return self._fault


@contextmanager
def running_replicas(trained: Trained, placement: Placement, say: Callable[[str], None]) -> Iterator[Backend]:
    options: dict[str, Any] = placement.options | {"max_restarts": -1, "max_concurrency": batches_at_a_time(trained)}
    actors: list[Any] = [
        ray.remote(**options)(ModelReplica).remote(trained, placement) for _ in range(placement.workers)
    ]
    load = Counter(dict.fromkeys(actors, 0))

    async def send(lines: list[Line], actor: Any, *, once_it_is_back: bool = False) -> Answers:
        load[actor] += 1
        try:
            if once_it_is_back:
                await actor.fault.options(max_task_retries=-1).remote()
            return cast(Answers, await actor.predict.remote(lines))
        finally:
            load[actor] -= 1

    async def predict(lines: list[Line]) -> Answers:
        try:
            async with asyncio.timeout(_ANSWER_SECONDS):
                try:
                    return await send(lines, first := min(actors, key=load.__getitem__))
                except ray.exceptions.RayActorError:
                    say("Warning: a replica has died. Its rows go to another, or wait until it is back.")
                    second = min(actors, key=lambda actor: (actor is first, load[actor]))
                    return await send(lines, second, once_it_is_back=True)
        except TimeoutError:
            raise unavailable(f"no replica answered within {_ANSWER_SECONDS} seconds") from None
        except ray.exceptions.RayError as error:
            say(f"Warning: a batch failed: {error}")
            raise unavailable("no replica could answer") from None

    try:
        try:
            faults = ray.get([actor.fault.remote() for actor in actors])
        except ray.exceptions.RayActorError as error:
            raise TrainingError(f"the replicas did not start: {error}") from None
        if fault := next(filter(None, faults), None):
            raise fault
        yield Backend(predict, len(actors), lambda: sum(map(is_alive, actors)), say)
    finally:
        for actor in actors:
            ray.kill(actor)
