"""Running a sweep's trials: how many at a time, and what becomes of one that ends, fails or is lost."""

import math
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import ray.tune

from raytrain.cluster.compat import node_of_actor, was_ended_for_memory
from raytrain.cluster.experiment import run_experiment
from raytrain.cluster.mailbox import Mailbox
from raytrain.cluster.nodes import live_nodes, look_at_cluster
from raytrain.cluster.placement import Placement, room_for_trials
from raytrain.cluster.restarts import GroupLost, Retries, out_of_memory, record_restart
from raytrain.cluster.stages import Stage
from raytrain.cluster.trial import Assignment, TrialSetting
from raytrain.cluster.workers import Group
from raytrain.errors import LeaseLost, UserError
from raytrain.events import CheckpointSaved, Event, Listener, TrainingBegan, TrialEnded, TrialStarted, WorkersStarted
from raytrain.process import environment
from raytrain.reporting.trackers import Tracking
from raytrain.reporting.trials import TrialTable, as_csv, format_values
from raytrain.search.state import Trial
from raytrain.search.sweep import Sweep
from raytrain.storage.control import Control
from raytrain.storage.files import write_text
from raytrain.training.failures import MachineFault, explaining_full_disk, is_machine_fault
from raytrain.training.run import Run
from raytrain.training.variants import Variants

_TUNE_ENVIRONMENT = {
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",  # A failure has no score.
}
_SECONDS_BETWEEN_LOOKS = 10


