"""The training loop. It runs unchanged in a Ray Train worker, a Tune trial and a unit test."""

import gc
import math
import os
import time
from collections.abc import Callable, Collection, Generator, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import cache, partial

import torch
from torch import Tensor

from raytrain.data.sources import CORPUS
from raytrain.data.store import Ids, SplitReader
from raytrain.errors import TrainingError, UserError
from raytrain.events import Listener, StepsTrained, TrainingBegan, Validated
from raytrain.job import Job
from raytrain.models.kernels import reusing_masks
from raytrain.process import return_freed_memory
from raytrain.results import Progress, Scores, TrainingLine, Validation, objective
from raytrain.storage.files import atomic
from raytrain.storage.timeline import Timeline
from raytrain.tasks.contract import Batch, TaskModel
from raytrain.training.annotations import annotate
from raytrain.training.batches import Loader, Prefetcher, sampler_for
from raytrain.training.evaluation import Validator
from raytrain.training.failures import explaining_failure
from raytrain.training.meter import Meter
from raytrain.training.model_setup import StartingPoints, build_model, tune_layers
from raytrain.training.pace import Stopwatch, cooling_factor
from raytrain.training.precision import Precision
from raytrain.training.probe import fitted_head
from raytrain.training.recorder import Recorder
from raytrain.training.run import Run
from raytrain.training.schedule import cool_down
from raytrain.training.scoring_model import load_frozen
from raytrain.training.step import WorkerStep
from raytrain.training.strategies.ddp_fsdp import DataParallel, FullySharded
from raytrain.training.strategies.strategy import IN_HALF, Strategy
from raytrain.training.tensors import StoredTensors
from raytrain.training.warm_start import warm_start
from raytrain.training.world import World

_STEPS_TRACED = 3
_STEPS_BEFORE = 5
_LEAST_SURVEYED, _SECONDS_SURVEYED = 4, 2
_SURVEY_SHARE = 0.1
"""Of the time that is left."""


class Stopped(Exception):
    """Training was asked to stop, and has stored a checkpoint to go on from."""


