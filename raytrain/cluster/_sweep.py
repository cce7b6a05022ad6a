"""A sweep on Ray Tune: Optuna proposes, ASHA stops the weak, and the winner is exported and tested."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import optuna
import ray.tune
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search.optuna import OptunaSearch

from raytrain._errors import TrainingError
from raytrain._files import remove, write_text
from raytrain.cluster._launch import launch
from raytrain.cluster._resources import Placement, live_nodes, place_trials
from raytrain.cluster._trial import TrialActor, lone_world
from raytrain.job import Dimension, Job
from raytrain.reporting._terminal import Terminal
from raytrain.reporting._trials import Trial, as_csv, describe
from raytrain.training._finish import finish
from raytrain.training._run import Run
from raytrain.training._search import (
    REDUCTION,
    check_sweep,
    first_rung,
    own_values,
    search_space,
    trial_folder,
)

_RANDOM_TRIALS = 4


def run_sweep(job: Job) -> dict[str, Any]:
    return launch("tune", job, _sweep, check_sweep)


def _sweep(run: Run, _: Placement, terminal: Terminal) -> dict[str, Any]:
    run = replace(run, workers=1)
    placement = place_trials(run.job, live_nodes())
    terminal.say(f"Trying {run.job.tune.trials} settings, side by side on {placement}")
    remove(run.folder.trials)
    recorder = _Recorder(run, terminal)
    scratch = run.folder.path / ".ray"
    trainable = ray.tune.with_parameters(TrialActor, sweep=run, threads=placement.threads)
    with _own_interrupt_handler_restored():
        ray.tune.Tuner(
            ray.tune.with_resources(trainable, ray.tune.PlacementGroupFactory([placement.resources])),
            tune_config=ray.tune.TuneConfig(
                search_alg=_Searcher(run.job),
                scheduler=ASHAScheduler("share", "merit", "max", 1, first_rung(run), REDUCTION),  # type: ignore[arg-type]
                num_samples=run.job.tune.trials,
                max_concurrent_trials=placement.workers,
                reuse_actors=True,
            ),
            run_config=ray.tune.RunConfig(
                storage_path=str(scratch),
                callbacks=[recorder],
                checkpoint_config=ray.tune.CheckpointConfig(checkpoint_at_end=False),
                verbose=0,
            ),
        ).fit()
    remove(scratch)

    trials = recorder.trials
    if len(trials) < run.job.tune.trials or any(trial.status == "running" for trial in trials):
        raise KeyboardInterrupt  # Tune takes Ctrl-C as a wish to end early, and returns as usual.
    if not (best := recorder.leader):
        raise TrainingError("no trial finished:\n" + "\n".join(describe(trial, recorder.metric) for trial in trials))
    winner = run.job.replace({**best.values, "name": f"{run.job.name}-best"})
    write_text(run.folder.path / "best.yaml", winner.to_yaml())
    resources = dict(placement.resources)
    options = {"num_cpus": resources.pop("CPU"), "num_gpus": resources.pop("GPU", 0), "resources": resources}
    result = ray.get(ray.remote(_finish).options(**options).remote(run, best.number, placement.threads))
    return {**result, "best": best.model_dump(), "trials": [trial.model_dump() for trial in trials]}


@contextmanager
def _own_interrupt_handler_restored() -> Iterator[None]:
    handler = signal.getsignal(signal.SIGINT)
    try:
        yield
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGINT, handler)


def _finish(run: Run, number: int, threads: int) -> dict[str, Any]:
    return finish(run, lone_world(run, threads), trial_folder(run, number))


class _Searcher(OptunaSearch):
    """Numbers the trials, and tries the job's own values first where they lie in the space."""

    def __init__(self, job: Job) -> None:
        space, own = search_space(job), own_values(job)
        inside = all(_holds(dimension, own[key]) for key, dimension in space.items())
        super().__init__(
            {key: _distribution(dimension) for key, dimension in space.items()},
            metric="merit",
            mode="max",
            points_to_evaluate=[{key: own[key] for key in space}] if inside else None,
            sampler=optuna.samplers.TPESampler(n_startup_trials=_RANDOM_TRIALS, seed=job.train.seed),
        )
        self._suggested = 0

    def suggest(self, trial_id: str) -> dict[str, Any]:
        self._suggested += 1
        return {"number": self._suggested, "values": super().suggest(trial_id)}


def _holds(dimension: Dimension, value: Any) -> bool:
    bounds = dimension.log_uniform or dimension.uniform
    return isinstance(value, float) and bounds[0] <= value <= bounds[1] if bounds else value in (dimension.choice or ())


def _distribution(dimension: Dimension) -> Any:
    if bounds := dimension.log_uniform or dimension.uniform:
        return optuna.distributions.FloatDistribution(bounds[0], bounds[1], log=bool(dimension.log_uniform))
    return optuna.distributions.CategoricalDistribution(dimension.choice or ())


class _Recorder(ray.tune.Callback):
    """Keeps `trials.csv` current, and no checkpoints but the leader's and the running trials'."""

    def __init__(self, run: Run, terminal: Terminal) -> None:
        self._run = run
        self._terminal = terminal
        self._trials: dict[int, Trial] = {}
        self.metric = run.selection_metric()

    def __reduce__(self) -> tuple[Any, ...]:
        """Tune pickles its callbacks to restore a sweep from, which raytrain never asks it to."""
        return ray.tune.Callback, ()

    @property
    def trials(self) -> list[Trial]:
        return [self._trials[number] for number in sorted(self._trials)]

    @property
    def leader(self) -> Trial | None:
        finished = [trial for trial in self.trials if trial.status == "finished"]
        return max(finished, key=lambda trial: self._run.merit({self.metric: trial.score}), default=None)

    def on_trial_complete(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        self._end(trial, status="finished" if trial.last_result["share"] == 1 else "stopped")

    def on_trial_error(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        error = trial.get_pickled_error()
        self._end(trial, status="failed", error=str(getattr(error, "cause", error)).partition(" That step")[0])

    def _end(self, ended: Any, **outcome: Any) -> None:
        latest = {name: ended.last_result[name] for name in ("steps", "score") if name in ended.last_result}
        trial = self._trials[ended.config["number"]] = Trial(**ended.config, **latest, **outcome)
        self._terminal.say(describe(trial, self.metric))
        write_text(self._run.folder.path / "trials.csv", as_csv(self.trials, self.metric))
        for other in self.trials:
            if other is not self.leader:
                remove(trial_folder(self._run, other.number).checkpoints)
