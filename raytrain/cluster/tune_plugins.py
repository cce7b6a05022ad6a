"""A user's own parts of Ray Tune in a sweep: search spaces, a searcher, a scheduler and callbacks.

The searcher and the scheduler know each trial by its number, which outlasts a restart as Tune's own ids do not.
"""

import pkgutil
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any, TypeVar

import numpy as np
from ray import tune
from ray.tune import Callback
from ray.tune.experiment import Trial as TuneTrial
from ray.tune.schedulers import HyperBandScheduler, PopulationBasedTraining, ResourceChangingScheduler, TrialScheduler
from ray.tune.search import Searcher, sample

from raytrain.errors import UserError, did_you_mean
from raytrain.job import Job
from raytrain.job.keys import Values
from raytrain.search.space import Space
from raytrain.search.state import Point, Trial
from raytrain.storage.files import atomic, downloaded
from raytrain.storage.run_folder import RunFolder

__all__ = ["Callback", "Searcher", "TrialScheduler"]  # For the annotations of `raytrain.tune`.
_T = TypeVar("_T")
_MOST_STEPPED_VALUES = 1000
_NO_OTHER_TRIALS: Any = SimpleNamespace(get_trials=list, get_live_trials=list)
"""Stands for Tune's controller. A scheduler looks there for trials in whose favour it might pause one."""


def job_keys_for(space: Values | None, searcher: object, scheduler: object) -> dict[str, object]:
    """The job records them, so that only the same search resumes its sweep."""
    named = {"tune.search": searcher, "tune.scheduler": scheduler}
    values = {key: f"{type(each).__module__}:{type(each).__name__}" for key, each in named.items() if each}
    return {**values, **_searched(space or {}, "")}


def _searched(space: Values, section: str) -> dict[str, object]:
    values: dict[str, object] = {}
    for name, value in space.items():
        key = section + name
        if isinstance(value, sample.Domain):
            values[f"tune.space.{key}"] = _dimension(key, value)
        elif isinstance(value, Mapping) and "grid_search" in value:
            values[f"tune.space.{key}"] = {"grid": list(value["grid_search"])}
        else:
            values |= _searched(value, f"{key}.") if isinstance(value, Mapping) else {key: value}
    return values


def _dimension(key: str, domain: Any) -> dict[str, object]:
    sampler = domain.get_sampler()
    if isinstance(domain, sample.Categorical):
        return {"choice": list(domain.categories)}
    if isinstance(sampler, sample.Quantized) and isinstance(sampler.get_sampler(), sample.Uniform):
        places = range(int(np.ceil(domain.lower / sampler.q - 1e-9)), int(domain.upper / sampler.q + 1e-9) + 1)
        if len(places) <= _MOST_STEPPED_VALUES:
            return {"choice": [round(place * sampler.q, 12) for place in places]}
    if isinstance(sampler, sample.Uniform | sample.LogUniform):
        ends = [domain.lower, domain.upper - isinstance(domain, sample.Integer)]
        return {"log_uniform" if isinstance(sampler, sample.LogUniform) else "uniform": ends}
    raise UserError(
        f"space: {key} takes choice, grid_search, uniform, loguniform, randint or lograndint; or quniform or qrandint "
        f"with at most {_MOST_STEPPED_VALUES:,} values"
    )


def _domain(space: Space, key: str) -> Any:
    dimension = space.dimensions[key]
    if not (ends := dimension.bounds):
        return tune.choice(dimension.choice or dimension.grid or [])
    if key in space.integers:
        return (tune.lograndint if dimension.log_uniform else tune.randint)(int(ends[0]), int(ends[1]) + 1)
    return (tune.loguniform if dimension.log_uniform else tune.uniform)(*ends)


def _built(key: str, name: str, options: Values, kind: type[_T]) -> _T:
    try:
        found = pkgutil.resolve_name(name)
        if not (isinstance(found, type) and issubclass(found, kind)):
            raise TypeError(f"it is not a {kind.__name__} of Ray Tune's")
        return found(**options)
    except (ImportError, AttributeError, AssertionError, TypeError, ValueError) as error:
        raise UserError(f"{key}: cannot create {name}: {error}") from None


