"""Each named validation set's score before and after training, and whether a drop exceeds chance."""

import math
from collections.abc import Callable
from functools import cache, partial

from torch import nn

from raytrain.data.sources import named_validation_splits
from raytrain.results import Change, Progress, Scores
from raytrain.tasks.outcome import Outcome
from raytrain.training.evaluation import Evaluator, with_fitted
from raytrain.training.run import Run
from raytrain.training.scoring_model import load_starting
from raytrain.training.tally import Tally, paired_intervals, slim
from raytrain.training.world import World

_SAME_LOSS = 0.02
"""Two losses of one model differ by less than this share, whatever the precision."""


def measure_changes(
    run: Run, world: World, progress: Progress, after: dict[str, Scores], trained: Callable[[], nn.Module]
) -> dict[str, Change]:
    """The starting model is scored again only where a score fell, or step 0 did not score the whole set."""
    starting = cache(partial(load_starting, run, world))

    @cache
    def scored(split: str, model: Callable[[], nn.Module]) -> tuple[Scores, list[Outcome]]:
        rows: list[Outcome] = []
        asked = with_fitted(run, progress.baseline) if model is starting else run
        return Evaluator(asked, split, world).score(model(), lambda seen: rows.extend(map(slim, seen.values()))), rows

    baseline = progress.baseline.get("validation_sets", {}) if progress.baseline and not run.job.train.eval_rows else {}
    changes = {}
    for name, split in named_validation_splits(run.job.data).items():
        labels = run.corpus.splits[split].labels
        names = [each for each in run.task.metric_names(labels) if each in after[name]]
        if not names:
            continue
        metric = run.selection_metric() if run.selection_metric() in names else names[0]
        before = baseline.get(name) or scored(split, starting)[0]
        change = changes[name] = Change(metric=metric, before=before[metric], after=after[name][metric], interval=None)
        if change["after"] < change["before"]:
            again, rows = scored(split, starting)
            # Unless the starting model has been replaced since step 0.
            if math.isclose(again.get("loss", 0), before.get("loss", 0), rel_tol=_SAME_LOSS):
                score = partial(_one_metric, run, labels, metric)
                change["interval"] = paired_intervals(rows, scored(split, trained)[1], score, score)[metric]
    return changes


def _one_metric(run: Run, labels: object, metric: str, tally: Tally) -> dict[str, float]:
    return {name: score for name, score in tally.scores(run.task, labels).items() if name == metric}
