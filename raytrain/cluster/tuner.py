"""A sweep on Ray Tune, which runs the trials in reused actors and stops the weak ones with ASHA."""

import math
import pickle
import time
from collections import Counter
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import ray.tune
import torch
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search import Searcher

from raytrain.cluster.mailbox import Channel, relayed_to
from raytrain.cluster.placement import Placement, place_trials, runs_as_group
from raytrain.cluster.session import environment
from raytrain.cluster.signals import Interruption
from raytrain.cluster.trial import TrialActor, TrialSetting, as_judged
from raytrain.cluster.workers import scratch_storage
from raytrain.commands.steps import Launch, launch
from raytrain.errors import UserError
from raytrain.job import Job
from raytrain.reporting.trackers.tracking import Tracking
from raytrain.reporting.trials import TrialTable, as_csv
from raytrain.search.rungs import REDUCTION, judged_shares
from raytrain.search.state import Point
from raytrain.search.sweep import Sweep, check_sweep
from raytrain.storage.files import write_text
from raytrain.training.checkpoint import Progress
from raytrain.training.export import finish
from raytrain.training.run import Run
from raytrain.training.world import World, lone_world

_TUNE_ENVIRONMENT = {
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",  # Only a result at a rung is for ASHA to judge.
}
_AS_MANY_AS_ASKED = -1


def run_sweep(job: Job) -> dict[str, Any]:
    return launch("tune", job, _sweep, check_sweep)


def _sweep(run: Run, launched: Launch, interruption: Interruption, tracking: Tracking) -> dict[str, Any]:
    job, terminal = run.job, launched.terminal
    sweep = Sweep(run, terminal.say)
    variants = [
        (values, launched.bind(job.replace(values)) if values else run) for values in sweep.space.corpus_variants()
    ]
    # TPE learns only from the trials that have reported.
    most = min(sweep.space.trials / (2 if job.tune.search == "tpe" and job.tune.scheduler != "pbt" else 1), 2**20)
    placement, at_a_time = launched.wait_for(partial(place_trials, job, most_at_a_time=math.ceil(most)))
    budget = (
        f"for {job.tune.minutes:g} minutes" if math.isinf(sweep.space.trials) else f"{sweep.space.trials:g} settings"
    )
    terminal.say(f"Trying {budget}, {at_a_time} at a time, each on {placement}")

    with TrialTable(terminal, run.selection_metric()) as table:
        conductor = _Conductor(run, sweep, table, tracking, at_a_time, interruption)
        with relayed_to([conductor.see, tracking.see], lambda: interruption.asked) as channel:
            conductor.channel = channel
            setting = TrialSetting(variants, judged_shares(run), placement, channel)
            _tune(run, setting, conductor)
    interruption.worth_waiting = False
    if interruption.asked:
        raise KeyboardInterrupt
    if conductor.user_fault and all(trial.error for trial in sweep.ledger.trials):
        raise UserError(conductor.user_fault)

    best = sweep.winner()
    assert best.progress
    winner = setting.run_with(best.values)
    return _finish(winner, placement, (run.folder.trial(best.number), best.progress)) | sweep.conclude()


def _tune(run: Run, setting: TrialSetting, conductor: "_Conductor") -> None:
    # An actor that only starts groups holds no core, or enough of them would leave none for the workers.
    resources = {"memory": 1.0} if runs_as_group(run.job) else setting.placement.resources
    trainable = ray.tune.with_parameters(TrialActor, setting=setting)
    with environment(_TUNE_ENVIRONMENT):
        ray.tune.Tuner(
            ray.tune.with_resources(trainable, ray.tune.PlacementGroupFactory([resources])),
            tune_config=ray.tune.TuneConfig(
                search_alg=conductor,
                scheduler=_asha(run, conductor.sweep) if run.job.tune.scheduler == "asha" else None,
                num_samples=_AS_MANY_AS_ASKED,
                reuse_actors=True,
                trial_dirname_creator=lambda trial: str(trial.trial_id),
            ),
            run_config=ray.tune.RunConfig(
                callbacks=[_Errors(conductor)],
                checkpoint_config=ray.tune.CheckpointConfig(checkpoint_at_end=False),
                verbose=0,
                **scratch_storage(run),
            ),
        ).fit()


def _asha(run: Run, sweep: Sweep) -> Any:
    """With the rungs as the sweep's earlier trials left them."""
    scheduler: Any = ASHAScheduler("rung", "merit", "max", REDUCTION**2, 1, REDUCTION)
    for trial in sweep.ledger.searched:
        earlier = SimpleNamespace(trial_id=f"earlier-{trial.number}")
        scheduler.on_trial_add(None, earlier)
        for point in trial.curve:
            scheduler.on_trial_result(None, earlier, as_judged(point, judged_shares(run)))
    return scheduler


