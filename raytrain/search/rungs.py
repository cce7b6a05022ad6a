"""The rungs, which are the steps at which trials are compared, and what they are compared by."""

import math

import numpy as np

from raytrain.job import Job
from raytrain.job.core import has_trait
from raytrain.job.keys import Trait
from raytrain.results import Scores, numbers_in, objective
from raytrain.search.state import Point, Trial
from raytrain.training.schedule import warmup_steps

_ASHA_CUTOFF = 75
"""The percentile of a rung's earlier results that a trial must reach to go on."""
_FIRST_RUNG = 0.15
_SECOND_RUNG = 0.3
"""Of the way from the first to the end. A later rung would have little left to save."""
COOL_DOWNS = {0.1: 0.05, 0.3: 0.1}
"""The rungs of the search `rates`, each with its cool-down. At its peak, a high rate looks worse than it ends."""
_GENERATIONS = 5
_TIE_BREAK = 1e-7
_METRIC_TELLS_FROM = 1 / 3
"""Earlier, fresh heads score 0 or by chance, and the validation loss says more about how a trial will end."""


def rung_shares(job: Job, steps: int) -> list[float]:
    """As shares of a trial's steps, since trials may differ in length. `steps` are those of the sweep's own job."""
    first = min(max(_FIRST_RUNG, warmup_steps(job.train, steps) / steps), 1.0)
    if job.tune.search == "rates":
        return _cooled_rungs(job, steps)
    if job.tune.search == "timed":
        return []
    match job.tune.scheduler:
        case "asha":
            return [first, first + (1 - first) * _SECOND_RUNG] if first < 1 else []
        case "pbt":
            ends = {
                math.ceil(steps * (first + (1 - first) * each / (_GENERATIONS - 1))) for each in range(_GENERATIONS)
            }
            return [end / steps for end in sorted(ends) if end < steps]
        case "none":
            return []
        case _:  # One of Tune's, which picks its own rungs among these.
            return [tenths / 10 for tenths in range(1, 10)]


def _cooled_rungs(job: Job, steps: int) -> list[float]:
    """In a very short run, or after a long warm-up, there may be room for fewer."""
    rungs: dict[int, float] = {}
    for planned in COOL_DOWNS:
        share = max(planned, warmup_steps(job.train, steps) / steps)
        if (step := step_at(share, steps)) + cooling_steps(job, steps, share) < steps:
            rungs.setdefault(step, share)
    return list(rungs.values())


def cooling_steps(job: Job, steps: int, share: float) -> int:
    """How long a trial is cooled down at this rung."""
    if job.tune.search != "rates":
        return 0
    return step_at(COOL_DOWNS[max(planned for planned in COOL_DOWNS if planned <= share)], steps)


def step_at(share: float, steps: int) -> int:
    return math.ceil(share * steps - 1e-9)


def rung_steps(job: Job, steps: int, shares: list[float]) -> dict[int, float]:
    """For one trial, with the share that each stands for. None lies within the trial's own warm-up."""
    rungs = {step_at(share, steps): share for share in shares}
    return {step: share for step, share in rungs.items() if warmup_steps(job.train, steps) <= step < steps}


def judge(job: Job, scores: Scores, metric: str, step: int, share: float) -> Point:
    value = objective(scores, metric) - _TIE_BREAK * math.log1p(scores["loss"])
    is_early = share < _METRIC_TELLS_FROM and job.tune.search != "rates"  # That search weighs the loss by itself.
    if is_early and all(has_trait(key, Trait.SAME_LOSS) for key in job.tune.space):
        value = -scores["loss"]
    return Point(
        step=step, share=share, score=scores[metric], objective=value, loss=scores["loss"], metrics=numbers_in(scores)
    )


def passes_asha(point: Point, others: list[Trial]) -> bool:
    earlier = [each.objective for trial in others for each in trial.curve if each.share == point.share]
    return not earlier or point.objective >= float(np.percentile(earlier, _ASHA_CUTOFF))
