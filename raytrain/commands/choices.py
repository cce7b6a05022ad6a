"""Settling the keys that a job leaves to its run: its lengths, its epochs and its learning rates."""

import math
from collections.abc import Callable

from raytrain.data.prepare import Starmap, prepare
from raytrain.keys import Values, value_at
from raytrain.reporting.trials import format_values
from raytrain.search.space import RATES, method_of, nearest_in
from raytrain.storage.run_folder import RunFolder
from raytrain.tasks.contract import Task
from raytrain.training.run import Run

_MOST_EPOCHS = 75
_EVALUATIONS = 10


def prepared_run(task: Task, folder: RunFolder, parallel_map: Starmap, *, reread: bool = False) -> Run:
    return Run(task, prepare(task.job, task, folder.cache, parallel_map, reread=reread), folder)


def with_choices(command: str, run: Run, say: Callable[[str], None] = lambda text: None) -> Run:
    """Settle the keys that the job leaves to the run. One that has begun keeps what it began with.

    `model.threshold` stays unstated, which has each evaluation fit it.
    """
    job, folder = run.job, run.folder
    unstated = [key for key in job.unstated() if command == "tune" or not key.startswith("tune.")]
    if folder.is_run and folder.has_work:
        stored = folder.read_job()
        return run.with_values({key: value_at(stored, key) for key in unstated if key not in stored.unstated()})
    chosen = {**run.task.chosen_values(), **_length(run, say)}
    run = run.with_values({key: value for key, value in chosen.items() if key in unstated})
    rates = {key: rate for key, rate in zip(RATES, run.task.default_rates(run.steps), strict=True) if key in unstated}
    if command == "tune":
        rates = {key: nearest_in(job.tune.space.get(key), rate) for key, rate in rates.items()}
    if rates:
        say(f"Learning rates chosen for this model and {run.steps:,} steps: {format_values(rates)}")
    return run.with_values(rates | (method_of(job) if command == "tune" else {}))


def _length(run: Run, say: Callable[[str], None]) -> Values:
    """What a fresh head needs is steps, and three epochs of a small data set have too few."""
    train, per_epoch = run.job.train, run.plan.steps_per_epoch
    epochs = min(math.ceil(run.task.least_steps() / per_epoch), _MOST_EPOCHS)
    if train.max_steps or "train.epochs" not in run.job.unstated() or epochs <= train.epochs:
        return {"train.epochs": train.epochs, "train.eval_every": "epoch", "train.save_every": "epoch"}
    say(f"The data set is small, so it is trained for {epochs} epochs. Set train.epochs for another number.")
    every = math.ceil(epochs / _EVALUATIONS) * per_epoch
    return {"train.epochs": epochs, "train.eval_every": every, "train.save_every": every}
