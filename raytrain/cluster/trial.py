"""One trial of a sweep, in an actor that goes on to the next."""

import gc
import time
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import ray.tune

from raytrain.cluster.mailbox import Channel
from raytrain.cluster.placement import Placement, runs_as_group
from raytrain.cluster.ray_data import feed_from_pool
from raytrain.cluster.workers import GroupLost, GroupNotPlaced, run_on_group
from raytrain.errors import TrainingError, UserError
from raytrain.search.rungs import REDUCTION, judged_steps, stages
from raytrain.search.state import Point
from raytrain.training.batches import feed_in_process
from raytrain.training.loop import Stopped, Trainer
from raytrain.training.model_setup import StartingPoints
from raytrain.training.run import Run
from raytrain.training.world import World, lone_world

_LOSS_GROWTH_LIMIT = 100
"""With clipping and Adam, a rate that is far too high gives a huge loss, and seldom a NaN."""


@dataclass(frozen=True)
class TrialSetting:
    variants: list[tuple[dict[str, Any], Run]]
    """A run for each combination of the values that change the corpus or the model."""
    shares: list[float]
    placement: Placement
    channel: Channel

    def run_with(self, values: dict[str, Any]) -> Run:
        base = next(run for fixed, run in self.variants if all(values[key] == fixed[key] for key in fixed))
        return replace(base.with_values(values), workers=self.placement.workers, on_gpu=self.placement.on_gpu)


def as_judged(point: Point, shares: list[float]) -> dict[str, float]:
    """What ASHA is told. It spaces its rungs by the reduction factor, so each is given the time that it expects."""
    return {"rung": REDUCTION ** shares.index(point.share), "merit": point.merit} if point.share in shares else {}


class TrialActor(ray.tune.Trainable):
    """A one-device trial trains in this process. A larger one starts a worker group for each of its stages."""

    def setup(self, config: dict[str, Any], setting: TrialSetting) -> None:  # type: ignore[override]
        self._setting = setting
        self._kept = StartingPoints()
        self._stages = self._train(config)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self._stages.close()
        if self._setting.placement.on_gpu:  # The last model lies in reference cycles, and would keep its memory.
            gc.collect()
        self._stages = self._train(new_config)
        return True

    def cleanup(self) -> None:
        self._stages.close()

    def step(self) -> dict[str, Any]:
        """Train up to the next step of judgement."""
        try:
            point, progress = next(self._stages)
        except Stopped:
            return {"paused": True, "done": True}
        except GroupLost as error:
            return {"lost": str(error), "done": True}
        except (TrainingError, UserError) as error:  # As a result, since Tune discards an actor that raises.
            return {
                "failure": str(error).partition(" That step")[0],
                "by_user": isinstance(error, UserError),
                "done": True,
            }
        judged = as_judged(point, self._setting.shares)
        pauses = self.config["pauses"] and not progress
        return {
            "reached": [point.model_dump_json(), progress and progress.model_dump_json()],
            **judged,
            "paused": pauses,
            "done": pauses or bool(progress),
        }

    def _train(self, config: dict[str, Any]) -> Generator[Any, None, None]:
        placement, channel = self._setting.placement, self._setting.channel.headed(trial=config["number"])
        run = self._setting.run_with(dict(config["values"]) | {"train.eval_at_start": False, "train.keep_last": 1})
        run = replace(run, folder=run.folder.trial(config["number"]), loss_growth_limit=_LOSS_GROWTH_LIMIT)
        steps = judged_steps(run, config["shares"])
        if not runs_as_group(run.job):
            trainer = Trainer(
                run, lone_world(placement.on_gpu, placement.threads), channel.report, _timing_start(channel), self._kept
            )
            yield from stages(trainer, feed_in_process(run, rank=0), run, steps)
            return
        while True:  # Between stages the group holds nothing, so a trial that is stopped there cannot leak.
            point, progress = _once_placed(partial(_one_stage, run, placement, channel, steps), run, placement)
            steps = {step: share for step, share in steps.items() if step > point.step}
            yield point, progress


def _once_placed(work: Callable[[World], Any], run: Run, placement: Placement) -> Any:
    deadline = time.monotonic() + run.job.scaling.timeout
    while True:
        try:
            return run_on_group(work, run, placement)
        except GroupNotPlaced:
            if time.monotonic() >= deadline:
                raise


def _one_stage(run: Run, placement: Placement, channel: Channel, steps: dict[int, float], world: World) -> Any:
    trainer = Trainer(run, world, channel.report, _timing_start(channel))
    with closing(stages(trainer, feed_from_pool(run, world.rank, placement), run, steps)) as remaining:
        return next(remaining)


def _timing_start(channel: Channel) -> Any:
    """The loop asks whether to stop before each step, so its first question marks the start of training."""
    started = False

    def should_stop() -> bool:
        nonlocal started
        if not started:
            channel.report({"started": True})
        started = True
        return channel.should_stop()

    return should_stop
