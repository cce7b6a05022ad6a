"""Training the best settings again on other folds or seeds, and what their scores then say."""

import math
from collections.abc import Iterator
from itertools import product
from statistics import mean, stdev, variance

from raytrain.job import Job
from raytrain.job.keys import FOLD, Values
from raytrain.results import Confirmation, SeedScores, Spread
from raytrain.search.state import SweepState, Trial

_RIVALS = 3
# Student's t at 97.5%, for 1, 2, ... degrees of freedom; past the table it hardly falls.
_T = (12.71, 4.30, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31, 2.26, 2.23, 2.20, 2.18, 2.16, 2.14, 2.13)


def folds_of(job: Job) -> list[Values]:
    """Empty unless the job cross-validates."""
    return [] if job.data.fold else [{FOLD: fold} for fold in range(1, (job.data.folds or 0) + 1)]


def repeats_of(job: Job, values: Values) -> list[dict[str, object]]:
    """The other trainings of a setting. Its own trial has the first fold and the first seed."""
    count = job.train.seeds or 1 + (job.tune.confirm_seeds or 0)
    first = job.replace(values).train.seed
    seeds = [{"train.seed": (first + later) % 2**32} if later else {} for later in range(count)]
    return [{**values, **seed, **fold} for seed, fold in product(seeds, folds_of(job) or [{}])][1:]


def trainings_after_the_search(job: Job, at_a_time: int) -> int:
    """How many turns the repeats of the two best settings take, with the training on all folds."""
    return math.ceil(2 * len(repeats_of(job, {})) / at_a_time) + bool(folds_of(job))


def due_repeats(job: Job, state: SweepState, rivals: list[Trial]) -> Iterator[tuple[Trial, dict[str, object]]]:
    for rival in rivals:
        done = [trial.values for trial in state.trials if trial.confirms == rival.number and not trial.role]
        yield from ((rival, values) for values in repeats_of(job, rival.values) if values not in done)


def trainings_of(trial: Trial, state: SweepState) -> list[Trial]:
    """The trial and those of its repeats that have finished."""
    return [trial, *(each for each in state.trials if each.confirms == trial.number and each.curve and each.progress)]


def by_mean(job: Job, state: SweepState) -> list[Trial]:
    """The settings that have a score on every fold and seed, the best mean first."""
    count = 1 + len(repeats_of(job, {}))
    whole = [trial for trial in state.finished if len(trainings_of(trial, state)) == count]
    return sorted(whole, key=lambda trial: -mean(each.curve[-1].objective for each in trainings_of(trial, state)))


def spread_of(job: Job, state: SweepState, trial: Trial) -> Spread:
    scores = [each.curve[-1].score for each in trainings_of(trial, state)]
    folds = len(folds_of(job)) or None
    return Spread(
        trial=trial.number,
        scores=scores,
        mean=mean(scores),
        deviation=stdev(scores),
        folds=folds,
        seeds=job.train.seeds,
    )


def rivals_of(job: Job, state: SweepState) -> list[Trial]:
    """The settings that are trained again. A mean includes the first training, which must therefore have ended."""
    if not job.is_repeated:
        return contenders(state)
    return state.searched if job.tune.trials == 1 else state.finished[:_RIVALS]


def contenders(state: SweepState) -> list[Trial]:
    ranking = [trial for trial in state.ranking() if trial.status != "failed"][:_RIVALS]
    return ranking if ranking and ranking[0].status == "finished" else []


def confirmation(state: SweepState) -> Confirmation | None:
    """From the new seeds alone, since the winner was chosen for its luck on the first."""
    repeats = {
        contender.number: [
            each.curve[-1] for each in state.trials if each.confirms == contender.number and each.progress
        ]
        for contender in contenders(state)
    }
    objectives = {
        number: [point.objective for point in points] for number, points in repeats.items() if len(points) > 1
    }
    if len(objectives) < 2 or (winner := next(iter(repeats))) not in objectives:
        return None
    rival = max(objectives.keys() - {winner}, key=lambda number: mean(objectives[number]))
    freedom = sum(len(each) - 1 for each in objectives.values())
    pooled = sum(variance(each) * (len(each) - 1) for each in objectives.values()) / freedom
    noise = _T[min(freedom, len(_T)) - 1] * math.sqrt(
        pooled * (1 / len(objectives[winner]) + 1 / len(objectives[rival]))
    )
    lead = mean(objectives[winner]) - mean(objectives[rival])
    scores = [SeedScores(trial=number, scores=[point.score for point in points]) for number, points in repeats.items()]
    return {"trials": scores, "rival": rival, "lead": lead, "noise": noise, "exceeds_noise": lead > noise}
