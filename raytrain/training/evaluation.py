"""The one evaluator, for validation, the test, `evaluate` and `compare`: each row once, on any number of ranks."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from raytrain.data.groups import Groups
from raytrain.data.sources import named_validation_splits
from raytrain.data.store import Ids
from raytrain.job.keys import Values
from raytrain.results import Scores, Validation
from raytrain.tasks.contract import Batch, Task
from raytrain.tasks.outcome import Counts, Outcome, total
from raytrain.training.annotations import annotate
from raytrain.training.batches import ROWS_PER_RANK, Chunk, SplitCollator
from raytrain.training.failures import explaining_failure
from raytrain.training.index import build_index
from raytrain.training.run import Run
from raytrain.training.tally import Tally, grouped
from raytrain.training.world import World

THRESHOLDS = (0.1, 0.15, 0.2, 0.25, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)
_LEAST_ROWS = 50
"""With fewer, a fitted threshold or temperature is mostly luck."""
_AT_THRESHOLDS = ("counts_at", "loss_and_counts_at")

See = Callable[[dict[int, Outcome]], None]
"""Is handed the outcomes by row id, some at a time and in order."""


class Evaluator:
    """Scores one split, on at most `most_rows` of it. With `reused`, it collates them only once."""

    def __init__(
        self, run: Run, split: str, world: World, most_rows: int | None = None, *, reused: bool = False
    ) -> None:
        self._run, self._split, self._world = run, split, world
        annotate(run, [split], world)
        self._ids = _scored_ids(run, split, most_rows)
        self.rows = len(self._ids)
        self._chunks: Callable[[], Iterable[Chunk]] = cache(lambda: list(self._collate())) if reused else self._collate

    def score(self, model: nn.Module, see: See | None = None, threshold: float | None = None) -> Scores:
        """The metrics, on every rank."""
        task = self._run.task if threshold is None else self._run.with_chosen({"model.threshold": threshold}).task

        def judge(batch: Batch) -> tuple[Tensor, list[Counts], list[Outcome]]:
            loss, outcomes = task.evaluate(model, batch)
            return loss, [total(outcomes)], outcomes

        return self._scores(model, judge, 1, see)[0]

    def score_at(self, model: nn.Module, thresholds: Sequence[float] = THRESHOLDS) -> dict[float, Scores]:
        """What `score` gives at each value of `model.threshold`, in one pass where the task can."""
        task = self._run.task
        if task.overrides("group_metrics") or (task.overrides("evaluate") and not task.overrides(*_AT_THRESHOLDS)):
            return {each: self.score(model, threshold=each) for each in thresholds}
        # A built-in task's own single pass would not call a subclass's `counts_at`.
        kind = Task if task.overrides("counts_at") and not task.overrides("loss_and_counts_at") else type(task)
        scores = self._scores(
            model, lambda batch: (*kind.loss_and_counts_at(task, model, batch, thresholds), []), len(thresholds)
        )
        return dict(zip(thresholds, scores, strict=True))

    @torch.no_grad()
    def _scores(
        self,
        model: nn.Module,
        judge: Callable[[Batch], tuple[Tensor, list[Counts], list[Outcome]]],
        ways: int,
        see: See | None = None,
    ) -> list[Scores]:
        """`judge` counts a batch in so many `ways`."""
        run, split, world = self._run, self._split, self._world
        model.eval()
        index = build_index(run.task, run.corpus, split, self._ids, model, world)
        totals, sizes, values = [Counts() for _ in range(ways)], [], dict[int, tuple[Hashable, Any]]()
        for chunk in self._chunks():
            judged: dict[int, Outcome] = {}
            for ids, batch in chunk:
                with explaining_failure(run, world, f"in scoring data.{split}", split, ids.copy):
                    loss, counted, outcomes = judge(replace(batch.to(world.device), index=index))
                if batch.rows:
                    sizes.append((batch.rows, batch.loss_units, float(loss)))
                    judged.update(zip(ids.tolist(), outcomes, strict=True) if outcomes else ())
                    for own, counts in zip(totals, counted, strict=True):
                        own.update(counts)
            values |= {row: (each.group, each.value) for row, each in judged.items() if each.value is not None}
            if see:
                see(_in_order(world.gather(judged)))
        all_sizes, all_totals, all_values = zip(*world.gather((sizes, totals, values)), strict=True)
        rows, units, losses = map(sum, zip(*(each for own in all_sizes for each in own), strict=True))
        stored, groups = run.corpus.splits[split], grouped(_in_order(all_values).values())
        # A test file may have no labels.
        common = {"rows": rows - stored.findings.unlabelled} | ({"loss": losses / units} if units else {})
        tallies = (Tally(sum(counts, Counts()), groups) for counts in zip(*all_totals, strict=True))
        return [common | each.scores(run.task, stored.labels) for each in tallies]

    def _collate(self) -> Iterator[Chunk]:
        collator, size = SplitCollator(self._run, self._split, self._world), ROWS_PER_RANK * self._world.size
        for start in range(0, self.rows, size):
            yield collator.collate_share(self._ids[start : start + size])


def _scored_ids(run: Run, split: str, most: int | None) -> Ids:
    rows = run.corpus.splits[split].rows
    most = min(rows, most or rows)
    if most < rows and run.job.spec.reader.has_queries:
        return Groups(run.corpus, split).sample(most)
    return np.arange(most) * rows // most  # Spread evenly, since a file may be sorted by label.


def _in_order(parts: Iterable[Mapping[int, Any]]) -> dict[int, Any]:
    merged = {row: each for part in parts for row, each in part.items()}
    return {row: merged[row] for row in sorted(merged)}


class Validator:
    """Scores the validation sets. If `model.threshold` is `auto`, the scores are at the best one for the first set."""

    def __init__(self, run: Run, world: World, most_rows: int | None = None) -> None:
        self._run = run
        self._evaluator = cache(lambda split: Evaluator(run, split, world, most_rows, reused=True))

    def score(self, model: nn.Module) -> Validation:
        found = self._score_first(model)
        if named := named_validation_splits(self._run.job.data):
            found["validation_sets"] = {
                name: found["validation"]
                if split == "validation"
                else self._evaluator(split).score(model, threshold=found.get("threshold"))
                for name, split in named.items()
            }
        return found

    def _score_first(self, model: nn.Module) -> Validation:
        run, evaluator = self._run, self._evaluator("validation")
        labels, is_auto = run.corpus.splits["validation"].labels, "model.threshold" in run.task.stated.auto_keys()
        if not (is_auto and evaluator.rows >= _LEAST_ROWS and run.task.has_threshold(labels)):
            return Validation(validation=evaluator.score(model))
        curve = evaluator.score_at(model)
        best = best_threshold(curve, run.main_score(), run.job.model.threshold)
        return Validation(validation=curve[best], threshold=best)


def best_threshold(curve: Mapping[float, Scores], metric: str, usual: float) -> float:
    return max(curve, key=lambda threshold: (curve[threshold].get(metric, 0), -abs(threshold - usual)))


def fitted_values(run: Run, scores: Validation | None) -> Values:
    """The job keys that a model with these validation scores is exported with."""
    if not scores:
        return {}
    own = run.task.fitted_values(scores["validation"]) if scores["validation"]["rows"] >= _LEAST_ROWS else {}
    return {**own, **({"model.threshold": scores["threshold"]} if "threshold" in scores else {})}


def with_fitted(run: Run, scores: Validation | None) -> Run:
    """With the threshold that gave these scores stated, so that no other is fitted."""
    return run.with_values({"model.threshold": run.job.model.threshold, **fitted_values(run, scores)})
