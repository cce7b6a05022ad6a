"""A trial's work as each of its workers does it: a stage up to each comparison, and one to its end."""

from collections.abc import Generator
from contextlib import closing
from typing import NamedTuple

from pydantic import BaseModel

from raytrain.cluster.mailbox import Channel
from raytrain.cluster.restarts import GroupLost
from raytrain.events import Listener, TrialStarted
from raytrain.results import Pace, Progress
from raytrain.search.rungs import cooling_steps, judge
from raytrain.search.state import Point, Survey
from raytrain.training.batches import Loader
from raytrain.training.loop import Trainer
from raytrain.training.model_setup import StartingPoints
from raytrain.training.run import Run
from raytrain.training.survey import latency_and_size
from raytrain.training.world import World


class Work(NamedTuple):
    trial: int
    run: Run
    rungs: dict[int, float]
    """The share that each step of a comparison stands for."""
    is_survey: bool


class Stage(BaseModel):
    """How a trial's training up to its next rung, or to its end, went. It is empty if the trial was interrupted.

    It travels as JSON, since Tune takes mappings apart.
    """

    point: Point | None = None
    progress: Progress | None = None
    """It is set only at the trial's end."""
    cut_short: bool = False
    pace: Pace | None = None
    survey: Survey | None = None
    lost: GroupLost | None = None
    """It is set if the workers failed, and may do better when they are started again."""
    fault: str | None = None
    """It is set if the machine or the storage failed, which the user must mend."""
    failure: str | None = None
    """The verdict, if its own values are at fault."""
    is_user_error: bool = False


def trainer_for(
    work: Work, world: World, channel: Channel, report: Listener, starting_points: StartingPoints | None = None
) -> Trainer:
    if world.leads:
        channel.report(TrialStarted())
    return Trainer(work.run, world, report, channel.should_stop, starting_points, channel.seconds_left)


def stages_of(work: Work, trainer: Trainer, loader: Loader, world: World) -> Generator[Stage, None, None]:
    if work.is_survey:
        yield _survey(trainer, loader, work.run, world)
    else:
        yield from _training(trainer, loader, work.run, work.rungs)


def _training(trainer: Trainer, loader: Loader, run: Run, rungs: dict[int, float]) -> Generator[Stage, None, None]:
    job, metric, progress = run.job, run.selection_metric(), trainer.progress
    cooling = cooling_steps(job, run.steps, min(rungs.values())) if rungs else 0
    with closing(trainer.fit_in_stages(loader, rungs, cooling)) as probes:
        for scores in probes:
            point = judge(job, scores, metric, progress.step, rungs[progress.step]).model_copy(
                update={"cooling": cooling}
            )
            yield Stage(point=point, pace=trainer.stopwatch.pace())
    last = judge(job, progress.best["validation"], metric, progress.step, 1.0) if progress.best else None
    yield Stage(point=last, progress=progress, cut_short=trainer.is_cut_short, pace=trainer.stopwatch.pace())


def _survey(trainer: Trainer, loader: Loader, run: Run, world: World) -> Stage:
    scores = trainer.survey(loader)
    trainer.release()
    has_head = run.task.rows_to_fit_head(run.labels)
    frozen = judge(run.job, scores["validation"], run.selection_metric(), 0, 1.0) if scores and has_head else None
    milliseconds, megabytes = latency_and_size(run, world)
    return Stage(
        survey=Survey(frozen=frozen, milliseconds=milliseconds, megabytes=megabytes), pace=trainer.stopwatch.pace()
    )
