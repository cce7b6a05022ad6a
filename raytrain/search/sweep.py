"""A sweep's course: which trial runs next, what is kept of one that has ended, who has won, and how surely."""

import math
import time
from collections.abc import Callable
from statistics import mean, variance
from typing import Protocol

from raytrain.errors import TrainingError, UserError
from raytrain.job import Job
from raytrain.job.keys import Values, value_at
from raytrain.job.rates import Rates
from raytrain.results import Confirmation, Progress, SeedScores, SweepSummary
from raytrain.search.margins import margin_over, neighbours
from raytrain.search.proposals import next_generation, propose
from raytrain.search.rate_search import RateSearch, Round, Rule
from raytrain.search.rungs import passes_asha, rung_shares
from raytrain.search.space import RATES, Space, method_of
from raytrain.search.state import Point, SweepState, Trial
from raytrain.storage.checkpoints import Checkpoints
from raytrain.storage.files import read_json_lines, remove, write_text
from raytrain.storage.run_folder import RunFolder

_MOST_AT_A_TIME = 16
"""An autoscaler would start a node for each trial that is asked for."""
_RIVALS = 3
# Student's t at 97.5%, for 1, 2, ... degrees of freedom; past the table it hardly falls.
_T = (12.71, 4.30, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31, 2.26, 2.23, 2.20, 2.18, 2.16, 2.14, 2.13)


class Searcher(Protocol):
    def suggest(self, number: int) -> Values | None: ...
    def see(self, trial: Trial) -> None: ...


class Scheduler(Protocol):
    def goes_on(self, trial: Trial, point: Point) -> bool: ...


def check_sweep(job: Job) -> None:
    if not job.data.validation:
        raise UserError("data.validation: a sweep needs validation data to choose its winner")
    Space(job).check()


