"""What a sweep has found out beside its winner: the gain over the job's own values, and the cost of other rates."""

from collections.abc import Iterator
from typing import cast

from raytrain.job.keys import RATES
from raytrain.results import Margin
from raytrain.search.state import Trial


def margin_over(winner: Trial, other: Trial) -> Margin | None:
    """None if they were never scored at the same share of their steps."""
    values = {key: value for key, value in other.values.items() if value != winner.values.get(key)}
    if other.error:
        return Margin(trial=other.number, values=values, step=0, winner=None, other=None)
    own = {point.share: point for point in winner.curve}
    if not (shared := [point for point in other.curve if point.share in own]):
        return None
    last = own[shared[-1].share]
    return Margin(trial=other.number, values=values, step=last.step, winner=last.score, other=shared[-1].score)


def neighbours(winner: Trial, trials: list[Trial]) -> Iterator[Margin]:
    """For each rate, the next lower and the next higher that were tried with all else the same."""
    for key in (key for key in RATES if key in winner.values):
        own = cast(float, winner.values[key])
        in_line = {
            cast(float, trial.values[key]): trial for trial in trials if trial.values | {key: own} == winner.values
        }
        lower, higher = ([rate for rate in sorted(in_line) if side * (rate - own) > 0] for side in (-1, 1))
        yield from filter(None, (margin_over(winner, in_line[rate]) for rate in lower[-1:] + higher[:1]))
