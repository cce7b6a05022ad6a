"""The keys that a sweep searches, and the values that each may take."""

import math
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any, cast

import numpy as np

from raytrain.errors import UserError
from raytrain.job import Dimension, Job
from raytrain.job.core import FROM_SCRATCH, has_trait, keys_with, unread_sections
from raytrain.job.keys import MODEL, RATES, Trait, Values, is_within, value_at

_DEFAULT_RANGES = dict(zip(RATES, [(1e-6, 3e-4), (2e-5, 5e-3)], strict=True))
_ANY_RATE = (1e-8, 1.0)
_DEFAULT_TRIALS = 12
_SET_BY_GLINER2 = ("extraction.absent_types", "extraction.relation_weight", "extraction.label_weight")
_EDGE = 0.05


def method_of(job: Job) -> dict[str, object]:
    """The search of a new sweep, if its job leaves that to it. A scheduler belongs to the other searches."""
    tune = job.tune
    others = {key for key, each in tune.space.items() if not (key in RATES and each.log_uniform)}
    if not {"tune.search", "tune.scheduler"} <= set(job.auto_keys()) or others - {MODEL}:
        return {}
    if tune.minutes or len(tune.models or ()) > 1 or tune.max_milliseconds or tune.max_megabytes:
        return {"tune.search": "timed"}
    return {} if others else {"tune.search": "rates"}


def nearest_in(dimension: Dimension | None, rate: float) -> float:
    if not dimension:
        return rate
    if ends := dimension.bounds:
        return min(max(rate, ends[0]), ends[1])
    listed = cast(list[float], dimension.choice or dimension.grid)
    return min(listed, key=lambda each: abs(math.log(each / rate)) if each else math.inf)


