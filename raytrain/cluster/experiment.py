"""A sweep as an experiment of Ray Tune's, with one of Tune's trials for each of the sweep's.

Tune runs the trials, and `TrialRunner` decides. A trial that waits for others is paused. The experiment follows from
`sweep.json`, so it is written anew, with all earlier trials, each time that the sweep is resumed.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import ray.tune
from ray.tune.experiment import Trial as TuneTrial
from ray.tune.logger import JsonLoggerCallback
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import Searcher

from raytrain.cluster.compat import error_of_trial, stop_paused_trial
from raytrain.cluster.placement import runs_as_group
from raytrain.cluster.stages import Stage
from raytrain.cluster.trial import TrialActor, TrialSetting
from raytrain.cluster.tune_plugins import mode_of, result_of
from raytrain.cluster.workers import ray_storage
from raytrain.search.state import Trial
from raytrain.storage.files import remove
from raytrain.training.run import Run

_AS_MANY_AS_ASKED = -1


class Runner(Protocol):
    def next_trial(self) -> Trial | None: ...
    def assign(self, trial: Trial, trial_id: str) -> None: ...
    def goes_on(self, trial: Trial, stage: Stage) -> bool: ...
    def on_error(self, trial: Trial, error: BaseException | None) -> None: ...
    def is_idle(self) -> bool: ...


@dataclass
class _Shared:
    runner: Runner
    metric: str
    of_the_sweep: Sequence[Trial]
    trials: dict[str, Trial] = field(default_factory=dict)
    """By Tune's id."""
    paused: dict[int, TuneTrial] = field(default_factory=dict)
    resumed: deque[TuneTrial] = field(default_factory=deque)
    log: JsonLoggerCallback = field(default_factory=JsonLoggerCallback)
    is_over: bool = False


def run_experiment(
    runner: Runner, run: Run, trials: Sequence[Trial], setting: TrialSetting, callbacks: Sequence[Any]
) -> None:
    shared = _Shared(runner, run.selection_metric(), trials)
    # An actor that only starts groups holds no core, or enough of them would leave none for the workers.
    resources = {"memory": 1.0} if runs_as_group(run.job) else setting.placement.resources
    trainable = ray.tune.with_parameters(TrialActor, setting=setting)
    remove(run.folder.experiment)
    ray.tune.Tuner(
        ray.tune.with_resources(trainable, ray.tune.PlacementGroupFactory([resources])),
        tune_config=ray.tune.TuneConfig(
            search_alg=_Searcher(shared),
            scheduler=_Scheduler(shared),
            num_samples=_AS_MANY_AS_ASKED,
            reuse_actors=True,
            trial_name_creator=_Name(run.job.name, shared),
            trial_dirname_creator=_Name("trial", shared),
        ),
        run_config=ray.tune.RunConfig(
            callbacks=[_Results(shared), shared.log, *callbacks],
            checkpoint_config=ray.tune.CheckpointConfig(checkpoint_at_end=False),
            verbose=0,
            **ray_storage(run.folder.path, run.folder.experiment),
        ),
    ).fit()
    remove(run.folder.experiment / "tuner.pkl")  # It has a copy of the callbacks, and so of any key that they hold.


@dataclass
class _Name:
    stem: str
    shared: _Shared

    def __call__(self, trial: TuneTrial) -> str:
        return f"{self.stem}-{self.shared.trials[trial.trial_id].number:03d}"

    def __deepcopy__(self, _: object) -> "_Name":
        return self

    def __reduce__(self) -> tuple[object, ...]:
        """Tune pickles this and the classes below to restore a sweep from, which raytrain never asks it to."""
        return type(None), ()


class _Searcher(Searcher):
    def __init__(self, shared: _Shared) -> None:
        super().__init__(shared.metric, mode_of(shared.metric))
        self._shared = shared

    def __reduce__(self) -> tuple[object, ...]:
        return Searcher, ()

    def save(self, checkpoint_path: str) -> None:
        raise NotImplementedError  # Which Tune takes to mean that there is nothing to save.

    def suggest(self, trial_id: str) -> Any:
        shared = self._shared
        while due := shared.runner.next_trial():
            paused = shared.paused.pop(due.number, None)
            shared.runner.assign(due, paused.trial_id if paused else trial_id)
            if not paused:
                shared.trials[trial_id] = due
                return dict(due.values)
            paused.set_config(dict(due.values))
            shared.resumed.append(paused)
        known = {trial.number for trial in shared.trials.values()}
        for trial in shared.of_the_sweep:
            if trial.status != "running" and trial.number not in known:  # It was trained before the sweep resumed.
                shared.trials[trial_id] = trial
                return dict(trial.values)
        shared.is_over = shared.runner.is_idle()
        return Searcher.FINISHED if shared.is_over else None

    def on_trial_complete(self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False) -> None:
        pass


class _Scheduler(FIFOScheduler):
    """A trial has checkpoints of its own, so Tune keeps none."""

    def __init__(self, shared: _Shared) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._shared = shared

    def __reduce__(self) -> tuple[object, ...]:
        return FIFOScheduler, ()

    def on_trial_add(self, tune_controller: object, trial: TuneTrial) -> None:
        own, log = self._shared.trials[trial.trial_id], self._shared.log
        trial.init_local_path()
        for point in own.curve:
            result = result_of(own, point, self._shared.metric) | {"trial_id": trial.trial_id, "config": trial.config}
            log.log_trial_result(0, trial, result)
            trial.update_last_result(result)
        if own.status != "running":
            log.log_trial_end(trial)
            trial.set_status(TuneTrial.ERROR if own.error else TuneTrial.TERMINATED)

    def on_trial_result(self, tune_controller: Any, trial: TuneTrial, result: dict[str, Any]) -> str:
        own = self._shared.trials[trial.trial_id]
        if self._shared.runner.goes_on(own, Stage.model_validate_json(result["stage"])):
            return self.CONTINUE
        if own.status != "running":
            return self.STOP
        self._shared.paused[own.number] = trial
        tune_controller.pause_trial(trial, should_checkpoint=False)
        return self.NOOP

    def choose_trial_to_run(self, tune_controller: Any) -> TuneTrial | None:
        shared = self._shared
        for number, trial in list(shared.paused.items()):
            if shared.is_over or shared.trials[trial.trial_id].status != "running":
                stop_paused_trial(tune_controller, shared.paused.pop(number))
        if shared.resumed:
            return shared.resumed.popleft()
        return next((trial for trial in tune_controller.get_trials() if trial.status == TuneTrial.PENDING), None)


class _Results(ray.tune.Callback):
    """It is called first, so the other callbacks see the metrics in place of what the trial's actor returned."""

    def __init__(self, shared: _Shared) -> None:
        self._shared = shared

    def __reduce__(self) -> tuple[object, ...]:
        return ray.tune.Callback, ()

    def on_trial_result(self, iteration: int, trials: object, trial: Any, result: dict[str, Any], **info: Any) -> None:
        own, stage = self._shared.trials[trial.trial_id], Stage.model_validate_json(result.pop("stage"))
        if point := stage.point or next(reversed(own.curve), None):
            result |= result_of(own, point, self._shared.metric)
        result |= {"error": own.error} if own.error else {}

    def on_trial_error(self, iteration: int, trials: object, trial: Any, **info: object) -> None:
        self._shared.runner.on_error(self._shared.trials[trial.trial_id], error_of_trial(trial))
