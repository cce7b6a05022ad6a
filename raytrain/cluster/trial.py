"""One trial of a sweep, in an actor that goes on to the next."""

import gc
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import ray.tune
from pydantic import BaseModel
from ray.util.queue import Empty, Queue

from raytrain.cluster.mailbox import Channel, on_this_node
from raytrain.cluster.placement import Placement, runs_as_group
from raytrain.cluster.ray_data import pool_loader
from raytrain.cluster.restarts import GroupLost, as_group_lost
from raytrain.cluster.train_reports import reporting_to_ray_train
from raytrain.cluster.workers import announce_workers, run_once_placed
from raytrain.errors import TrainingError, UserError
from raytrain.job.keys import Values
from raytrain.process import in_background
from raytrain.results import Progress
from raytrain.search.rungs import cooling_steps, judge, rung_steps
from raytrain.search.state import Point
from raytrain.training.batches import Loader, local_loader
from raytrain.training.failures import Diverged, MachineFault, explaining_full_disk, is_machine_fault
from raytrain.training.loop import Stopped, Trainer
from raytrain.training.model_setup import StartingPoints
from raytrain.training.run import Run
from raytrain.training.world import World, lone_world

_LOSS_GROWTH_LIMIT = 100
"""With clipping and Adam, a rate that is far too high gives a huge loss, and seldom a NaN."""
_SECONDS_FOR_A_VERDICT = 10
"""Tune may set a stopped trial's actor aside without telling it, and its workers must not keep their room for long."""


class Variants(NamedTuple):
    """A run for each combination of the searched values that change the corpus or the model."""

    runs: list[tuple[Values, Run]]

    def run_with(self, values: Values, max_tokens: int | None = None) -> Run:
        base = next(run for fixed, run in self.runs if all(values[key] == fixed[key] for key in fixed))
        return base.with_values({**values, **({"train.max_tokens": max_tokens} if max_tokens else {})})

    def of_trial(self, number: int, values: Values, max_tokens: int | None) -> Run:
        run = self.run_with({**values, "train.eval_at_start": False, "train.keep_last": 1}, max_tokens)
        return replace(run, folder=run.folder.trial(number), loss_growth_limit=_LOSS_GROWTH_LIMIT)


@dataclass(frozen=True)
class TrialSetting:
    """What all trials share."""

    variants: Variants
    placement: Placement
    channel: Channel


class Assignment(NamedTuple):
    """What a trial's actor is to do. It comes through the mailbox, so that Tune's config has only the values."""

    number: int
    values: dict[str, object]
    rungs: list[float]
    """The rungs that are still ahead."""
    max_tokens: int | None = None
    """It is set if the trial has run out of memory before."""


class Stage(BaseModel):
    """How a trial's training up to its next rung, or to its end, went. It is empty if the trial was interrupted.

    It travels as JSON, since Tune takes mappings apart.
    """

    point: Point | None = None
    progress: Progress | None = None
    """It is set only at the trial's end."""
    spent: bool = False
    """It was cooled down, and can go on only from its checkpoint."""
    lost: GroupLost | None = None
    """It is set if the workers failed, and may do better when they are started again."""
    fault: str | None = None
    """It is set if the machine or the storage failed, which the user must mend."""
    failure: str | None = None
    """The verdict, if its own values are at fault."""
    is_user_error: bool = False


