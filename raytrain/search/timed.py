"""The search `timed`: the best model that a number of seconds allows.

It first surveys each model, which gives its pace and, for some tasks, the score of its frozen states. The likeliest
models then race for equal seconds. The leader trains at its full length, a rival that the race cut short gets another
chance, and what time is left goes to the neighbours of the best trial's rates and length.

Every trial has a whole schedule that fits the time, so each ends as a usable model. A proposal follows from the trials
so far, the plan of the race and the seconds left, so a resumed sweep needs no other state.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import NamedTuple, Protocol, cast

from raytrain.job import Job
from raytrain.job.keys import MODEL, RATES
from raytrain.job.rates import Rates, place_of, rate_at
from raytrain.results import ModelSummary, Pace
from raytrain.search.space import Space, nearest_in
from raytrain.search.state import SweepState, Trial

STEPS = "train.max_steps"
SURVEYED_ROWS = 500
"""A survey scores this many validation rows at most."""
_SURVEY_SHARE = 0.3
"""No survey starts after this share of the minutes, once there is a model to train."""
_RACE_SHARE = 0.3
_RIVAL_SHARE = 0.5
"""These two are shares of the time that is left."""
_MOST_RACING = 3
_MOST_RETREATS = 3
"""While all trials fail, so many ever lower rates are tried."""
_ALIKE = 1.3
"""Lengths within this factor of each other count as one."""
_LEAST_STEPS = 10
_LEAST_IN_A_RACE = 30
_WORTH_ANOTHER_CHANCE = 3
"""A rival trains again only if it then gets this many times its steps."""
_MOST_STRETCH = 4
"""No trial is longer than this many times its model's default length."""
_PLANNED = 0.9
"""Of the seconds that a trial may take, so that a machine which slows a little does not cut it short."""
_EVALUATION_SHARE, _MOST_EVALUATIONS, _LEAST_ROWS = 0.08, 5, 1000
_MOVES = ((1, 0, 1), (0, 0, 2), (-1, 0, 1), (0, 1, 1), (0, -1, 1), (0, 0, 0.5), (1, 1, 1), (-1, 0, 2), (-1, -1, 1))
"""Places on the ladder of the encoder's rate and of the head's, and a factor for the length. The likeliest first."""
_MOVES_WITHOUT_A_DEADLINE = 3


class Candidate(Protocol):
    """A starting model, with the defaults that it takes on the job's data."""

    @property
    def steps(self) -> int: ...
    def default_rates(self, steps: int) -> Rates: ...


class Proposal(NamedTuple):
    values: dict[str, object]
    derived: dict[str, object]
    is_survey: bool = False


