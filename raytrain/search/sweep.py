"""A sweep's course: which trial runs next, what is kept of one that has ended, who has won, and how surely."""

import math
from collections.abc import Callable, Mapping
from typing import Protocol

from raytrain.errors import TrainingError, UserError
from raytrain.job import Job
from raytrain.job.keys import FOLD, MODEL, RATES, Values, value_at
from raytrain.job.rates import Rates
from raytrain.results import Pace, Progress, SweepSummary
from raytrain.search import repeats
from raytrain.search.deadline import Clock
from raytrain.search.kept import prune
from raytrain.search.margins import margin_over, neighbours
from raytrain.search.proposals import next_generation, propose
from raytrain.search.rate_search import RateSearch, Round, Rule
from raytrain.search.rungs import passes_asha, rung_shares
from raytrain.search.space import Space, method_of
from raytrain.search.state import Point, Survey, SweepState, Trial
from raytrain.search.timed import Candidate, TimedSearch
from raytrain.storage.files import read_json_lines, write_text
from raytrain.storage.run_folder import RunFolder

_MOST_AT_A_TIME = 16
"""An autoscaler would start a node for each trial that is asked for."""
_MOST_REPEATS = 20
"""A searcher that repeats settings so many times in a row has no more to offer."""
_ROUND_SHARE = 0.3
_FIRST_ROUND_SHARE = 1.15
"""Under `rates`, a new setting costs a short trial, and one of them must then be trained to its end."""


class Searcher(Protocol):
    def suggest(self, number: int) -> Values | None: ...
    def see(self, trial: Trial) -> None: ...


class Scheduler(Protocol):
    def goes_on(self, trial: Trial, point: Point) -> bool: ...


def check_sweep(job: Job) -> None:
    if not (job.data.validation or job.data.folds):
        raise UserError("data.validation: a sweep needs validation data, or data.folds, to choose its winner")
    Space(job).check()


