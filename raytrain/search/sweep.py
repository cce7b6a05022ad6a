"""A sweep's decisions: which trial runs next, what is kept of one that has ended, and who has won."""

import time
from collections.abc import Callable
from typing import Any

from raytrain.errors import TrainingError, UserError
from raytrain.search.noise import confirmation, contenders
from raytrain.search.population import next_generation
from raytrain.search.proposals import propose
from raytrain.search.rungs import judged_shares
from raytrain.search.space import Space
from raytrain.search.state import Ledger, Point, Trial
from raytrain.storage.files import remove, write_text
from raytrain.training.checkpoint import Checkpoints, Progress
from raytrain.training.run import Run


def check_sweep(run: Run) -> None:
    run.selection_metric()
    if "validation" not in run.corpus.splits:
        raise UserError("data.validation: a sweep needs validation data to choose its winner")
    Space(run.job).check()


class Sweep:
    def __init__(self, run: Run, say: Callable[[str], None]) -> None:
        self.ledger = Ledger.read(run.folder)
        self.space = Space(run.job)
        self.live: set[int] = set()
        self._run = run
        self._tune = run.job.tune
        self._say = say
        self._shares = judged_shares(run)
        self._began = time.monotonic() - self.ledger.seconds
        self._prune()

    def next_trial(self) -> Trial | None:
        """None if nothing can start before a live trial has ended. With none live, the sweep is over."""
        trial = self._unfinished() or self._new()
        if not trial and not self.live and self._is_between_generations():
            for number, donor in next_generation(self.ledger, self.space, self._run):
                self._say(f"trial {number} goes on from trial {donor}, with new rates")
            trial = self._unfinished()
        if not trial and not self._is_searching():
            trial = self._repeat()
        if trial:
            self.live.add(trial.number)
            self._store()
        return trial

    def shares_for(self, trial: Trial) -> list[float]:
        """Where the trial is still to be judged."""
        return [] if trial.confirms else [share for share in self._shares if share > trial.standing[0]]

    def reached(self, number: int, point: Point, progress: Progress | None) -> None:
        trial = self.ledger.trials[number - 1]
        trial.curve.append(point)
        if progress:
            trial.status, trial.progress = "finished", progress
        self._store()

    def ended(self, number: int, *, stopped: bool = False, error: str | None = None) -> Trial:
        """With neither `stopped` nor `error`, the trial has finished, or will go on later."""
        trial = self.ledger.trials[number - 1]
        self.live.discard(number)
        if error or (stopped and not trial.progress):
            trial.status, trial.error = "failed" if error else "stopped", error
        self._store()
        self._prune()
        return trial

    def winner(self) -> Trial:
        best = self.ledger.ranking()[0]
        if not best.progress:
            causes = dict.fromkeys(trial.error for trial in self.ledger.trials if trial.error)
            raise TrainingError("no trial finished:" + "".join(f"\n  {cause}" for cause in list(causes)[:5]))
        return best

    def conclude(self) -> dict[str, Any]:
        """Writes `best.yaml`, and returns the sweep's part of the result."""
        job, best = self._run.job, self.winner()
        self._store()
        again = job.replace({**best.values, "name": f"{job.name}-best"})
        write_text(self._run.folder.path / "best.yaml", again.to_yaml())
        return {
            "best": best.summary(),
            "at_edge": [] if self._tune.scheduler == "pbt" else self.space.edges(best.values),
            "confirmation": confirmation(self.ledger) if self._tune.confirm_seeds else None,
            "trials": [trial.summary() for trial in self.ledger.searched],
        }

    def _unfinished(self) -> Trial | None:
        """One that a kill cut short, or under PBT one that has yet to train in this generation."""
        waiting = (trial for trial in self.ledger.trials if trial.status == "running" and trial.number not in self.live)
        return next((trial for trial in waiting if not self._awaits_generation(trial)), None)

    def _awaits_generation(self, trial: Trial) -> bool:
        due = self._shares[self.ledger.generation :][:1] if self._tune.scheduler == "pbt" and not trial.confirms else []
        return bool(due) and trial.standing[0] >= due[0]

    def _new(self) -> Trial | None:
        searched = self.ledger.searched
        late = self._tune.minutes and searched and time.monotonic() - self._began >= self._tune.minutes * 60
        if len(searched) >= self.space.trials or late:
            return None
        return self.ledger.add(propose(self._run.job, self.space, searched))

    def _is_searching(self) -> bool:
        return any(trial.status == "running" for trial in self.ledger.searched)

    def _is_between_generations(self) -> bool:
        return self._tune.scheduler == "pbt" and self._is_searching()

    def _repeat(self) -> Trial | None:
        for contender in contenders(self.ledger):
            done = sum(trial.confirms == contender.number for trial in self.ledger.trials)
            if done < (self._tune.confirm_seeds or 0):
                seed = (contender.values.get("train.seed", self._run.job.train.seed) + done + 1) % 2**32
                return self.ledger.add(contender.values | {"train.seed": seed}, confirms=contender.number)
        return None

    def _store(self) -> None:
        self.ledger.seconds = time.monotonic() - self._began
        self.ledger.write(self._run.folder)

    def _prune(self) -> None:
        kept = {trial.number for trial in self.ledger.ranking()[: self._tune.keep]}
        for trial in self.ledger.trials:
            folder = self._run.folder.trial(trial.number)
            if trial.progress and trial.number in kept:
                Checkpoints(folder).keep_only(trial.progress.chosen_step)
            elif trial.status != "running":
                remove(folder.checkpoints)
