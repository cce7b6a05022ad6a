"""The runs that a sweep's trials are made from: one for each model, fold or other value that changes the corpus."""

from dataclasses import replace
from typing import NamedTuple

from raytrain.job.keys import FOLD, Values
from raytrain.training.run import Run

_LOSS_GROWTH_LIMIT = 100
"""With clipping and Adam, a rate that is far too high gives a huge loss, and seldom a NaN."""


class Variants(NamedTuple):
    runs: list[tuple[Values, Run]]

    def run_with(self, values: Values, max_tokens: int | None = None) -> Run:
        own = {key: values[key] for fixed, _ in self.runs for key in fixed if key in values}
        base = next(run for fixed, run in self.runs if fixed == own)
        return base.with_values({**values, **({"train.max_tokens": max_tokens} if max_tokens else {})})

    def of_trial(self, number: int, values: Values, max_tokens: int | None) -> Run:
        run = self.run_with({**values, "train.eval_at_start": False, "train.keep_last": 1}, max_tokens)
        if FOLD in values:  # Its score stands for a model that has no validation to choose a checkpoint by.
            run = run.with_values({"train.eval_every": run.steps})
        return replace(run, folder=run.folder.trial(number), loss_growth_limit=_LOSS_GROWTH_LIMIT, sweep=run.folder)
