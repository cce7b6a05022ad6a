"""Deadlines, the search `timed`, and repeats on folds: a sweep's decisions for trials of known cost, without Ray."""

import heapq
import math
from typing import NamedTuple

import pytest

import raytrain
from raytrain import Job, UserError
from raytrain.job.rates import Rates
from raytrain.results import Pace, Progress
from raytrain.search import deadline
from raytrain.search.space import method_of
from raytrain.search.state import Point, Survey, SweepState
from raytrain.search.sweep import Sweep, check_sweep
from raytrain.storage.run_folder import RunFolder

ENDING = 10


class Model(NamedTuple):
    seconds: float
    """For a step."""
    frozen: float
    ceiling: float
    rate: float = 1e-4
    steps: int = 300

    def default_rates(self, steps):
        return Rates(self.rate, 1e-3)

    def score(self, values):
        """Best at three times its default rate, and better with more steps."""
        missed = abs(math.log10(values["train.encoder_lr"] / self.rate / 3))
        return self.ceiling - 0.02 * missed - 2 / (20 + values.get("train.max_steps", self.steps))


MODELS = {"small": Model(0.1, 0.7, 0.8), "large": Model(0.4, 0.6, 0.9, 3e-5), "huge": Model(20, 0.5, 0.85, 1e-5)}


class Time:
    now = 0.0

    def monotonic(self):
        return self.now


@pytest.fixture
def time(monkeypatch):
    monkeypatch.setattr(deadline, "time", own := Time())
    return own


def sweep_of(folder, values, models=MODELS):
    space = {"tune.space.model.name": {"choice": list(models)}} if len(models) > 1 else {}
    given = {"data.train": "a", "data.validation": "b", "model.name": next(iter(models))}
    check_sweep(job := Job.load(None, given | space | values))
    sweep = Sweep(job.resolved(method_of(job)), RunFolder(folder), 300, print, stated=job)
    sweep.plan_for(models, 500)
    return sweep


def play(sweep, time, models=MODELS, at_a_time=1, until=math.inf, score=None):
    """Runs the sweep as `TrialRunner` would. Trials take the time that their pace says."""
    sweep.at_a_time, live = at_a_time, []

    def begin(trial, done):
        model = models[trial.values.get("model.name", next(iter(models)))]
        share = min(sweep.rungs_ahead(trial), default=1)
        steps = 4 if trial.role == "survey" else trial.values.get("train.max_steps", model.steps)
        heapq.heappush(live, (time.now + 2 + steps * model.seconds * (share - done), trial.number, share, steps, model))

    while time.now < until:
        while len(live) < at_a_time and (trial := sweep.next_trial()):
            sweep.clock.started(trial.number)
            begin(trial, max(trial.standing[0], 0))
        if not live:
            return sweep
        time.now, number, share, steps, model = heapq.heappop(live)
        trial, progress = sweep.state.trials[number - 1], Progress(step=steps) if share == 1 else None
        pace = Pace(start=0.5, step=model.seconds, evaluation=1, ending=ENDING, whole=2 + steps * model.seconds)
        if trial.role == "survey":
            frozen = Point(step=0, share=1, score=model.frozen, objective=model.frozen)
            sweep.measured(number, pace, Survey(frozen=frozen, milliseconds=50 * model.seconds, megabytes=90), None)
        else:
            sweep.measured(number, pace, None, progress)
        if not trial.role:
            value = (score or model.score)(trial.values)
            if sweep.reached(
                number, Point(step=int(steps * share), share=share, score=value, objective=value), progress
            ):
                begin(trial, share)
                continue
        sweep.ended(number)
    return sweep


def tried(sweep):
    return [tuple(trial.values.values()) for trial in sweep.state.searched]


@pytest.mark.parametrize("at_a_time", [1, 4])
@pytest.mark.parametrize("minutes", [1, 3, 10, 30])
def test_it_ends_in_time_with_a_model_and_repeats_nothing(tmp_path, time, minutes, at_a_time):
    models = {name: MODELS[name] for name in ("small", "large")}
    sweep = play(sweep_of(tmp_path, {"tune.minutes": minutes}, models), time, models, at_a_time)
    assert min(minutes, 3) * 30 < time.now + ENDING <= minutes * 60
    assert sweep.winner().progress
    assert len(set(tried(sweep))) == len(tried(sweep))


def test_models_race_for_equal_seconds_at_their_own_rates_and_time_decides_which_wins(tmp_path, time):
    sweep = play(sweep_of(tmp_path, {"tune.minutes": 5}), time)
    (_, small_rate, _, small_steps), (_, large_rate, _, large_steps) = tried(sweep)[:2]
    assert (small_rate, large_rate) == (1e-4, 3e-5)
    assert small_steps == pytest.approx(4 * large_steps, rel=0.1)
    assert "huge" not in str(tried(sweep))
    longer = play(sweep_of(tmp_path / "longer", {"tune.minutes": 30}), time)
    assert longer.winner().values["model.name"] == "large"
    assert longer.conclude()["starting_trial"] == longer.state.searched[0].number
    hurried = play(sweep_of(tmp_path / "hurried", {"tune.minutes": 0.5}), time).conclude()
    assert (hurried["starting_trial"], hurried["gain"]) == (None, None)
    assert (longer.winner().values["train.encoder_lr"], longer.winner().values["train.max_steps"] > 300) == (1e-4, True)