class TrialActor(ray.tune.Trainable):
    """A one-device trial trains in this process. A larger one starts a worker group."""

    def setup(self, config: Values, setting: TrialSetting) -> None:  # type: ignore[override]
        self._setting = setting
        self._starting_points = StartingPoints()
        self._stages = self._train()

    def reset_config(self, new_config: Values) -> bool:
        self._stages.close()
        if self._setting.placement.on_gpu:  # The last model lies in reference cycles, and would keep its memory.
            gc.collect()
        self._stages = self._train()
        return True

    def cleanup(self) -> None:
        self._stages.close()

    def step(self) -> dict[str, object]:
        """A failure is a result too, since Tune discards an actor that raises."""
        _, run = self._setting.variants.runs[0]
        try:
            with explaining_full_disk(run.folder):
                stage = next(self._stages)
        except Stopped:
            stage = Stage()
        except Diverged as error:
            stage = Stage(failure=error.cause)
        except Exception as error:
            if lost := as_group_lost(error, run.job):
                stage = Stage(lost=lost)
            elif is_machine_fault(error):
                stage = Stage(fault=str(error))
            elif isinstance(error, TrainingError | UserError):
                stage = Stage(failure=str(error), is_user_error=isinstance(error, UserError))
            else:
                raise
        return {"stage": stage.model_dump_json()}

    def _train(self) -> Generator[Stage, None, None]:
        trial: Assignment = self._setting.channel.collect(self.trial_id)
        placement, channel = self._setting.placement, self._setting.channel.for_trial(trial.number)
        run = self._setting.variants.of_trial(trial.number, trial.values, trial.max_tokens)
        rungs = rung_steps(run.job, run.steps, trial.rungs)
        if not runs_as_group(run.job):
            world = lone_world(placement.on_gpu, placement.threads)
            trainer = Trainer(run, world, channel.report, channel.should_stop, self._starting_points)
            yield from _stages(trainer, local_loader(run, world), run, rungs)
            return
        while True:
            with closing(_stages_on_group(run, placement, channel, rungs)) as stages:
                for stage in stages:
                    rungs = {step: share for step, share in rungs.items() if stage.point and step > stage.point.step}
                    yield stage


def _stages(trainer: Trainer, loader: Loader, run: Run, rungs: dict[int, float]) -> Generator[Stage, None, None]:
    job, metric, progress = run.job, run.selection_metric(), trainer.progress
    cooling = cooling_steps(job, run.steps, min(rungs.values())) if rungs else 0
    with closing(trainer.fit_in_stages(loader, rungs, cooling)) as probes:
        for scores in probes:
            point = judge(job, scores, metric, progress.step, rungs[progress.step])
            yield Stage(point=point.model_copy(update={"cooling": cooling}), spent=bool(cooling))
    assert progress.best, "a sweep has validation data, and the last step is evaluated"
    yield Stage(point=judge(job, progress.best["validation"], metric, progress.step, 1.0), progress=progress)


def _stages_on_group(
    run: Run, placement: Placement, channel: Channel, rungs: dict[int, float]
) -> Generator[Stage, None, None]:
    """The workers wait at each rung to hear whether they go on. Once this is closed, they are gone."""
    reached, verdicts = Queue(actor_options=on_this_node()), Queue(actor_options=on_this_node())
    work = partial(_on_each_worker, run, placement, channel, rungs, reached, verdicts)
    group = in_background(partial(run_once_placed, work, run, placement), "group")
    group.add_done_callback(lambda _: reached.put(None))
    stage = None
    try:
        while stage := reached.get():
            yield stage
            verdicts.put(True)
    finally:
        if stage:
            verdicts.put(False)
            reached.get()
    if last := group.result():
        yield last


def _on_each_worker(
    run: Run,
    placement: Placement,
    channel: Channel,
    rungs: dict[int, float],
    reached: Queue,
    verdicts: Queue,
    world: World,
) -> Stage | None:
    """The last stage, unless the trial ends at a rung."""

    def goes_on(stage: Stage) -> bool:
        reached.put(stage)
        try:
            return bool(verdicts.get(timeout=_SECONDS_FOR_A_VERDICT))
        except Empty:
            return False

    try:
        with reporting_to_ray_train(channel.report, leads=world.leads) as report:
            trainer = Trainer(run, world, report, channel.should_stop)
            announce_workers(world, channel, trainer.progress.step)
            with closing(_stages(trainer, pool_loader(run, world, placement, channel), run, rungs)) as stages:
                for stage in stages:
                    if stage.progress or stage.spent:
                        return stage
                    if not world.gather(world.leads and goes_on(stage))[0]:
                        break
    except UserError as error:
        if is_machine_fault(error):  # Here, since an error loses its cause on the way from a worker.
            raise MachineFault(str(error)) from None
        raise
    return None
