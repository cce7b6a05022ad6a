"""The next values to try, as a function of the trials so far, so that a resumed sweep needs no sampler's state."""

import math
import warnings
from itertools import chain
from random import Random

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import TrialState, create_trial

from raytrain.job import Job, RateChange, Train
from raytrain.search.space import Space
from raytrain.search.state import SweepState, Trial
from raytrain.storage.files import copy
from raytrain.storage.run_folder import RunFolder

_RANDOM_TRIALS = 4
_MOST_CORNERS = 8
_MOST_DRAWS = 8
_SHARE_REPLACED = 0.25
_FACTORS = (0.5, 0.8, 1.25, 2.0)


def propose(job: Job, space: Space, trials: list[Trial], *, corners_first: bool = False) -> dict[str, object] | None:
    """A setting that no trial has had, if one is left."""
    if not trials:
        return space.own
    tried = [{key: trial.values[key] for key in space.dimensions} for trial in trials]
    draws = (_draw(job, space, trials, attempt, corners_first=corners_first) for attempt in range(_MOST_DRAWS))
    left = space.settings() if math.isfinite(space.size) else ()
    return next((values for values in chain(draws, left) if values not in tried), None)


def _draw(job: Job, space: Space, trials: list[Trial], attempt: int, *, corners_first: bool) -> dict[str, object]:
    """TPE is fond of the best setting so far, so the later attempts draw at random."""
    cells = [cell for cell in space.grid if cell != space.own]
    fixed = cells[(len(trials) - 1) % len(cells)]
    # Draws seldom come near a corner. A grid has its own, and with many ranges they would be the whole sweep.
    corners = space.corners if corners_first and job.tune.search != "grid" else []
    if len(trials) <= len(corners) <= _MOST_CORNERS and not attempt:
        fixed = fixed | corners[len(trials) - 1]
    distributions = {key: _distribution(space, key) for key in space.dimensions if key not in fixed}
    if not distributions:
        return {key: fixed[key] for key in space.dimensions}

    seed = (job.train.seed * 1_000_003 + len(trials) + attempt * 1009) % 2**32
    sampler: optuna.samplers.BaseSampler = optuna.samplers.RandomSampler(seed)
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    if job.tune.search == "tpe" and attempt < _MOST_DRAWS // 2:
        with warnings.catch_warnings(action="ignore"):  # Optuna's versions differ in which of these they frown on.
            sampler = optuna.samplers.TPESampler(
                n_startup_trials=_RANDOM_TRIALS, gamma=_good_trials, multivariate=True, seed=seed
            )
    study = optuna.create_study(direction="maximize", sampler=sampler)
    # TPE looks only at the order of the values, and scores at different rungs do not compare, so it is given ranks.
    known = sorted(
        (trial for trial in trials if trial.curve or trial.status == "failed"), key=lambda each: each.standing
    )
    for rank, trial in enumerate(known):
        drawn = {key: _as_drawn(space, key, trial.values[key]) for key in distributions}
        if None not in drawn.values():
            study.add_trial(
                create_trial(state=TrialState.COMPLETE, value=rank, params=drawn, distributions=distributions)
            )
    asked = study.ask(distributions).params
    values = {key: choices[asked[key]] if (choices := space.dimensions[key].choice) else asked[key] for key in asked}
    return {key: (fixed | values)[key] for key in space.dimensions}


def _good_trials(trials: int) -> int:
    """Optuna's own tenth is a single trial for most of a small sweep, too few to say where the good values lie."""
    return min(-(-trials // 4), 25)


def _distribution(space: Space, key: str) -> BaseDistribution:
    dimension = space.dimensions[key]
    if not (ends := dimension.bounds):
        return CategoricalDistribution(range(len(dimension.choice or ())))  # By index, since a value may be a list.
    if key in space.integers:
        return IntDistribution(int(ends[0]), int(ends[1]), log=bool(dimension.log_uniform))
    return FloatDistribution(ends[0], ends[1], log=bool(dimension.log_uniform))


def _as_drawn(space: Space, key: str, value: object) -> float | None:
    """None for a value outside the space, as the job's own may be."""
    dimension = space.dimensions[key]
    if ends := dimension.bounds:
        return value if isinstance(value, int | float) and ends[0] <= value <= ends[1] else None
    choices = dimension.choice or []
    return choices.index(value) if value in choices else None


def next_generation(state: SweepState, space: Space, job: Job, folder: RunFolder) -> list[tuple[int, int]]:
    """Under PBT, the weakest trials take over from the strongest. Returns who took over from whom.

    Until `state` is written, this can be done again with the same result. Tune's own PBT keeps a second copy of every
    checkpoint, takes no searcher, and cannot be resumed from `sweep.json`.
    """
    random = Random(f"{job.train.seed}/{state.generation}")
    # One that ran out of patience has left the population: it has no score at this step, and cannot train on.
    ranking = [trial for trial in state.ranking() if trial.status != "finished"]
    count = max(int(len(ranking) * _SHARE_REPLACED), 1)
    strong = [trial for trial in ranking[:count] if trial.status != "failed"]
    weak = [trial for place, trial in enumerate(ranking[count:], count) if place >= len(ranking) - count or trial.error]
    taken = []
    for trial in weak if strong else ():
        donor = random.choice(strong)
        source, target = (folder.trial(each.number) for each in (donor, trial))
        copy(source.checkpoints, target.checkpoints)
        copy(source.metrics, target.metrics)
        train = job.replace(donor.values).train
        current: Train | RateChange = train.rate_changes[-1] if train.rate_changes else train
        rates = {"encoder_lr": current.encoder_lr, "head_lr": current.head_lr}
        for key, dimension in space.dimensions.items():
            (low, high), name = dimension.bounds or [], key.removeprefix("train.")
            rates[name] = min(max(rates[name] * random.choice(_FACTORS), low), high)
        changes = [*(change.model_dump() for change in train.rate_changes), {"step": donor.curve[-1].step + 1, **rates}]
        trial.values = donor.values | {"train.rate_changes": changes}
        trial.status, trial.error, trial.curve = "running", None, list(donor.curve)
        taken.append((trial.number, donor.number))
    state.generation += 1
    return taken
