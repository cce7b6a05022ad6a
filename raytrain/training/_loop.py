"""The training loop. It runs unchanged in a Ray Train worker, a Tune trial and a unit test."""

import math
import time
from collections.abc import Collection, Generator
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from raytrain._errors import TrainingError
from raytrain.data._store import Ids, SplitReader
from raytrain.tasks._task import Batch
from raytrain.training._batches import Feed, Prefetcher
from raytrain.training._checkpoint import Checkpoints
from raytrain.training._diagnostics import diagnosed
from raytrain.training._evaluation import Validator
from raytrain.training._failures import explaining_failure
from raytrain.training._journal import Report, open_journal
from raytrain.training._meter import Meter
from raytrain.training._model import build_model, tune_layers
from raytrain.training._run import Run
from raytrain.training._world import World
from raytrain.training.strategies._base import Strategy
from raytrain.training.strategies._choice import create_strategy


class Trainer:
    """Trains from the run's latest checkpoint, or from the start if it has none."""

    def __init__(self, run: Run, world: World, report: Report) -> None:
        self._run = run
        self._world = world
        self._checkpoints = Checkpoints(run.folder)
        self._validator = Validator(run, world, run.job.train.eval_rows)
        self.progress = self._checkpoints.latest()
        self._log = open_journal(run.folder, self.progress.step, report) if world.leads else lambda line: None

    def fit(self, feed: Feed) -> None:
        for _ in self.fit_in_stages(feed, probes=()):
            pass

    def fit_in_stages(self, feed: Feed, probes: Collection[int]) -> Generator[dict[str, Any], None, None]:
        """Pauses at each of the steps in `probes` with its validation metrics, which select nothing."""
        run, train, progress = self._run, self._run.job.train, self.progress
        steps = range(progress.step + 1, run.steps + 1)
        if not steps or self._out_of_patience:
            return
        validates = "validation" in run.corpus.splits
        # Started first, so that the collators come up while the model loads.
        with closing(Prefetcher(feed(steps), self._world.device)) as prefetcher:
            self.strategy = self._load()
            if validates and train.eval_at_start and not progress.step:
                progress.baseline = self._validate()
            prefetcher.wait_for_first()  # Start-up is not part of any step.
            with diagnosed(run, self._world, len(steps)) as after_step:
                meter = Meter(run, self._world)
                for step in steps:
                    asked = time.perf_counter()
                    batches = prefetcher.take()
                    meter.add(batches, time.perf_counter() - asked, *self._step(step, batches))
                    progress.step = step
                    after_step()

                    selects = validates and run.is_due(step, train.eval_every)
                    saves = run.is_due(step, train.save_every)
                    if selects or saves or step in probes or run.is_due(step, train.log_every):
                        self._log_training(meter)
                        scores = self._validate() if selects or step in probes else {}
                        if (selects and self._select(scores)) or saves or self._out_of_patience:
                            self._save()
                        if self._out_of_patience:
                            return
                        if step in probes:
                            yield scores["validation"]
                        meter.restart()

    def _load(self) -> Strategy:
        run, step = self._run, self.progress.step
        with explaining_failure(run, "at the start"):
            model = build_model(run.task, run.labels)
            if step:
                model.load_state_dict(self._checkpoints.weights(step))
            tune_layers(model, run.job.train)
            strategy = create_strategy(model, run.job, self._world)
            if step:
                strategy.load_optimizer(self._checkpoints.optimizer(step))
        return strategy

    def _step(self, step: int, batches: list[Batch]) -> tuple[Tensor, Tensor]:
        """This rank's part of the mean loss, and the gradient's norm."""
        run, world = self._run, self._world
        units = torch.full((), sum(batch.loss_units for batch in batches), device=world.device)
        weight = 1 / world.sum(units)
        losses = []
        for index, batch in enumerate(batches):
            _seed_dropout(run.job.train.seed, step, world.rank, index)
            with explaining_failure(run, f"at step {step}", rows=partial(self._rows_of, step, index)):
                losses.append(self.strategy.backward(batch.to(world.device).inputs, weight, last=batch is batches[-1]))
        with explaining_failure(run, f"in the update of step {step}"):
            return torch.stack(losses).sum(), self.strategy.step(run.learning_rates(step))

    def _rows_of(self, step: int, micro_batch: int) -> Ids:
        ids = self._run.plan.rows_of(step)
        lengths = SplitReader(self._run.corpus, "train").lengths(ids)
        return self._run.dealer.deal(ids, lengths)[self._world.rank][micro_batch]

    def _log_training(self, meter: Meter) -> None:
        run, step = self._run, self.progress.step
        scale = self.strategy.loss_scale[0] if self.strategy.precision.scales_loss else None
        figures, skipped = meter.read(step, scale)
        self.progress.skipped_steps += skipped
        if scale is not None:
            figures |= {"loss_scale": scale, "skipped_steps": self.progress.skipped_steps}
        rates = {f"{part}_lr": rate for part, rate in run.learning_rates(step).items()}
        epoch = step / run.plan.steps_per_epoch
        self._log({"step": step, "total_steps": run.steps, "epoch": epoch, **figures, **rates})

    def _validate(self) -> dict[str, Any]:
        scores, step = self._validator.score(self.strategy.runner), self.progress.step
        self.strategy.runner.train()
        if not math.isfinite(loss := scores["validation"]["loss"]):
            raise TrainingError(f"training diverged by step {step}: the validation loss is {loss}")
        self._log({"step": step, **scores})
        return scores

    def _select(self, scores: dict[str, Any]) -> bool:
        """Whether this step is the new best. The loss breaks ties, since fresh heads score 0 for a while."""

        def standing(scores: dict[str, Any]) -> tuple[float, float]:
            return self._run.merit(scores["validation"]), -scores["validation"]["loss"]

        progress = self.progress
        if progress.best is not None and standing(scores) <= standing(progress.best):
            progress.evaluations_since_best += 1
            return False
        progress.best_step, progress.best, progress.evaluations_since_best = progress.step, scores, 0
        return True

    @property
    def _out_of_patience(self) -> bool:
        return self.progress.evaluations_since_best == self._run.job.train.patience

    def _save(self) -> None:
        state = self.strategy.full_state()
        if self._world.leads:
            self._checkpoints.save(self.progress, state, self._run.job.train.keep_last)


def _seed_dropout(*entropy: int) -> None:
    seed = int(np.random.SeedSequence(entropy).generate_state(1)[0])
    # `torch.manual_seed` would do, but queues a call for CUDA each time on a machine without it.
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)