class Trainer:
    """Trains from the run's latest checkpoint, or from the start if it has none."""

    def __init__(
        self,
        run: Run,
        world: World,
        report: Listener,
        should_stop: Callable[[], bool] = lambda: False,
        starting_points: StartingPoints | None = None,
        seconds_left: Callable[[], float] = lambda: math.inf,
    ) -> None:
        """If `seconds_left` are too few for its steps, it lowers its rates and ends in time for the export."""
        self.stopwatch = Stopwatch(run)
        self.is_cut_short = False
        self._seconds_left = seconds_left
        self.timeline = Timeline()
        self._run = run
        self._world = world
        self._should_stop = should_stop
        self._starting_points = starting_points
        self._recorder = Recorder(run, world, report)
        self._validator = Validator(run, world, run.job.train.eval_rows)
        self._frozen = cache(partial(load_frozen, run, world))
        self.progress = self._recorder.resumed

    def fit(self, loader: Loader) -> Progress:
        for _ in self.fit_in_stages(loader, probes=()):
            pass
        self.timeline.ended("saves")
        return self.progress

    def release(self) -> None:
        """Give back the memory of the model and its optimizer, which the export and the test need."""
        if strategy := vars(self).pop("strategy", None):
            strategy.close()
            self._frozen.cache_clear()
            del strategy
            gc.collect()  # A model lies in reference cycles.
            return_freed_memory()

    def fit_in_stages(self, loader: Loader, probes: Collection[int], cooling: int = 0) -> Generator[Scores, None, None]:
        """Saves and pauses at each of the steps in `probes`, with validation metrics that select nothing.

        With `cooling`, they are those after so many more steps at falling rates. That ends this trainer's work, and
        the next goes on from the checkpoint, as if those steps had not been taken.
        """
        run, progress = self._run, self.progress
        steps = range(progress.step + 1, run.steps + 1)
        if not steps or self._out_of_patience:
            return
        with ExitStack() as stack:
            # Started first, so that the collators come up while the model loads.
            prefetcher = stack.enter_context(closing(self._prefetch(loader, steps)))
            stack.callback(self._recorder.wait)
            self.strategy = self._load()
            self.timeline.ended("model")
            if "validation" in run.corpus.splits and run.job.train.eval_at_start and not progress.step:
                progress.baseline = self._validate()
            prefetcher.wait_for_first()  # Start-up is not part of any step.
            self.timeline.ended("first_batch")
            self._recorder.report(TrainingBegan())
            after_step = stack.enter_context(_diagnosed(run, self._world, self.strategy.precision, len(steps)))
            meter = Meter(run, self._world, progress)
            for step in steps:
                if cooling and progress.step in probes:
                    yield self._cooled_scores(prefetcher, cooling)
                    return
                with self.stopwatch.stepping():
                    batches, waited = prefetcher.take()
                    units, stops, overdue, following = self._agree(step, batches)
                    factor = cooling_factor(step, following) if step + following < run.steps else 1
                    self._rates = {part: rate * factor for part, rate in run.learning_rates(step).items()}
                    meter.add(batches, waited, *self._step(step, batches, units, self._rates))
                progress.step, self.is_cut_short = step, step < run.steps and not following
                after_step()

                pauses = step in probes or bool(stops)
                probed = step in probes and not cooling
                scores = self._keep_records(meter, probed=probed, must_save=pauses or bool(overdue))
                if self._out_of_patience or self.is_cut_short:
                    return
                if pauses:
                    self._recorder.wait()
                    self._world.wait_for_all()
                if probed:
                    assert scores
                    yield scores["validation"]
                    meter.restart()
                elif stops:
                    raise Stopped

    def survey(self, loader: Loader) -> Validation | None:
        """Times a few steps, which are not kept. Then scores the starting model, unless that would take too long."""
        run, world = self._run, self._world

        def is_dear(seconds: float) -> bool:
            self._should_stop()  # It also hears of the deadline.
            return bool(world.sum_on_host(world.leads and seconds > _SURVEY_SHARE * self._seconds_left())[0])

        with closing(self._prefetch(loader, range(1, run.steps + 1))) as prefetcher:
            self.strategy = self._load(fits_head=False)
            prefetcher.wait_for_first()
            began = time.perf_counter()
            for step in range(1, run.steps + 1):
                with self.stopwatch.stepping():
                    batches, _ = prefetcher.take()
                    # Reading the loss waits for a GPU.
                    self._step(step, batches, self._agree(step, batches)[0], run.learning_rates(1))[0].item()
                seconds = time.perf_counter() - began
                has_enough = step >= _LEAST_SURVEYED and seconds >= _SECONDS_SURVEYED
                if world.sum_on_host(has_enough)[0] or (step > 1 and is_dear(4 * seconds)):
                    break
        fitted = run.task.rows_to_fit_head(run.labels)
        rows = min(fitted, run.corpus.splits["train"].rows) + (run.job.train.eval_rows or 0)
        if is_dear(self.stopwatch.seconds_to_score(rows)):
            return None
        if fitted:
            self.release()
            self.strategy = self._load()
        return self._scores()

    def _prefetch(self, loader: Loader, steps: range) -> Prefetcher:
        """Every split is annotated now, while no other model takes memory."""
        splits = [split for split in self._run.corpus.splits if split != CORPUS]
        annotate(self._run, splits, self._world, self._recorder.report)
        return Prefetcher(loader(steps), self._world.device)

    def _cooled_scores(self, prefetcher: Prefetcher, steps: int) -> Scores:
        start = self.progress.step
        for step, rates in enumerate(cool_down(self._run.learning_rates(start), steps), start + 1):
            batches, _ = prefetcher.take()
            self._step(step, batches, self._agree(step, batches)[0], rates)
        return self._scores()["validation"]

    def _load(self, *, fits_head: bool = True) -> Strategy:
        run, step = self._run, self.progress.step
        resumed = self._recorder.checkpoints.at(step) if step else None
        with explaining_failure(run, self._world, "at the start"):
            # First, so that its own copy of the model is gone before this one takes memory.
            head = fitted_head(run, self._world) if fits_head and not step else {}
            began = time.perf_counter()
            model = build_model(run.task, run.labels, self._starting_points)
            if model.loaded_from and not step:
                self._recorder.note_start(model.loaded_from)
            if run.task.warm_start_file and not step:
                self._recorder.note_warm_start(
                    warm_start(model.encoder, run.task.warm_start_file, run.job.model.warm_start)
                )
            for name, weight in head.items():  # In place, as on a resume, since rounding depends on alignment.
                model.get_parameter(name).data.copy_(weight)
            tune_layers(model, run.job.train)
            # A graph holds the activations of one pass, and a user's step may need those of several.
            job = run.job.replace({"train.cuda_graphs": False}) if run.task.overrides("step") else run.job
            optimizer = StoredTensors(resumed, "optimizer") if resumed else None
            if optimizer and IN_HALF not in optimizer.whole and self._world.device.type == "cpu":
                # What began in fp32 goes on in it, also on a CPU that has bf16.
                job = job.replace({"train.precision": "fp32"}) if job.train.precision == "auto" else job
            strategy = create_strategy(model, job, self._world, StoredTensors(resumed, "model") if resumed else None)
            self._world.limit_waits()  # DeepSpeed makes groups of its own.
            if optimizer:
                strategy.load_optimizer(optimizer)
        self.stopwatch.start = time.perf_counter() - began
        return strategy

    def _agree(self, step: int, batches: list[Batch]) -> list[int]:
        """The step's loss units on all ranks, whether the leader stops or saves after it, and how many may follow."""
        units = sum(batch.loss_units for batch in batches)
        if not self._world.leads:
            return self._world.sum_on_host(units, 0, 0, 0)
        stops, saves = self._should_stop(), self._recorder.save_is_due(step)
        return self._world.sum_on_host(units, stops, saves, self.stopwatch.steps_after(step, self._seconds_left()))

    def _step(self, step: int, batches: list[Batch], units: int, rates: dict[str, float]) -> tuple[Tensor, Tensor]:
        """This rank's part of the mean loss, and the gradient's norm."""
        run, world = self._run, self._world
        self.strategy.model.begin_step(step, run.steps)
        services = WorkerStep(self.strategy, world, batches, units, (run.job.train.seed, step), self._frozen)
        with (
            explaining_failure(run, world, f"at step {step}", rows=lambda: self._rows_of(step, services.micro_batch)),
            reusing_masks(run.job.train.reuse_masks),
        ):
            loss = services.run(run.task)
        with explaining_failure(run, world, f"in the update of step {step}"):
            return loss, self.strategy.step(rates)

    def _keep_records(self, meter: Meter, *, probed: bool, must_save: bool) -> Validation | None:
        """Log, evaluate and save, as far as each is due. Returns the scores, if there are any."""
        run, train, step = self._run, self._run.job.train, self.progress.step
        selects = "validation" in run.corpus.splits and (self.is_cut_short or run.is_due(step, train.eval_every))
        saves = must_save or self.is_cut_short or run.is_due(step, train.save_every)
        if not (selects or saves or run.is_due(step, train.log_every)):
            return None
        self._log_training(meter)
        self.timeline.ended("steps")
        scores = self._validate() if selects or probed else None
        if (selects and scores and self._select(scores)) or saves or self._out_of_patience:
            self._recorder.save(self.progress, self.strategy.state)
            self.timeline.ended("saves")
        meter.restart()
        return scores

    def _rows_of(self, step: int, micro_batch: int) -> Ids:
        ids = self._run.plan.rows_of(step)
        lengths = SplitReader(self._run.annotated("train"), "train").lengths(ids)
        return sampler_for(self._run.task, self._world).split(ids, lengths)[self._world.rank][micro_batch]

    def _log_training(self, meter: Meter) -> None:
        run, step = self._run, self.progress.step
        figures = meter.read(self.strategy.loss_scale[0] if self.strategy.precision.scales_loss else None)
        rates, epoch = self._rates, step / run.plan.steps_per_epoch
        line: TrainingLine = {
            "step": step,
            "total_steps": run.steps,
            "epoch": epoch,
            **figures,
            "encoder_lr": rates["encoder"],
            "head_lr": rates["head"],
        }
        self._recorder.log(line, StepsTrained(line))

    def _validate(self) -> Validation:
        scores, step = self._scores(), self.progress.step
        self._recorder.log({"step": step, **scores}, Validated(step, scores))
        self.timeline.ended("evaluations")
        return scores

    def _scores(self) -> Validation:
        with self.stopwatch.evaluating():
            scores, step = self._validator.score(self.strategy.runner), self.progress.step
        self.strategy.runner.train()
        if "loss" not in scores["validation"]:
            raise UserError("data.validation: no row has a label that occurs in training")
        if not math.isfinite(loss := scores["validation"]["loss"]):
            raise TrainingError(f"training diverged by step {step}: the validation loss is {loss}")
        return scores

    def _select(self, scores: Validation) -> bool:
        """Whether this step is the new best. The loss breaks ties, since fresh heads score 0 for a while."""

        def standing(scores: Validation) -> tuple[float, float]:
            return objective(scores["validation"], self._run.selection_metric()), -scores["validation"]["loss"]

        progress = self.progress
        if progress.best is not None and standing(scores) <= standing(progress.best):
            progress.evaluations_since_best += 1
            return False
        progress.best_step, progress.best, progress.evaluations_since_best = progress.step, scores, 0
        return True

    @property
    def _out_of_patience(self) -> bool:
        return self.progress.evaluations_since_best == self._run.job.train.patience