class Sweep:
    searcher: Searcher | None = None
    scheduler: Scheduler | None = None
    """These two are set if the job names classes of Ray Tune's."""
    derive: Callable[[Trial], Values] = staticmethod(lambda trial: {})
    """Gives the job keys that follow from a new trial's values."""
    at_a_time = 1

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
        self.clock = Clock(self.state, job.tune.minutes)
        self._timed: TimedSearch | None = None
        self._is_closing = False
        self._steps = steps
        self._rates: RateSearch | None = None
        if job.tune.search == "rates":
            if default_rates and not self.state.trials:
                self.state.default_rates = dict(zip(RATES, default_rates, strict=True))
            self._rates = RateSearch(job, self.space, self.rungs, self.state.default_rates, rule or Rule())
        self._round = Round(1.0, [], [])
        self._settle()
        prune(self._job, self.state, self._folder)

    def plan_for(self, models: Mapping[str, Candidate], validation_rows: int) -> None:
        """The search `timed` must know the defaults of each starting model."""
        if self._tune.search == "timed":
            self._timed = TimedSearch(self._job, self._stated, self.space, self.state, models, validation_rows)

    @property
    def budget(self) -> str:
        if self._timed:
            models = "models, " * (MODEL in self.space.dimensions)
            return f"{models}rates and lengths" + f" for {self._tune.minutes or 0:g} min" * bool(self._tune.minutes)
        if self._job.is_repeated and self._tune.trials == 1:
            return f"one setting in {1 + len(repeats.repeats_of(self._job, {}))} trainings"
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
        if self._job.is_repeated:
            again = len(repeats.repeats_of(self._job, {})) + bool(repeats.folds_of(self._job))
            return min(max(1 + again, self._searched_at_a_time), _MOST_AT_A_TIME)
        return self._searched_at_a_time

    @property
    def _searched_at_a_time(self) -> int:
        if self._timed:
            return min(self._timed.widest_round, self._tune.trials or _MOST_AT_A_TIME, _MOST_AT_A_TIME)
        if self._rates:
            return min(self._rates.widest_round, self._tune.trials or _MOST_AT_A_TIME, _MOST_AT_A_TIME)
        learns = self._tune.search not in ("random", "grid") and self._tune.scheduler != "pbt"
        return math.ceil(min(min(self.space.trials, self.space.size + 1) / (2 if learns else 1), _MOST_AT_A_TIME))

    def next_trial(self) -> Trial | None:
        """None if nothing can start before a live trial has ended. With none live, the sweep is over."""
        trial = self._searching()
        if not trial and (not self._is_searching() or self._tune.trials == 1):
            trial = self._unfinished() or self._called_back() or self._repeat() or self._final()
        if trial:
            trial.derived = {**self.derive(trial), **trial.derived}
            self.live.add(trial.number)
            self.store()
        return trial

    def _searching(self) -> Trial | None:
        if self._timed:
            return self._unfinished() or self._planned(self._timed)
        if self._is_closing or self._must_close():
            return self._closed()
        trial = self._due() if self._rates else self._unfinished() or self._new()
        if not trial and not self.live and self._is_between_generations():
            for number, donor in next_generation(self.state, self.space, self._job, self._folder):
                self._say(f"trial {number} goes on from trial {donor}, with new rates")
            trial = self._unfinished()
        return trial

    def rungs_ahead(self, trial: Trial) -> list[float]:
        """Where the trial is still to be judged."""
        if trial.confirms or self._is_closing or (self.scheduler and trial.repeated_steps):
            return []
        if self._rates:
            return [share for share in self.rungs if share == self._round.share]
        return [share for share in self.rungs if share > trial.standing[0]]

    def measured(self, number: int, pace: Pace | None, survey: Survey | None, progress: Progress | None) -> None:
        """A survey and a final trial have no score, so this finishes them."""
        trial = self.state.trials[number - 1]
        trial.pace = pace or trial.pace
        if trial.role and (survey or progress):
            trial.status, trial.survey, trial.progress = "finished", survey, progress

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
        self.store()
        if trial.status == "running":
            self._show_to_searcher(trial)
        return (halves or bool(self.scheduler)) and trial.status == "running"

    def ended(self, number: int, *, error: str | None = None) -> None:
        """The trial trains no more, at least for now."""
        trial = self.state.trials[number - 1]
        self.live.discard(number)
        self.clock.ended(number)
        if error:
            trial.status, trial.error = "failed", error
        self._settle()
        self.store()
        if trial.status != "running":
            self._show_to_searcher(trial)
        prune(self._job, self.state, self._folder)

    def _show_to_searcher(self, trial: Trial) -> None:
        if self.searcher and trial.number > 1 and not (trial.confirms or trial.repeated_steps):  # Its own trials.
            self.searcher.see(trial)

    def _called_back(self) -> Trial | None:
        """One of Tune's schedulers may stop every trial. The best of them is then trained to its end."""
        if not (self.scheduler and (leader := self.state.leader()) and leader.status == "stopped"):
            return None
        leader.status, leader.repeated_steps = "running", leader.curve[-1].step
        return leader

    def winner(self) -> Trial:
        """With folds or seeds, the setting with the best mean."""
        best = (
            next(iter(repeats.by_mean(self._job, self.state)), None) if self._job.is_repeated else self.state.leader()
        )
        if not (best and best.progress):
            raise self._lack_of_a_winner()
        return best

    def to_export(self) -> tuple[Trial, Progress]:
        """The winner, or with folds its training on all of them."""
        best = self.winner()
        trial = self._final_of(best) if repeats.folds_of(self._job) else best
        if not (trial and trial.progress):
            raise self._lack_of_a_winner()
        return trial, trial.progress

    def _lack_of_a_winner(self) -> Exception:
        causes = list(dict.fromkeys(trial.error for trial in self.state.trials if trial.error))
        if self._timed and not causes:
            lines = (f"\n  {model['name']}: {model['ruled_out']}" for model in self._timed.models())
            return UserError("tune: every model is ruled out:" + "".join(lines))
        lack = "a training failed:" if self.state.finished else "no trial finished:"
        return TrainingError(lack + "".join(f"\n  {cause}" for cause in causes[:5]))

    def conclude(self, resolved: Job | None = None, *, averaged: bool = False) -> SweepSummary:
        """Writes `best.yaml`, and returns the sweep's part of the result. `resolved` is the winner's job."""
        job, best = self._job, self.winner()
        first = self._timed.starting_trial() if self._timed else self.state.searched[0]
        self.store()
        prune(job, self.state, self._folder, None if averaged else best)
        # A run would choose the rates and the epochs anew for the winner's values, and the rest as the sweep did.
        chosen = {key: value_at(resolved or job, key) for key in self._stated.auto_keys() if key.startswith("train.")}
        settings = {key: value for key, value in best.settings.items() if key != FOLD}
        length = {"train.max_steps": best.curve[-1].step} if best.cut_short else {}
        again = self._stated.replace({**chosen, **settings, **length, "name": f"{job.name}-best"})
        write_text(self._folder.path / "best.yaml", again.to_short_yaml())
        summary: SweepSummary = {
            "best": best.summary(),
            "cost_in_runs": self.cost_in_runs(),
            "starting_trial": first.number if first else None,
            "gain": margin_over(best, first) if first and first is not best else None,
            "neighbours": list(neighbours(best, self.state.searched)),
            "at_edge": [] if self._tune.scheduler == "pbt" or self._tune.trials == 1 else self.space.edges(best.values),
            "confirmation": repeats.confirmation(self.state) if self._tune.confirm_seeds else None,
            "trials": [trial.summary() for trial in self.state.searched],
        }
        if self._timed:
            summary["models"] = list(self._timed.models())
        if job.is_repeated:
            summary["spreads"] = [repeats.spread_of(job, self.state, each) for each in repeats.by_mean(job, self.state)]
        if self._tune.minutes:
            summary["minutes"] = round(self.state.seconds / 60, 2)
        return summary

    def cost_in_runs(self) -> float:
        steps = 0
        for trial in self.state.trials:
            logged = read_json_lines(self._folder.trial(trial.number).metrics) if trial.error else []
            steps += trial.progress.step if trial.progress and trial.role else 0
            steps += max([0, *(point.step for point in trial.curve), *(line["step"] for line in logged)])
            steps += sum(point.cooling for point in trial.curve) + trial.repeated_steps
        return round(steps / self._steps, 3)

    def _settle(self) -> None:
        """Under `rates`: find the round that is under way, and stop the waiting trials that it has left behind."""
        if not self._rates or self._is_closing:
            return
        searched = self.state.searched
        most = len(searched) if self._is_late(_FIRST_ROUND_SHARE) else self._tune.trials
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
        return bool(due) and not self._is_closing and trial.standing[0] >= due[0]

    def _new(self) -> Trial | None:
        searched = self.state.searched
        if len(searched) >= self.space.trials or self._is_late():
            return None
        if self.searcher and searched:
            values = self._suggested(self.searcher)
        else:
            values = propose(self._job, self.space, searched, corners_first=self.state.corners_first)
        return self.state.add(dict(values)) if values else None

    def _suggested(self, searcher: Searcher) -> Values | None:
        """A searcher that repeats a setting is told that trial's result, and asked again."""
        number = len(self.state.trials) + 1
        for _ in range(_MOST_REPEATS):
            values = searcher.suggest(number)
            if not (earlier := next((trial for trial in self.state.searched if trial.values == values), None)):
                return values
            searcher.see(earlier.model_copy(update={"number": number, "status": "stopped"}))
        return None

    def _planned(self, search: TimedSearch) -> Trial | None:
        if any(trial.confirms for trial in self.state.trials if trial.number in self.live):
            return None
        if not (proposal := search.propose(self.clock.seconds_left, self.at_a_time, self._afterwards)):
            return None
        return self.state.add(proposal.values, derived=proposal.derived, role="survey" if proposal.is_survey else None)

    @property
    def _afterwards(self) -> int:
        return repeats.trainings_after_the_search(self._job, self.at_a_time)

    def _is_late(self, trainings: float = 1) -> bool:
        return not self.clock.allows_a_trial(trainings + self._afterwards)

    def _must_close(self) -> bool:
        """Under `rates` and PBT, trials wait for each other, so one must be finished before the time is up."""
        if not ((self._rates or self._tune.scheduler == "pbt") and (leader := self.state.leader())):
            return False
        # The leader's rest and a round of another trial, or if the leader has finished, a rival's whole length.
        trainings = 1 - leader.standing[0] + (1 if self.state.finished else _ROUND_SHARE)
        return not self.clock.has_time_for(trainings + self._afterwards)

    def _closed(self) -> Trial | None:
        """Stops all waiting trials but the leader, which trains to its end unless another has."""
        self._is_closing, leader = True, self.state.leader()
        for trial in self.state.searched:
            if trial.status == "running" and trial.number not in self.live and trial is not leader:
                trial.status = "stopped"
        if leader and leader.status == "stopped":
            leader.status, leader.repeated_steps = "running", leader.repeated_steps + leader.curve[-1].step
        return self._unfinished() if not self.live else None

    def _is_searching(self) -> bool:
        return any(trial.status == "running" and not trial.confirms for trial in self.state.trials)

    def _is_between_generations(self) -> bool:
        return self._tune.scheduler == "pbt" and self._is_searching()

    def _repeat(self) -> Trial | None:
        """The leader's come first, and a rival's only if all of them and the final training fit the time."""
        rivals = repeats.rivals_of(self._job, self.state)
        for rival, values in repeats.due_repeats(self._job, self.state, rivals):
            left = len(list(repeats.due_repeats(self._job, self.state, [rival])))
            turns = math.ceil(left / self.at_a_time) + bool(repeats.folds_of(self._job))
            if not rival.error and (self.clock.has_time_for(turns) or (rival is rivals[0] and self._job.is_repeated)):
                return self.state.add(values, confirms=rival.number, derived=_for_any_fold(rival.derived))
        return None

    def _final(self) -> Trial | None:
        """It takes what its folds have fitted, so it waits for them."""
        if self.live or not (repeats.folds_of(self._job) and repeats.by_mean(self._job, self.state)):
            return None
        if self._final_of(best := self.winner()):
            return None
        return self.state.add(dict(best.values), best.number, role="final")

    def _final_of(self, best: Trial) -> Trial | None:
        return next((each for each in self.state.trials if each.role == "final" and each.confirms == best.number), None)

    def store(self) -> None:
        self.state.seconds = self.clock.seconds
        self.state.write(self._folder)


def _for_any_fold(derived: Values) -> dict[str, object]:
    """A repeat is evaluated as its setting was. The rest is derived anew."""
    return {key: value for key, value in derived.items() if key.startswith(("train.eval_", "train.save_"))}