class Sweep:
    searcher: Searcher | None = None
    scheduler: Scheduler | None = None
    """These two are set if the job names classes of Ray Tune's."""

    def __init__(
        self,
        job: Job,
        folder: RunFolder,
        steps: int,
        say: Callable[[str], None],
        default_rates: Rates | None = None,
        rule: Rule | None = None,
        stated: Job | None = None,
    ) -> None:
        """`steps` are those of a trial with the job's own values. `stated` is the job before it was resolved."""
        self._stated, job = stated or job, job.resolved(method_of(job))
        self.state = SweepState.read(folder)
        self.space = Space(job)
        self.rungs = rung_shares(job, steps)
        self.live: set[int] = set()
        self._job = job
        self._folder = folder
        self._tune = job.tune
        self._say = say
        self._began = time.monotonic() - self.state.seconds
        self._steps = steps
        self._rates: RateSearch | None = None
        if job.tune.search == "rates":
            if default_rates and not self.state.trials:
                self.state.default_rates = dict(zip(RATES, default_rates, strict=True))
            self._rates = RateSearch(job, self.space, self.rungs, self.state.default_rates, rule or Rule())
        self._round = Round(1.0, [], [])
        self._settle()
        self._prune()

    @property
    def budget(self) -> str:
        if self._rates:
            return "learning rates" + (f", at most {self._tune.trials} settings" if self._tune.trials else "")
        return (
            f"for {self._tune.minutes:g} minutes"
            if math.isinf(self.space.trials)
            else f"{self.space.trials:g} settings"
        )

    @property
    def most_at_a_time(self) -> int:
        """A search that learns does so only from the trials that have reported, so it is not given all at once."""
        if self._rates:
            return min(self._rates.widest_round, self._tune.trials or _MOST_AT_A_TIME, _MOST_AT_A_TIME)
        learns = self._tune.search not in ("random", "grid") and self._tune.scheduler != "pbt"
        return math.ceil(min(min(self.space.trials, self.space.size + 1) / (2 if learns else 1), _MOST_AT_A_TIME))

    def next_trial(self) -> Trial | None:
        """None if nothing can start before a live trial has ended. With none live, the sweep is over."""
        trial = self._due() if self._rates else self._unfinished() or self._new()
        if not trial and not self.live and self._is_between_generations():
            for number, donor in next_generation(self.state, self.space, self._job, self._folder):
                self._say(f"trial {number} goes on from trial {donor}, with new rates")
            trial = self._unfinished()
        if not trial and not self._is_searching():
            trial = self._unfinished() or self._called_back() or self._repeat()
        if trial:
            self.live.add(trial.number)
            self._store()
        return trial

    def rungs_ahead(self, trial: Trial) -> list[float]:
        """Where the trial is still to be judged."""
        if trial.confirms or (self.scheduler and trial.repeated_steps):
            return []
        if self._rates:
            return [share for share in self.rungs if share == self._round.share]
        return [share for share in self.rungs if share > trial.standing[0]]

    def reached(self, number: int, point: Point, progress: Progress | None) -> bool:
        """Whether the trial trains on at once. If not, it has ended, or waits for others."""
        trial = self.state.trials[number - 1]
        halves = self._tune.scheduler == "asha" and not self._rates
        passes = not halves or passes_asha(point, self.state.searched)
        if self.scheduler and not (trial.confirms or trial.repeated_steps):
            passes = self.scheduler.goes_on(trial, point)
        if progress:
            trial.status, trial.progress = "finished", progress
        elif not passes:
            trial.status = "stopped"
        trial.curve.append(point)
        self._store()
        if trial.status == "running":
            self._show_to_searcher(trial)
        return (halves or bool(self.scheduler)) and trial.status == "running"

    def ended(self, number: int, *, error: str | None = None) -> None:
        """The trial trains no more, at least for now."""
        trial = self.state.trials[number - 1]
        self.live.discard(number)
        if error:
            trial.status, trial.error = "failed", error
        self._settle()
        self._store()
        if trial.status != "running":
            self._show_to_searcher(trial)
        self._prune()

    def _show_to_searcher(self, trial: Trial) -> None:
        if self.searcher and trial.number > 1 and not (trial.confirms or trial.repeated_steps):  # Its own trials.
            self.searcher.see(trial)

    def _called_back(self) -> Trial | None:
        """One of Tune's schedulers may stop every trial. The best of them is then trained to its end."""
        if not (self.scheduler and (leader := self.state.leader()) and leader.status == "stopped"):
            return None
        leader.status, leader.repeated_steps = "running", leader.curve[-1].step
        return leader

    def winner(self) -> tuple[Trial, Progress]:
        best = self.state.leader()
        if not (best and best.progress):
            causes = dict.fromkeys(trial.error for trial in self.state.trials if trial.error)
            raise TrainingError("no trial finished:" + "".join(f"\n  {cause}" for cause in list(causes)[:5]))
        return best, best.progress

    def conclude(self) -> SweepSummary:
        """Writes `best.yaml`, and returns the sweep's part of the result."""
        job, (best, _) = self._job, self.winner()
        self._store()
        # A run would choose the rates and the epochs anew for the winner's values, and the rest as the sweep did.
        chosen = {key: value_at(job, key) for key in self._stated.auto_keys() if key.startswith("train.")}
        again = self._stated.replace({**chosen, **best.values, "name": f"{job.name}-best"})
        write_text(self._folder.path / "best.yaml", again.to_short_yaml())
        return {
            "best": best.summary(),
            "cost_in_runs": self.cost_in_runs(),
            "gain": margin_over(best, self.state.trials[0]) if best.number > 1 else None,
            "neighbours": list(neighbours(best, self.state.searched)),
            "at_edge": [] if self._tune.scheduler == "pbt" else self.space.edges(best.values),
            "confirmation": confirmation(self.state) if self._tune.confirm_seeds else None,
            "trials": [trial.summary() for trial in self.state.searched],
        }

    def cost_in_runs(self) -> float:
        steps = 0
        for trial in self.state.trials:
            logged = read_json_lines(self._folder.trial(trial.number).metrics) if trial.error else []
            steps += max([0, *(point.step for point in trial.curve), *(line["step"] for line in logged)])
            steps += sum(point.cooling for point in trial.curve) + trial.repeated_steps
        return round(steps / self._steps, 3)

    def _settle(self) -> None:
        """Under `rates`: find the round that is under way, and stop the waiting trials that it has left behind."""
        if not self._rates:
            return
        searched = self.state.searched
        most = len(searched) if self._is_late() else self._tune.trials
        self._round = self._rates.under_way(searched, most)
        for trial in searched:
            if trial.status == "stopped" and trial.values in self._round.due:
                trial.status = "running"
                trial.repeated_steps += trial.curve[-1].step if trial.curve else 0
            elif trial.status == "running" and trial.number not in self.live and trial.values not in self._round.kept:
                trial.status = "stopped"

    def _due(self) -> Trial | None:
        self._settle()
        for values in self._round.due:
            trial = next((each for each in self.state.searched if each.values == values), None)
            if not trial or trial.number not in self.live:
                return trial or self.state.add(values)
        return None

    def _unfinished(self) -> Trial | None:
        """One that a kill cut short, or under PBT one that has yet to train in this generation."""
        waiting = (trial for trial in self.state.trials if trial.status == "running" and trial.number not in self.live)
        return next((trial for trial in waiting if not self._awaits_generation(trial)), None)

    def _awaits_generation(self, trial: Trial) -> bool:
        due = self.rungs[self.state.generation :][:1] if self._tune.scheduler == "pbt" and not trial.confirms else []
        return bool(due) and trial.standing[0] >= due[0]

    def _new(self) -> Trial | None:
        searched = self.state.searched
        if len(searched) >= self.space.trials or self._is_late():
            return None
        if self.searcher and searched:
            values = self.searcher.suggest(len(self.state.trials) + 1)
            return self.state.add(dict(values)) if values else None
        return self.state.add(propose(self._job, self.space, searched, corners_first=self.state.corners_first))

    def _is_late(self) -> bool:
        minutes = self._tune.minutes
        return bool(minutes and self.state.trials and time.monotonic() - self._began >= minutes * 60)

    def _is_searching(self) -> bool:
        return any(trial.status == "running" for trial in self.state.searched)

    def _is_between_generations(self) -> bool:
        return self._tune.scheduler == "pbt" and self._is_searching()

    def _repeat(self) -> Trial | None:
        for contender in contenders(self.state):
            done = sum(trial.confirms == contender.number for trial in self.state.trials)
            if done < (self._tune.confirm_seeds or 0):
                seed = (self._job.replace(contender.values).train.seed + done + 1) % 2**32
                return self.state.add(contender.values | {"train.seed": seed}, confirms=contender.number)
        return None

    def _store(self) -> None:
        self.state.seconds = time.monotonic() - self._began
        self.state.write(self._folder)

    def _prune(self) -> None:
        kept = {trial.number for trial in self.state.ranking()[: self._tune.keep]}
        for trial in self.state.trials:
            folder = self._folder.trial(trial.number)
            if trial.progress and trial.number in kept:
                Checkpoints(folder).keep_only(trial.progress.chosen_step)
            elif trial.status != "running":
                for stored in Checkpoints(folder).stored():
                    remove(stored)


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
