"""The next values to try, as a function of the trials so far, so that a resumed sweep needs no sampler's state."""

import warnings
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import TrialState, create_trial

from raytrain.job import Job
from raytrain.search.space import Space, bounds
from raytrain.search.state import Trial

_RANDOM_TRIALS = 4


def propose(job: Job, space: Space, trials: list[Trial]) -> dict[str, Any]:
    if not trials:
        return space.own
    cells = [cell for cell in space.grid if cell != space.own]
    fixed = cells[(len(trials) - 1) % len(cells)]
    distributions = {key: _distribution(space, key) for key in space.dimensions if key not in fixed}
    if not distributions:
        return fixed

    seed = (job.train.seed * 1_000_003 + len(trials)) % 2**32
    sampler: optuna.samplers.BaseSampler = optuna.samplers.RandomSampler(seed)
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    if job.tune.search == "tpe":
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
    drawn = study.ask(distributions).params
    values = {key: choices[drawn[key]] if (choices := space.dimensions[key].choice) else drawn[key] for key in drawn}
    return {key: (fixed | values)[key] for key in space.dimensions}


def _good_trials(trials: int) -> int:
    """Optuna's own tenth is a single trial for most of a small sweep, too few to say where the good values lie."""
    return min(-(-trials // 4), 25)


def _distribution(space: Space, key: str) -> BaseDistribution:
    dimension = space.dimensions[key]
    if not (ends := bounds(dimension)):
        return CategoricalDistribution(range(len(dimension.choice or ())))  # By index, since a value may be a list.
    if key in space.integers:
        return IntDistribution(int(ends[0]), int(ends[1]), log=bool(dimension.log_uniform))
    return FloatDistribution(ends[0], ends[1], log=bool(dimension.log_uniform))


def _as_drawn(space: Space, key: str, value: Any) -> Any:
    """None for a value outside the space, as the job's own may be."""
    dimension = space.dimensions[key]
    if ends := bounds(dimension):
        return value if type(value) in (int, float) and ends[0] <= value <= ends[1] else None
    choices = dimension.choice or []
    return choices.index(value) if value in choices else None
