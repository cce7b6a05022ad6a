"""The steps at which a trial is judged, and a trial's way from one to the next."""

import math
from collections.abc import Generator
from contextlib import closing
from typing import Any

from raytrain.keys import is_within
from raytrain.search.state import Point
from raytrain.training.batches import Feed
from raytrain.training.checkpoint import Progress
from raytrain.training.loop import Trainer
from raytrain.training.run import Run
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
_LEAVE_THE_LOSS = ("train", "model.dropout", "model.threshold", "extraction.augment")


def _first_share(run: Run) -> float:
    """Of a trial's steps, at which it is first judged."""
    return min(max(_FIRST_RUNG, warmup_steps(run.job.train, run.steps) / run.steps), 1.0)


def judged_shares(sweep: Run) -> list[float]:
    first = _first_share(sweep)
    match sweep.job.tune.scheduler:
        case "asha":
            return [first, first + (1 - first) * _SECOND_RUNG] if first < 1 else []
        case "pbt":
            steps = {
                math.ceil(sweep.steps * (first + (1 - first) * each / (_GENERATIONS - 1)))
                for each in range(_GENERATIONS)
            }
            return [step / sweep.steps for step in sorted(steps) if step < sweep.steps]
        case "none":
            return []


def judged_steps(run: Run, shares: list[float]) -> dict[int, float]:
    """With the share that each stands for. None lies within the trial's own warm-up."""
    steps = {math.ceil(share * run.steps - 1e-9): share for share in shares}
    return {step: share for step, share in steps.items() if warmup_steps(run.job.train, run.steps) <= step < run.steps}


def stages(
    trainer: Trainer, feed: Feed, run: Run, steps: dict[int, float]
) -> Generator[tuple[Point, Progress | None], None, None]:
    """A point for each of the `steps`, and one for the end, which comes with the trial's last state."""

    def point(metrics: dict[str, Any], share: float) -> Point:
        merit = run.merit(metrics) - _TIE_BREAK * math.log1p(metrics["loss"])
        if share < _METRIC_TELLS_FROM and all(is_within(key, _LEAVE_THE_LOSS) for key in run.job.tune.space):
            merit = -metrics["loss"]
        return Point(step=trainer.progress.step, share=share, score=metrics[run.selection_metric()], merit=merit)

    with closing(trainer.fit_in_stages(feed, steps)) as probes:
        for metrics in probes:
            yield point(metrics, steps[trainer.progress.step]), None
    assert trainer.progress.best, "a sweep has validation data, and the last step is evaluated"
    yield point(trainer.progress.best["validation"], 1.0), trainer.progress
