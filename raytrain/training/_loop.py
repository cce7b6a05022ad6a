"""The training loop. It runs unchanged in a Ray Train worker, a Tune trial and a unit test."""

import math
import time
from collections.abc import Collection, Generator
from contextlib import closing
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from raytrain._errors import TrainingError
from raytrain.tasks._task import Batch
from raytrain.training._batches import Feed, Prefetcher
from raytrain.training._checkpoint import Checkpoints
from raytrain.training._evaluation import Chunk, collate_split, evaluate
from raytrain.training._journal import Report, open_journal
from raytrain.training._meter import Meter
from raytrain.training._optimizer import learning_rates
from raytrain.training._run import Run
from raytrain.training._strategy import DataParallel
from raytrain.training._world import World


class Trainer:
    """Trains from the run's latest checkpoint, or from the start if it has none."""

    def __init__(self, run: Run, world: World, report: Report) -> None:
        self._run = run
        self._world = world
        self._checkpoints = Checkpoints(run.folder)
        self.progress = self._checkpoints.latest()
        self._log = open_journal(run.folder, self.progress.step, report) if world.leads else lambda line: None

    def fit(self, feed: Feed) -> None:
        for _ in self.fit_in_stages(feed, probes=()):
            pass

    def fit_in_stages(self, feed: Feed, probes: Collection[int]) -> Generator[dict[str, Any], None, None]:
        """Pauses at each of the steps in `probes` with its validation metrics, which select nothing."""
        run = self._run
        steps = range(self.progress.step + 1, run.steps + 1)
        if not steps:
            return
        # Started first, so that the collators come up while the model loads.
        with closing(Prefetcher(feed(steps), self._world.device)) as prefetcher:
            self.strategy = self._load()
            prefetcher.wait_for_first()  # Start-up is not part of any step.
            meter = Meter(run, self._world)
            train = run.job.train
            for step in steps:
                asked = time.perf_counter()
                batches = prefetcher.take()
                meter.add(batches, time.perf_counter() - asked, *self._step(step, batches))
                self.progress.step = step

                selects = "validation" in run.corpus.splits and run.is_due(step, train.eval_every)
                saves = run.is_due(step, train.save_every)
                if selects or saves or step in probes or run.is_due(step, train.log_every):
                    self._log_training(step, meter.read(step))
                    metrics = self._validate(step) if selects or step in probes else {}
                    if (selects and self._select(step, metrics)) or saves:
                        self._save()
                    if step in probes:
                        yield metrics
                    meter.restart()

    def _load(self) -> DataParallel:
        run, step = self._run, self.progress.step
        torch.manual_seed(run.job.train.seed)
        model = run.task.build_model(run.labels).train()
        if step:
            model.load_state_dict(self._checkpoints.weights(step))
        strategy = DataParallel(model, run.job.train, self._world)
        if step:
            strategy.load_moments(self._checkpoints.moments(step))
        return strategy

    def _step(self, step: int, batches: list[Batch]) -> tuple[Tensor, Tensor]:
        """This rank's part of the mean loss, and the gradient's norm."""
        world, train = self._world, self._run.job.train
        units = torch.full((), sum(batch.loss_units for batch in batches), device=world.device)
        weight = 1 / world.sum(units)
        losses = []
        for index, batch in enumerate(batches):
            _seed_dropout(train.seed, step, world.rank, index)
            losses.append(self.strategy.backward(batch.to(world.device).inputs, weight, last=batch is batches[-1]))
        return torch.stack(losses).sum(), self.strategy.step(learning_rates(train, step, self._run.steps))

    def _log_training(self, step: int, figures: dict[str, Any]) -> None:
        run = self._run
        rates = {f"{part}_lr": rate for part, rate in learning_rates(run.job.train, step, run.steps).items()}
        epoch = step / run.plan.steps_per_epoch
        self._log({"step": step, "total_steps": run.steps, "epoch": epoch, **figures, **rates})

    @cached_property
    def _validation_chunks(self) -> list[Chunk]:
        return list(collate_split(self._run, "validation", self._world))

    def _validate(self, step: int) -> dict[str, Any]:
        metrics = evaluate(self._run, "validation", self._validation_chunks, self.strategy.model, self._world)
        self.strategy.model.train()
        if not math.isfinite(metrics["loss"]):
            raise TrainingError(f"training diverged by step {step}: the validation loss is {metrics['loss']}")
        self._log({"step": step, "validation": metrics})
        return metrics

    def _select(self, step: int, metrics: dict[str, Any]) -> bool:
        """Whether this step is the new best. A tie goes to it, since fresh heads score 0 for a while."""
        best = self.progress.best_validation
        if best is not None and self._run.merit(metrics) < self._run.merit(best):
            return False
        self.progress.best_step, self.progress.best_validation = step, metrics
        return True

    def _save(self) -> None:
        weights, moments = self.strategy.full_state()
        if self._world.leads:
            self._checkpoints.save(self.progress, weights, moments)


def _seed_dropout(*entropy: int) -> None:
    seed = int(np.random.SeedSequence(entropy).generate_state(1)[0])
    # `torch.manual_seed` would do, but queues a call for CUDA each time on a machine without it.
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)