def _finish(run: Run, placement: Placement, trained: Any) -> dict[str, Any]:
    run = Run(run.task, run.corpus, run.folder, workers=1, on_gpu=run.on_gpu)
    if placement.embedded and not placement.on_gpu:  # This process has the same cores, and has imported all it needs.
        return finish(run, World(torch.device("cpu")), trained)
    work = ray.remote(lambda: finish(run, lone_world(placement.on_gpu, placement.threads), trained))
    return dict(ray.get(work.options(**placement.options).remote()))


class _Conductor(Searcher):
    """Hands the sweep's trials to Tune, and their results back."""

    channel: Channel

    def __init__(
        self, run: Run, sweep: Sweep, table: TrialTable, tracking: Tracking, at_a_time: int, interruption: Interruption
    ) -> None:
        super().__init__(metric="merit", mode="max")
        self.sweep = sweep
        self.user_fault: str | None = None
        self._run = run
        self._table = table
        self._tracking = tracking
        self._at_a_time = at_a_time
        self._interruption = interruption
        self._numbers: dict[str, int] = {}
        self._handed_out: dict[int, float] = {}
        self._losses: Counter[int] = Counter()
        self._recorded: set[tuple[str, int]] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        """Tune pickles its searcher to restore a sweep from, which raytrain never asks it to."""
        return Searcher, ()

    def save(self, checkpoint_path: str) -> None:
        raise NotImplementedError  # Which Tune takes to mean that there is nothing to save.

    def suggest(self, trial_id: str) -> Any:
        if len(self.sweep.live) >= self._at_a_time:
            return None
        if self._interruption.asked or not (trial := self.sweep.next_trial()):
            return None if self.sweep.live else Searcher.FINISHED
        self._numbers[trial_id], self._handed_out[trial.number] = trial.number, time.monotonic()
        self._tracking.begin_trial(trial.number, trial.values)
        self._show()
        return {
            "number": trial.number,
            "values": list(trial.values.items()),  # Tune would take a mapping for part of a search space.
            "shares": self.sweep.shares_for(trial),
            "pauses": self._run.job.tune.scheduler == "pbt",
        }

    def see(self, line: dict[str, Any]) -> None:
        self._interruption.worth_waiting = True
        trial = self.sweep.ledger.trials[line["trial"] - 1]
        if "started" in line and trial.start_seconds is None:
            trial.start_seconds = time.monotonic() - self._handed_out[trial.number]
        self._table.see(line)

    def on_trial_result(self, trial_id: str, result: dict[str, Any]) -> None:
        if "reached" in result and (key := (trial_id, result["training_iteration"])) not in self._recorded:
            self._recorded.add(key)
            point, progress = result["reached"]
            last = Progress.model_validate_json(progress) if progress else None
            self.sweep.reached(self._numbers[trial_id], Point.model_validate_json(point), last)
            self._show()

    def on_trial_complete(self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False) -> None:
        if error or not result:  # `_Errors` has the cause.
            return
        self.on_trial_result(trial_id, result)
        self.user_fault = result["failure"] if result.get("by_user") else self.user_fault
        if "lost" in result:
            self.lost(trial_id, result["lost"])
        else:
            self.end(trial_id, stopped=not result.get("paused"), error=result.get("failure"))

    def lost(self, trial_id: str, cause: str) -> None:
        """The trial goes on from its checkpoint, unless it is lost too often."""
        self._losses[self._numbers[trial_id]] += 1
        self.end(
            trial_id, error=cause if self._losses[self._numbers[trial_id]] > self._run.job.scaling.retries else None
        )

    def end(self, trial_id: str, *, stopped: bool = False, error: str | None = None) -> None:
        trial = self.sweep.ended(self._numbers[trial_id], stopped=stopped, error=error)
        if trial.status != "running":
            self._table.ended(trial.summary())
            # Through the mailbox, so that it comes after the trial's last lines.
            self.channel.report({"trial": trial.number, "ended": trial.summary()})
        self._show()
        summaries = [trial.summary() for trial in self.sweep.ledger.trials]
        write_text(self._run.folder.path / "trials.csv", as_csv(summaries, self._run.selection_metric()))

    def _show(self) -> None:
        self._table.update([trial.summary() for trial in self.sweep.ledger.trials], self.sweep.live)


class _Errors(ray.tune.Callback):
    def __init__(self, conductor: _Conductor) -> None:
        self._conductor = conductor

    def __reduce__(self) -> tuple[Any, ...]:
        return ray.tune.Callback, ()

    def on_trial_error(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        # `get_pickled_error` looks in the storage, where Tune has yet to copy this file of its own.
        error = trial.pickled_error_file and pickle.loads(Path(trial.pickled_error_file).read_bytes())
        cause = getattr(error, "cause", None) or error
        if isinstance(cause, Exception) and not isinstance(cause, ray.exceptions.RayError):
            self._conductor.end(trial.trial_id, error=f"{type(cause).__name__}: {cause}")
        elif "its node" in str(error):  # As Ray words it when a node has died or was taken away.
            self._conductor.lost(trial.trial_id, "its node was lost")
        else:
            self._conductor.end(trial.trial_id, error="its process died, perhaps for lack of memory")
