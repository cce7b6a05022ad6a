"""The rungs, which are the steps at which trials are compared, and what they are compared by."""

import math

from raytrain.job import Job, has_trait
from raytrain.keys import Trait
from raytrain.results import Scores, objective
from raytrain.search.state import Point
from raytrain.training.schedule import warmup_steps

REDUCTION = 4
"""At each of ASHA's rungs, the best quarter of the trials go on."""
_FIRST_RUNG = 0.15
_SECOND_RUNG = 0.3
"""Of the way from the first to the end. A later rung would have little left to save."""
_GENERATIONS = 5
_TIE_BREAK = 1e-7
_METRIC_TELLS_FROM = 1 / 3
"""Earlier, fresh heads score 0 or by chance, and the validation loss says more about how a trial will end."""


def rung_shares(job: Job, steps: int) -> list[float]:
    """As shares of a trial's steps, since trials may differ in length. `steps` are those of the sweep's own job."""
    first = min(max(_FIRST_RUNG, warmup_steps(job.train, steps) / steps), 1.0)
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


def rung_steps(job: Job, steps: int, shares: list[float]) -> dict[int, float]:
    """For one trial, with the share that each stands for. None lies within the trial's own warm-up."""
    rungs = {math.ceil(share * steps - 1e-9): share for share in shares}
    return {step: share for step, share in rungs.items() if warmup_steps(job.train, steps) <= step < steps}


def judge(job: Job, scores: Scores, metric: str, step: int, share: float) -> Point:
    value = objective(scores, metric) - _TIE_BREAK * math.log1p(scores["loss"])
    if share < _METRIC_TELLS_FROM and all(has_trait(key, Trait.SAME_LOSS) for key in job.tune.space):
        value = -scores["loss"]
    return Point(step=step, share=share, score=scores[metric], objective=value)