def test_a_stated_length_is_the_most_that_a_trial_takes(tmp_path, time):
    sweep = play(sweep_of(tmp_path, {"tune.minutes": 60, "train.max_steps": 300}), time)
    assert max(steps for *_, steps in tried(sweep)) == 300


def test_a_limit_rules_models_out(tmp_path, time):
    sweep = play(sweep_of(tmp_path, {"tune.max_milliseconds": 10}), time)
    assert {name for name, *_ in tried(sweep)} == {"small"}
    assert "more than tune.max_milliseconds=10" in sweep.conclude()["models"][1]["ruled_out"]
    with pytest.raises(UserError, match=r"(?s)every model is ruled out.*small: it has 90.0 MB"):
        play(sweep_of(tmp_path / "none", {"tune.max_megabytes": 50}), time).winner()
    with pytest.raises(UserError, match="only the search timed"):
        sweep_of(tmp_path, {"tune.max_megabytes": 50, "tune.search": "tpe"})


def test_neither_a_queue_nor_a_kill_takes_from_the_minutes(tmp_path, time):
    whole = tried(play(sweep_of(tmp_path / "whole", {"tune.minutes": 10}), time))
    sweep = sweep_of(tmp_path, {"tune.minutes": 10})
    time.now += 3600
    play(sweep, time, until=time.now + 200)
    time.now += 3600
    assert 200 < sweep.clock.seconds < 400, "a wait between two trials counts only for its first seconds"
    assert tried(play(sweep_of(tmp_path, {"tune.minutes": 10}), time)) == whole


@pytest.mark.parametrize("at_a_time", [1, 3])
@pytest.mark.parametrize("minutes", [1, 2, 4])
@pytest.mark.parametrize("search", ["tune.search=tpe", "tune.search=rates", "tune.scheduler=none"])
def test_the_other_searches_keep_the_deadline_too(tmp_path, time, search, minutes, at_a_time):
    models = {"small": MODELS["small"]}
    sweep = sweep_of(tmp_path, {"tune.minutes": minutes, **dict([search.split("=")])}, models)
    assert play(sweep, time, models, at_a_time).winner().progress
    assert time.now + ENDING <= minutes * 60
    assert all(trial.status != "running" for trial in sweep.state.trials)


def test_in_a_sweep_from_before_deadlines_the_minutes_only_keep_trials_from_starting(tmp_path, time):
    SweepState().write(RunFolder(tmp_path))
    models = {"small": MODELS["small"]}
    sweep = play(sweep_of(tmp_path, {"tune.minutes": 1, "tune.scheduler": "none"}, models), time, models)
    assert (len(tried(sweep)), time.now, sweep.clock.seconds_left) == (2, 64, math.inf)


@pytest.mark.parametrize("search", ["tpe", "random"])
def test_no_setting_of_a_small_space_is_tried_twice(tmp_path, time, search):
    space = {"train.encoder_lr": {"choice": [1e-5, 1e-4, 1e-3]}, "train.batch_size": {"uniform": [31, 33]}}
    models, values = {"small": MODELS["small"]}, {"tune": {"search": search, "trials": 30, "space": space}}
    sweep = play(sweep_of(tmp_path, values, models), time, models)
    assert len(set(tried(sweep))) == len(tried(sweep)) == 9


def test_with_folds_the_best_mean_wins_and_is_then_trained_on_all(tmp_path, time):
    def score(values):  # The lower rate is lucky on the first fold.
        return {1e-5: [0.9, 0.5, 0.4], 1e-4: [0.7, 0.7, 0.7]}[values["train.encoder_lr"]][
            values.get("data.fold", 1) - 1
        ]

    values = {"data.validation": None, "data.folds": 3, "tune.scheduler": "none"}
    models, values = {"small": MODELS["small"]}, values | {"tune.space.train.encoder_lr": {"grid": [1e-5, 1e-4]}}
    sweep = play(sweep_of(tmp_path, values, models), time, models, at_a_time=2, score=score)
    final, _ = sweep.to_export()
    assert (final.role, final.values) == ("final", {"train.encoder_lr": 1e-4})
    spreads = sweep.conclude()["spreads"]
    assert [(each["mean"], each["deviation"]) for each in spreads] == [
        pytest.approx((0.7, 0)),
        pytest.approx((0.6, 0.07**0.5)),
    ]


def test_a_list_of_models_is_for_tune_alone():
    job = Job(model={"name": ["a", "b"]}, data={"train": "a", "validation": "b"})
    assert (job.model.name, job.tune.models, method_of(job)) == ("auto", ["a", "b"], {"tune.search": "timed"})
    with pytest.raises(UserError, match="only raytrain tune chooses"):
        raytrain.train(job)


def test_a_fold_that_fails_fails_the_run(tmp_path):
    values = {"data.validation": None, "data.folds": 2, "tune": {"trials": 1, "scheduler": "none"}}
    sweep = sweep_of(tmp_path, values, {"small": MODELS["small"]})
    first, second = iter(sweep.next_trial, None)
    sweep.reached(first.number, Point(step=9, share=1, score=1, objective=1), Progress(step=9))
    sweep.ended(first.number)
    sweep.ended(second.number, error="it diverged")
    assert sweep.next_trial() is None
    with pytest.raises(raytrain.TrainingError, match="a training failed:\n  it diverged"):
        sweep.to_export()