class TimedSearch:
    def __init__(
        self, job: Job, stated: Job, space: Space, state: SweepState, models: Mapping[str, Candidate], rows: int
    ) -> None:
        """`rows` are those of the validation set."""
        self._job, self._space, self._state, self._models, self._rows = job, space, state, models, rows
        self._left_to_it = stated.auto_keys()
        self._has_length = bool(stated.train.max_steps) or "train.epochs" not in self._left_to_it
        self._at_a_time, self._afterwards = 1, 0.0

    @property
    def widest_round(self) -> int:
        return max(len(self._models), 1 + (len(_MOVES) if self._job.tune.minutes else _MOVES_WITHOUT_A_DEADLINE))

    def propose(self, seconds: float, at_a_time: int = 1, afterwards: float = 0) -> Proposal | None:
        """None if nothing can start now. The winner is to be trained `afterwards` more times within `seconds`."""
        state, self._at_a_time, self._afterwards = self._state, at_a_time, afterwards
        if survey := self._survey(seconds):
            return survey
        is_surveying = any(trial.status == "running" for trial in state.surveys)
        if is_surveying or not self._ranked() or len(state.searched) >= (self._job.tune.trials or math.inf):
            return None
        if state.race is None:
            state.race = self._race(seconds)
        return next((self._trial(values) for values in self._wanted(state.race, seconds) if self._is_new(values)), None)

    def _survey(self, seconds: float) -> Proposal | None:
        surveyed = {self._model_of(trial.values) for trial in self._state.surveys}
        is_late = seconds < (1 - _SURVEY_SHARE) * 60 * (self._job.tune.minutes or 0)
        name = next((name for name in self._models if name not in surveyed), None)
        if name is None or (is_late and self._ranked()) or self._state.searched:
            return None
        return Proposal(self._named(name), {"train.eval_rows": min(self._scored_rows(), SURVEYED_ROWS)}, True)

    def _race(self, seconds: float) -> dict[str, int]:
        """The steps of each model that races. One that is too slow to learn anything is left out, unless it leads."""
        ranked = self._ranked()
        has_scores = any(trial.survey.frozen for trial in self._state.surveys if trial.survey)
        likely = ranked[:_MOST_RACING] if has_scores else ranked
        each = seconds * _RACE_SHARE / math.ceil(len(likely) / self._at_a_time)
        race = {}
        for name in likely:
            steps = self._length(name, each + self._pace(name).ending)
            leads = has_scores and name == ranked[0] and self._fitting(name, seconds) >= _LEAST_IN_A_RACE
            if leads or steps >= min(_LEAST_IN_A_RACE, self._models[name].steps):
                race[name] = max(steps, min(_LEAST_STEPS, self._models[name].steps))
        return race or {min(ranked, key=lambda name: self._pace(name).step): 0}

    def _wanted(self, race: Mapping[str, int], seconds: float) -> Iterator[dict[str, object]]:
        """Settings that fit the time, the most promising first. Some may have been tried."""
        searched, finished = self._state.searched, self._state.finished
        if len(race) > 1:
            yield from (self._defaults(name, steps) for name, steps in race.items() if seconds > 0 or not searched)
            if any(trial.status == "running" for trial in searched[: len(race)]):
                return
        live = [trial for trial in searched if trial.status == "running"]
        if not (finished or live):  # There must be a model, however little time is left.
            for lower, name in product(range(_MOST_RETREATS), race):
                steps = max(self._last_or_usual(name, seconds), min(_LEAST_STEPS, self._models[name].steps))
                yield self._moved(self._defaults(name, steps), [-lower, -lower])
            return
        leader = self._model_of((finished or live)[0].values)
        if (steps := self._last_or_usual(leader, seconds)) > _ALIKE * self._longest(leader):
            yield self._defaults(leader, steps)
        for rival in (name for name in self._ranked()[:_MOST_RACING] if name != leader and finished):
            steps = self._length(rival, seconds * _RIVAL_SHARE)
            if steps >= max(_WORTH_ANOTHER_CHANCE * self._longest(rival), _LEAST_IN_A_RACE):
                yield self._defaults(rival, steps)
        # Idle workers try the neighbours of a longer trial that is under way.
        own = [trial for trial in (*finished[:1], *live) if self._model_of(trial.values) == leader]
        yield from self._neighbours(max(own, key=_steps_of).values, seconds)

    def _neighbours(self, values: dict[str, object], seconds: float) -> Iterator[dict[str, object]]:
        name = self._model_of(values)
        longest = min(self._fitting(name, seconds), _MOST_STRETCH * self._models[name].steps)
        for *places, factor in _MOVES[: _MOVES_WITHOUT_A_DEADLINE if math.isinf(seconds) else None]:
            steps = int(cast(int, values[STEPS]) * factor)
            if steps <= _ALIKE * longest and (factor == 1 or (steps >= _LEAST_STEPS and not self._has_length)):
                yield self._moved(values, places) | {STEPS: min(steps, longest)}

    def _moved(self, values: dict[str, object], places: Sequence[float]) -> dict[str, object]:
        moved = dict(values)
        for key, by in zip(RATES, places, strict=True):
            if by and key in values:
                rate = rate_at(place_of(cast(float, values[key])) + int(by))
                moved[key] = nearest_in(self._space.dimensions[key], rate)
        return moved

    def _is_new(self, values: dict[str, object]) -> bool:
        return not any(_is_alike(trial, values) for trial in self._state.searched)

    def _ranked(self) -> list[str]:
        """The models that may win, by their frozen scores or else as they are listed."""
        usable = [trial for trial in self._state.surveys if trial.survey and not self.ruled_out(trial)]
        usable.sort(
            key=lambda trial: -trial.survey.frozen.objective if trial.survey and trial.survey.frozen else math.inf
        )
        return [self._model_of(trial.values) for trial in usable]

    def starting_trial(self) -> Trial | None:
        """The one that is about what `train` would have done with the first model, if there was time for it."""
        name, model = next(iter(self._models.items()))
        usual = self._defaults(name, model.steps)
        return next((trial for trial in self._state.searched if _is_alike(trial, usual)), None)

    def ruled_out(self, trial: Trial) -> str | None:
        tune, survey = self._job.tune, trial.survey
        if not survey:
            return trial.error
        if survey.megabytes > (tune.max_megabytes or math.inf):
            return f"it has {survey.megabytes:,.1f} MB, more than tune.max_megabytes={tune.max_megabytes:g}"
        if survey.milliseconds > (most := tune.max_milliseconds or math.inf):
            return f"it takes {survey.milliseconds:,.1f} ms for a row, more than tune.max_milliseconds={most:g}"
        return None

    def models(self) -> Iterator[ModelSummary]:
        surveys = {self._model_of(trial.values): trial for trial in self._state.surveys}
        for name in self._models:
            trial = surveys.get(name)
            survey = trial.survey if trial else None
            yield ModelSummary(
                name=name,
                frozen_score=survey.frozen.score if survey and survey.frozen else None,
                step_seconds=trial.pace.step if trial and trial.pace else None,
                milliseconds=survey.milliseconds if survey else None,
                megabytes=survey.megabytes if survey else None,
                ruled_out=self.ruled_out(trial) if trial else "there was no time to measure it",
            )

    def _last_or_usual(self, name: str, seconds: float) -> int:
        """The model's default length. If no second trial of it would fit, this one takes all the time."""
        usual, fitting = self._models[name].steps, self._fitting(name, seconds)
        is_last = self._fitting(name, seconds / 2) < usual and not self._has_length
        return fitting if is_last else min(fitting, usual)

    def _length(self, name: str, seconds: float) -> int:
        return min(self._fitting(name, seconds), self._models[name].steps)

    def _fitting(self, name: str, seconds: float) -> int:
        """The most steps of a trial that can end, and be exported if it wins, within the time."""
        if math.isinf(seconds):
            return _MOST_STRETCH * self._models[name].steps
        pace = self._pace(name)
        own = _PLANNED * (seconds - pace.ending) / (1 + self._afterwards) - 2 * pace.start
        return int(min(own - self._evaluation(name), own * (1 - _EVALUATION_SHARE)) / pace.step)

    def _pace(self, name: str) -> Pace:
        """The latest, since the machine may have become slower."""
        own = (trial.pace for trial in reversed(self._state.trials) if self._model_of(trial.values) == name)
        return next(filter(None, own))

    def _longest(self, name: str) -> int:
        return max((_steps_of(each) for each in self._state.searched if self._model_of(each.values) == name), default=0)

    def _defaults(self, name: str, steps: int) -> dict[str, object]:
        own = dict(zip(RATES, self._models[name].default_rates(steps), strict=True))
        rates = {
            key: nearest_in(dimension, own[key]) if key in self._left_to_it else self._space.own[key]
            for key, dimension in self._space.dimensions.items()
            if key in RATES
        }
        return self._named(name) | rates | {STEPS: steps}

    def _trial(self, values: dict[str, object]) -> Proposal:
        name, steps = self._model_of(values), cast(int, values[STEPS])
        affordable = int(_EVALUATION_SHARE * steps * self._pace(name).step / self._evaluation(name))
        every = math.ceil(steps / min(max(affordable, 1), _MOST_EVALUATIONS))
        intervals: dict[str, object] = {
            key: every for key in ("train.eval_every", "train.save_every") if key in self._left_to_it
        }
        rows = self._scored_rows()
        return Proposal(values, {**intervals, **({"train.eval_rows": rows} if rows < self._rows else {})})

    def _evaluation(self, name: str) -> float:
        return self._pace(name).evaluation * self._scored_rows() / self._rows

    def _scored_rows(self) -> int:
        """All trials score the same validation rows: as many as the slowest model can afford."""
        rows, minutes = min(self._rows, self._job.train.eval_rows or self._rows), self._job.tune.minutes
        if searched := self._state.searched:
            return cast(int, searched[0].derived.get("train.eval_rows", rows))
        if not (minutes and (seconds := [self._pace(name).evaluation for name in self._ranked()])):
            return rows
        return min(rows, max(int(self._rows * minutes * 60 * _EVALUATION_SHARE / 4 / max(seconds)), _LEAST_ROWS))

    def _named(self, name: str) -> dict[str, object]:
        return {MODEL: name} if MODEL in self._space.dimensions else {}

    def _model_of(self, values: Mapping[str, object]) -> str:
        return str(values.get(MODEL, self._job.model.name))


def _steps_of(trial: Trial) -> int:
    return cast(int, trial.values[STEPS])


def _is_alike(trial: Trial, values: dict[str, object]) -> bool:
    steps = cast(int, values[STEPS])
    return trial.values | {STEPS: steps} == values and 1 / _ALIKE <= _steps_of(trial) / steps <= _ALIKE