@contextmanager
def _diagnosed(run: Run, world: World, precision: Precision, steps: int) -> Iterator[Callable[[], None]]:
    """Anomaly mode and the profiler, where the job asks. Gives a function to call after each of the `steps`."""

    def write(profiler: torch.profiler.profile) -> None:
        with atomic(run.folder.profile / f"rank-{world.rank}.json") as draft:
            profiler.export_chrome_trace(str(draft))

    with ExitStack() as stack:
        if run.job.train.detect_anomaly:
            # Under fp16 a NaN in a gradient is an overflow, which the loss scale deals with.
            stack.enter_context(torch.autograd.set_detect_anomaly(True, check_nan=not precision.scales_loss))
        if not run.job.train.profile:
            yield lambda: None
            return
        before = min(_STEPS_BEFORE, max(steps - _STEPS_TRACED, 0))
        schedule = torch.profiler.schedule(wait=0, warmup=before, active=_STEPS_TRACED, repeat=1)
        yield stack.enter_context(torch.profiler.profile(schedule=schedule, on_trace_ready=write)).step


def create_strategy(model: TaskModel, job: Job, world: World, resumed: StoredTensors | None = None) -> Strategy:
    if job.scaling.strategy == "ddp":
        return DataParallel(model, job, world, resumed)
    if job.scaling.strategy == "fsdp":
        return FullySharded(model, job, world, resumed)
    # DeepSpeed would take a GPU wherever it sees one, and finds its own by LOCAL_RANK.
    os.environ["DS_ACCELERATOR"] = world.device.type
    os.environ["LOCAL_RANK"] = str(world.device.index or 0)
    from raytrain.training.strategies.zero import ZeroRedundancy, ZeroThree

    return (ZeroThree if job.scaling.shards_weights else ZeroRedundancy)(model, job, world, resumed)
