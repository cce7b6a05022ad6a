"""One trial of a sweep, in an actor that goes on to the next."""

import gc
from collections.abc import Generator
from dataclasses import dataclass
from typing import NamedTuple

import ray.tune

from raytrain.cluster.mailbox import Channel
from raytrain.cluster.placement import Placement, runs_as_group
from raytrain.cluster.restarts import as_group_lost
from raytrain.cluster.stages import Stage, Work, stages_of, trainer_for
from raytrain.cluster.trial_group import TrialGroup
from raytrain.errors import TrainingError, UserError
from raytrain.job.keys import Values
from raytrain.search.rungs import rung_steps
from raytrain.training.batches import local_loader
from raytrain.training.failures import Diverged, explaining_full_disk, is_machine_fault
from raytrain.training.loop import Stopped
from raytrain.training.model_setup import StartingPoints
from raytrain.training.variants import Variants
from raytrain.training.world import lone_world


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
    is_survey: bool = False


class TrialActor(ray.tune.Trainable):
    """A one-device trial trains in this process. A larger one takes a worker group."""

    def setup(self, config: Values, setting: TrialSetting) -> None:  # type: ignore[override]
        self._setting = setting
        self._starting_points = StartingPoints()
        self._group = TrialGroup(setting.placement, setting.channel)
        self._stages = self._train()

    def reset_config(self, new_config: Values) -> bool:
        self._stages.close()
        if self._setting.placement.on_gpu:  # The last model lies in reference cycles, and would keep its memory.
            gc.collect()
        self._stages = self._train()
        return True

    def cleanup(self) -> None:
        self._stages.close()
        self._group.close()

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
        work = Work(trial.number, run, rung_steps(run.job, run.steps, trial.rungs), trial.is_survey)
        if runs_as_group(run.job):
            yield from self._group.stages_of(work)
        else:
            world = lone_world(placement.on_gpu, placement.threads)
            trainer = trainer_for(work, world, channel, channel.report, self._starting_points)
            yield from stages_of(work, trainer, local_loader(run, world), world)