class Space:
    def __init__(self, job: Job) -> None:
        self._left = job.auto_keys()
        self._job = job = job.resolved(method_of(job))
        # By default the two rates, in ranges that reach well past the job's own values.
        ranges = dict.fromkeys(RATES, _ANY_RATE) if job.tune.search in ("rates", "timed") else _DEFAULT_RANGES
        rates = {
            key: Dimension(log_uniform=[min(low, own / 3), max(high, own * 3)])
            for key, (low, high) in ranges.items()
            if (own := value_at(job, key)) and not _idle_because(job, key)
        }
        names_no_rate = job.tune.search == "timed" and not job.tune.space.keys() & RATES
        self.dimensions = job.tune.space | rates if names_no_rate else job.tune.space or rates
        self.own = {key: value_at(job, key) for key in self.dimensions}
        self.integers = {key for key, each in self.dimensions.items() if each.bounds and self._takes_integers(key)}
        """The keys whose range is one of whole numbers."""
        gridded = {key: values for key in self.dimensions if (values := self._grid_values(key))}
        self.grid = [dict(zip(gridded, values, strict=True)) for values in product(*gridded.values())]
        """Every combination of the keys that are tried in turn. Any others are drawn."""
        self.is_all_grid = len(gridded) == len(self.dimensions)

    @property
    def trials(self) -> float:
        tune = self._job.tune
        whole_grid = len(self.grid) + (self.own not in self.grid)
        if self.is_all_grid:
            return whole_grid if tune.search == "grid" else min(whole_grid, tune.trials or math.inf)
        asked = tune.trials or (math.inf if tune.minutes and tune.scheduler != "pbt" else _DEFAULT_TRIALS)
        return min(asked, self.size + any(not self._holds(key, value) for key, value in self.own.items()))

    def _holds(self, key: str, value: Any) -> bool:
        ends = self.dimensions[key].bounds
        return isinstance(value, int | float) and ends[0] <= value <= ends[1] if ends else value in self._ends(key)

    def settings(self) -> Iterator[dict[str, object]]:
        """All of a space whose `size` is finite."""
        listed = (
            range(int(ends[0]), int(ends[1]) + 1) if (ends := each.bounds) else self._ends(key)
            for key, each in self.dimensions.items()
        )
        return (dict(zip(self.dimensions, values, strict=True)) for values in product(*listed))

    @property
    def size(self) -> float:
        """The number of different settings in it."""
        return math.prod(
            (each.bounds[1] - each.bounds[0] + 1 if key in self.integers else math.inf)
            if each.bounds
            else len(self._ends(key))
            for key, each in self.dimensions.items()
        )

    def check(self) -> None:
        if not self.dimensions:
            raise UserError("tune.space: this job has no learning rate to search; name the keys")
        if self._job.tune.scheduler == "pbt" and not all(
            key in RATES and each.bounds for key, each in self.dimensions.items()
        ):
            raise UserError(
                "tune.space: pbt changes values while a trial trains, so it takes only ranges of the two rates"
            )
        tune = self._job.tune
        if (tune.max_milliseconds or tune.max_megabytes) and tune.search != "timed":
            raise UserError(
                "tune: only the search timed measures the models, so with a limit on their latency or size, "
                "leave out search and scheduler, and any key of space but the two rates"
            )
        for key, dimension in self.dimensions.items():
            if tune.search == "rates" or (tune.search == "timed" and key != MODEL):
                self._check_rate(key, dimension)
            if has_trait(key, Trait.SCORING):
                raise UserError(f"tune.space: {key} cannot be searched, as the trials' scores would not compare")
            if dimension.bounds and not has_trait(key, Trait.SAME_CORPUS):
                raise UserError(f"tune.space: the corpus is prepared for each value of {key}, so list them as a choice")
            jobs = list(self._jobs_beside(key))
            if has_trait(key, Trait.NEUTRAL) or all(_idle_because(job, key) for job in jobs):
                why = _idle_because(jobs[0], key) or "it changes only how a run goes, not what it learns"
                raise UserError(f"tune.space: searching {key} would have no effect: {why}")

    def _check_rate(self, key: str, dimension: Dimension) -> None:
        if key not in RATES or not (ends := dimension.log_uniform):
            search = self._job.tune.search
            raise UserError(f"tune.space: the search {search} takes only log_uniform ranges of the two rates; use tpe")
        if key not in self._left and not ends[0] <= (own := value_at(self._job, key)) <= ends[1]:
            raise UserError(
                f"tune.space: the search starts from {key}={own:g}, which lies outside its range; "
                "widen that, or set tune.search=tpe"
            )

    @property
    def corners(self) -> list[dict[str, object]]:
        """Each combination of the ends of the ranges that the job gives, unless it is the job's own values."""
        ranged = {key: self._ends(key) for key, each in self._job.tune.space.items() if each.bounds}
        ends = (dict(zip(ranged, values, strict=True)) for values in product(*ranged.values()))
        return [corner for corner in ends if corner and self.own | corner != self.own]

    def corpus_variants(self) -> list[dict[str, object]]:
        """Each combination of the searched values that needs a corpus or a model of its own."""
        listed = {
            key: [self.own[key], *(value for value in self._ends(key) if value != self.own[key])]
            for key in self.dimensions
            if not has_trait(key, Trait.SAME_CORPUS)
        }
        return [dict(zip(listed, values, strict=True)) for values in product(*listed.values())]

    def edges(self, values: Values) -> list[str]:
        """The keys whose value lies at an end of its range, past which there may be a better one."""
        found = []
        for key, dimension in self.dimensions.items():
            given = [values[key], *self._ends(key)]
            numbers = [each for each in given if isinstance(each, int | float) and not isinstance(each, bool)]
            if numbers != given or not (dimension.bounds or len(given) > 3):
                continue
            value, *ends = numbers
            scale = math.log if dimension.log_uniform and value > 0 else float
            low, high = scale(min(ends)), scale(max(ends))
            margin = _EDGE * (high - low) if dimension.bounds else 0
            if (scale(value) <= low + margin and min(ends) != 0) or scale(value) >= high - margin:
                found.append(key)
        return found

    def _ends(self, key: str) -> list[object]:
        dimension = self.dimensions[key]
        bounds: list[object] = [int(end) if key in self.integers else end for end in dimension.bounds or ()]
        return dimension.choice or dimension.grid or bounds

    def _jobs_beside(self, key: str) -> Iterator[Job]:
        """With each given value of `key`, and with each of every other key, the rest at their first."""
        first = {other: self._ends(other)[0] for other in self.dimensions}
        for other in self.dimensions:
            for value in self._ends(other):
                try:
                    yield self._job.replace(first | {other: value})
                except UserError as error:
                    raise UserError(f"tune.space: {error}") from None

    def _takes_integers(self, key: str) -> bool:
        ends = self.dimensions[key].bounds or []
        try:
            self._job.replace({key: ends[1] - 0.5 if ends[1] > 1 else ends[1] / 2})
        except UserError:
            return all(end.is_integer() for end in ends)
        return False

    def _grid_values(self, key: str) -> Sequence[object] | None:
        dimension, tune = self.dimensions[key], self._job.tune
        if tune.search != "grid" or not (ends := dimension.bounds):
            return dimension.grid or (dimension.choice if tune.search == "grid" else None)
        listed = math.prod(len(each.grid or each.choice or [0]) for each in self.dimensions.values())
        ranges = sum(bool(each.bounds) for each in self.dimensions.values())
        points = max(int(((tune.trials or _DEFAULT_TRIALS) / listed) ** (1 / ranges) + 1e-9), 2)
        values = (np.geomspace if dimension.log_uniform else np.linspace)(ends[0], ends[1], points).tolist()
        return sorted(set(map(round, values))) if key in self.integers else values


def _idle_because(job: Job, key: str) -> str | None:
    train = job.train
    frozen = bool({"encoder", "encoder.*", "all_but_classifier"} & set(train.freeze or ()))
    reasons: dict[tuple[str, ...], object] = {
        ("train.encoder_lr", "train.layer_decay"): frozen and "the encoder is frozen",
        **{(key,): why for key, why in job.spec.idle_keys.items()},
        ("train.gamma", "train.gamma_every"): train.schedule != "step" and "train.schedule is not step",
        ("train.epochs",): train.max_steps and "train.max_steps is set",
        ("train.loss_scale",): train.precision not in ("fp16", "auto") and "train.precision is not fp16",
        ("train.eval_at_start",): "trials take no baseline",
        tuple(unread_sections(job)): f"the task is {job.task}",
        tuple(keys_with(Trait.SCRATCH)): job.model.name not in FROM_SCRATCH and "the model does not start from scratch",
        ("extraction.augment",): not job.extraction.augment.enabled and "augmentation is off",
        _SET_BY_GLINER2: job.extraction.like_gliner2 and "like_gliner2 is set",
    }
    return next((why for keys, why in reasons.items() if isinstance(why, str) and is_within(key, keys)), None)