def callbacks_of(job: Job) -> list[Callback]:
    return [_built("tune.callbacks", name, options or {}, Callback) for name, options in job.tune.callbacks.items()]


def result_of(trial: Trial, point: Point, metric: str) -> dict[str, Any]:
    """What Tune is shown. An iteration is a tenth of a trial."""
    scores = {"loss": point.loss, **point.metrics, metric: point.score}
    return {**scores, "step": point.step, "training_iteration": round(10 * point.share), "trial": trial.number}


def mode_of(metric: str) -> str:
    return "min" if metric == "loss" else "max"


def _checked(result: dict[str, Any], key: str, *names: object) -> dict[str, Any]:
    for name in names:
        if name not in result:
            raise UserError(f"{key}: a trial's result has no '{name}'; {did_you_mean(str(name), result)}")
    return result


class TuneSearcher:
    """It is saved after each change, with its own `save`."""

    def __init__(self, job: Job, given: object, folder: RunFolder, metric: str) -> None:
        searcher = given or _built("tune.search", job.tune.search, job.tune.search_options, Searcher)
        if not isinstance(searcher, Searcher):
            raise UserError("searcher: it is not a Searcher of Ray Tune's; for plain draws, set tune.search=random")
        self._searcher, self._file, self._metric, space = searcher, folder.searcher, metric, Space(job)
        own, domains = searcher.metric or metric, {key: _domain(space, key) for key in space.dimensions}
        if not searcher.set_search_properties(own, searcher.mode or mode_of(own), domains):
            raise UserError("tune.search: create the searcher without a space, and give that as space or tune.space")
        if self._file.exists():
            with downloaded(self._file) as local:
                searcher.restore(str(local))

    def suggest(self, number: int) -> Values | None:
        values = self._searcher.suggest(str(number))
        self._save()
        return values if isinstance(values, dict) else None

    def see(self, trial: Trial) -> None:
        result = result_of(trial, trial.curve[-1], self._metric) if trial.curve and not trial.error else None
        result = result and _checked(result, "tune.search", self._searcher.metric)
        if trial.status != "running":
            self._searcher.on_trial_complete(str(trial.number), result, error=bool(trial.error))
            self._save()
        elif result:
            self._searcher.on_trial_result(str(trial.number), result)

    def _save(self) -> None:
        with atomic(self._file) as draft:
            self._searcher.save(str(draft))


class TuneScheduler:
    """It needs no saving: a resumed sweep shows it the results so far."""

    def __init__(self, job: Job, given: object, earlier: Sequence[Trial], metric: str) -> None:
        scheduler = given or _built("tune.scheduler", job.tune.scheduler, job.tune.scheduler_options, TrialScheduler)
        pausing = HyperBandScheduler | PopulationBasedTraining | ResourceChangingScheduler
        if isinstance(scheduler, pausing) or not isinstance(scheduler, TrialScheduler):
            raise UserError(
                "tune.scheduler: of Tune's schedulers, give one that only stops trials, such as ASHAScheduler. "
                "For population-based training, set tune.scheduler=pbt"
            )
        self._scheduler, self._metric, self._trials = scheduler, metric, dict[int, TuneTrial]()
        own_mode = getattr(scheduler, "_mode", None)
        mode = None if own_mode else mode_of(scheduler.metric or metric)
        scheduler.set_search_properties(None if scheduler.metric else metric, mode)
        for trial in earlier:
            for point in trial.curve:
                self.goes_on(trial, point)

    def goes_on(self, trial: Trial, point: Point) -> bool:
        if not (own := self._trials.get(trial.number)):
            own = self._trials[trial.number] = TuneTrial(
                "trial", config=trial.values, trial_id=str(trial.number), stub=True
            )
            self._scheduler.on_trial_add(_NO_OTHER_TRIALS, own)
        clock = getattr(self._scheduler, "_time_attr", "step")
        result = _checked(result_of(trial, point, self._metric), "tune.scheduler", self._scheduler.metric, clock)
        return bool(self._scheduler.on_trial_result(_NO_OTHER_TRIALS, own, result) != TrialScheduler.STOP)
