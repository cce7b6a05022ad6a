"""Which trials keep their checkpoints, and which of those can be averaged."""

from raytrain.job import Job
from raytrain.job.keys import Values, is_within
from raytrain.search.repeats import folds_of, rivals_of
from raytrain.search.state import SweepState, Trial
from raytrain.storage.checkpoints import Checkpoints
from raytrain.storage.files import remove
from raytrain.storage.run_folder import RunFolder

_MOST_AVERAGED = 3


def prune(job: Job, state: SweepState, folder: RunFolder, winner: Trial | None = None) -> None:
    """Until a `winner` is exported alone, every trial that may yet be part of the export keeps its best checkpoint."""
    kept = [*state.ranking()[: job.tune.keep], *(trial for trial in state.trials if trial.role == "final")]
    if not folds_of(job):
        kept += [winner] if winner else rivals_of(job, state) if job.is_repeated else _alike(job, state)
    numbers = {trial.number for trial in kept}
    for trial in state.trials:
        checkpoints = Checkpoints(folder.trial(trial.number))
        if trial.progress and trial.number in numbers:
            checkpoints.keep_only(trial.progress.chosen_step)
        elif trial.status != "running":
            for stored in checkpoints.stored():
                remove(stored)


def to_average(job: Job, state: SweepState, folder: RunFolder, seconds_left: float) -> list[Trial]:
    """The winner and its next best, as far as there is time to score their means and their checkpoints are left."""
    alike = _alike(job, state)
    if alike and (pace := alike[0].pace):  # `Pace.ending` allows for one mean.
        spare, each = seconds_left - pace.ending, pace.evaluation + pace.start
        alike = alike[: 1 + (spare > -each) + (spare > each)]
    stored = [
        trial
        for trial in alike
        if trial.progress and trial.progress.chosen_step in Checkpoints(folder.trial(trial.number)).steps()
    ]
    return stored if stored[:1] == alike[:1] else []


def _alike(job: Job, state: SweepState) -> list[Trial]:
    finished = state.finished if job.tune.average and not job.is_repeated else []
    return [trial for trial in finished if _start_of(trial) == _start_of(finished[0])][:_MOST_AVERAGED]


def _start_of(trial: Trial) -> Values:
    """The values that bear on its first weights. Only trials with the same ones have a mean that is a model."""
    return {
        key: value
        for key, value in trial.values.items()
        if is_within(key, ["train.seed", "train.lora"]) or not is_within(key, ["train", "model.dropout"])
    }