class TrialRunner:
    def __init__(
        self,
        run: Run,
        sweep: Sweep,
        table: TrialTable,
        tracking: Tracking,
        control: Control,
        callbacks: Sequence[Any],
    ) -> None:
        """Each of the `callbacks` is one of Tune's, or a function that takes events."""
        self._run = run
        self._sweep = sweep
        self._table = table
        self._tracking = tracking
        self._say = control.say
        self._interruption = control.interruption
        self._fault: Exception | None = None
        self._callbacks = [each for each in callbacks if isinstance(each, ray.tune.Callback)]
        self._listeners: list[Listener] = [self._see, table.see, tracking.see, control.see]
        self._listeners += [each for each in callbacks if each not in self._callbacks]
        self._handed_out: dict[int, float] = {}
        self._retries = defaultdict[int, Retries](Retries)
        self._announced = {trial.number for trial in sweep.state.trials if trial.status != "running"}
        self._user_error: str | None = None
        self._has_lost = self._has_saved = False
        self._groups = defaultdict[int, Group](Group)

    def run_all(self, variants: Variants, placement: Placement, at_a_time: int) -> None:
        """With `tune.concurrency: auto`, more run at a time once the cluster has, or can get, room for them."""
        self._variants, self._placement, self._looked_at = variants, placement, -math.inf
        self._sweep.at_a_time = at_a_time
        self._may_grow = self._run.job.tune.concurrency == "auto" and not placement.embedded
        # Trials that wait for their resources are what an autoscaler acts on.
        most = self._sweep.most_at_a_time if self._may_grow else at_a_time
        with environment(_TUNE_ENVIRONMENT | ({} if placement.embedded else {"TUNE_MAX_PENDING_TRIALS_PG": str(most)})):
            while not self._run_tuner():
                pass
        self._interruption.worth_waiting = False
        if isinstance(self._fault, LeaseLost) or type(self._fault) is UserError:
            raise self._fault
        if self._fault:
            raise MachineFault(
                f"{self._fault}\nNo trial was given up for this, and the same command resumes the sweep."
            ) from None
        self._interruption.raise_if_asked()
        if self._user_error and all(trial.error for trial in self._sweep.state.trials):
            raise UserError(self._user_error)

    def _run_tuner(self) -> bool:
        """Returns False if it must be run again. Tune gives up all its trials when Ray ends one for its memory."""
        self._mailbox = Mailbox(
            self._run.job.name,
            *self._listeners,
            wants_stop=self._wants_stop,
            seconds_left=lambda: self._sweep.clock.seconds_left,
        )
        self._has_lost, trials = False, self._sweep.state.trials
        try:
            with self._mailbox:
                setting = TrialSetting(self._variants, self._placement, self._mailbox.channel)
                run_experiment(self, self._run, trials, setting, self._callbacks)
        except Exception as error:
            if was_ended_for_memory(error) and (self._sweep.live or self._has_lost):
                for number in sorted(self._sweep.live):
                    with self._halting_on_fault(trials[number - 1]):
                        self._lose(trials[number - 1], out_of_memory(self._run.job))
                return self._wants_stop()
            if not (self._fault or is_machine_fault(error)):  # Tune writes files of its own, to the same storage.
                raise
            self._fault = self._fault or error
        return True

    def _wants_stop(self) -> bool:
        return self._interruption.asked or bool(self._fault)

    def is_idle(self) -> bool:
        return not self._sweep.live

    def next_trial(self) -> Trial | None:
        if self._may_grow and time.monotonic() - self._looked_at >= _SECONDS_BETWEEN_LOOKS:
            room = min(room_for_trials(look_at_cluster(), self._placement), self._sweep.most_at_a_time)
            self._sweep.at_a_time, self._looked_at = max(int(room), 1), time.monotonic()
        if self._has_saved:  # A kill then takes from the sweep's minutes only the work that is kept.
            self._has_saved = False
            with self._halting_on_fault(None):
                self._sweep.store()
        if len(self._sweep.live) >= self._sweep.at_a_time or self._wants_stop() or self._mailbox.failure:
            return None
        live = set(self._sweep.live)
        with self._halting_on_fault(None):
            if trial := self._sweep.next_trial():
                self._tracking.begin_trial(trial.number, trial.values)
            return trial
        self._sweep.live &= live
        return None

    def assign(self, trial: Trial, trial_id: str) -> None:
        self._handed_out[trial.number] = time.monotonic()
        self._announced.discard(trial.number)
        self._show()
        self._retries[trial.number].note_start()
        rungs = self._sweep.rungs_ahead(trial)
        assignment = Assignment(trial.number, trial.settings, rungs, trial.max_tokens, trial.role == "survey")
        self._mailbox.channel.leave(trial_id, assignment)

    def goes_on(self, trial: Trial, stage: Stage) -> bool:
        """Records how a stage went. Unless the trial trains on at once, it has then ended, or waits."""
        with self._halting_on_fault(trial):
            if stage.fault:
                raise MachineFault(stage.fault)
            self._user_error = stage.failure if stage.is_user_error else self._user_error
            trial.cut_short |= stage.cut_short
            self._sweep.measured(trial.number, stage.pace, stage.survey, stage.progress)
            if stage.point and self._sweep.reached(trial.number, stage.point, stage.progress):
                self._show()
                return True
            if stage.lost:
                self._lose(trial, stage.lost)
            else:
                self._end(trial, error=stage.failure)
        return False

    def on_error(self, trial: Trial, error: BaseException | None) -> None:
        cause = error.cause if isinstance(error, ray.exceptions.RayTaskError) else error
        actor = error.actor_id if isinstance(error, ray.exceptions.RayActorError) else None
        with self._halting_on_fault(trial):
            if was_ended_for_memory(cause):
                self._lose(trial, out_of_memory(self._run.job))
            elif isinstance(cause, Exception) and not isinstance(cause, ray.exceptions.RayError):
                if is_machine_fault(cause):
                    raise MachineFault(str(cause))
                self._end(trial, error=f"{type(cause).__name__}: {cause}")
            elif actor and node_of_actor(actor) not in live_nodes():
                self._lose(trial, GroupLost("its node was lost"))
            else:
                self._lose(trial, GroupLost("its process died", "death"))

    @contextmanager
    def _halting_on_fault(self, trial: Trial | None) -> Iterator[None]:
        """Tune would take an error here for the trial's. The trial stays unfinished, and the others save and stop."""
        try:
            with explaining_full_disk(self._run.folder):
                yield
        except (MachineFault, OSError, UserError) as error:
            self._fault = self._fault or error
            self._sweep.live.discard(trial.number if trial else 0)

    def _see(self, event: Event) -> None:
        self._interruption.worth_waiting = True
        match event:
            case WorkersStarted(trial=int(number)):
                self._groups[number].reservation = event.reservation
            case TrialStarted(trial=int(number)) if number in self._sweep.live:
                self._sweep.clock.started(number)
            case CheckpointSaved():
                self._has_saved = bool(self._run.job.tune.minutes)
            case TrainingBegan(trial=int(number)):
                if (trial := self._sweep.state.trials[number - 1]).start_seconds is None:
                    trial.start_seconds = time.monotonic() - self._handed_out[number]

    def _lose(self, trial: Trial, lost: GroupLost) -> None:
        """The trial goes on from its checkpoint. If it is lost too often before the next, the sweep stops."""
        self._has_lost = True
        self._groups.pop(trial.number, Group()).release()
        run = self._variants.of_trial(trial.number, trial.settings, trial.max_tokens)
        try:
            restart = self._retries[trial.number].after(lost, run, self._placement)
        except MachineFault as error:
            raise MachineFault(f"trial {trial.number} ({format_values(trial.values)}): {error}") from None
        trial.max_tokens = restart.get("max_tokens", trial.max_tokens)
        warning = record_restart(self._run.folder, restart | {"cause": f"trial {trial.number}: {restart['cause']}"})
        self._say(warning)
        self._end(trial, error=None)

    def _end(self, ended: Trial, *, error: str | None) -> None:
        self._sweep.ended(ended.number, error=error)
        for trial in self._sweep.state.trials:  # Its result may have ended others, which were waiting for it.
            if trial.status == "running" or trial.number in self._announced | self._sweep.live:
                continue
            self._announced.add(trial.number)
            self._table.ended(trial.summary())
            self._tracking.begin_trial(trial.number, trial.values)  # It may have waited since before a resume.
            # Through the mailbox, so that it comes after the trial's last steps.
            self._mailbox.channel.for_trial(trial.number).report(TrialEnded(trial.summary()))
        self._show()
        summaries = [trial.summary() for trial in self._sweep.state.trials]
        write_text(self._run.folder.path / "trials.csv", as_csv(summaries, self._run.selection_metric()))

    def _show(self) -> None:
        self._table.update([trial.summary() for trial in self._sweep.state.trials], self._sweep.live)
