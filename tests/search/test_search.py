"""A sweep's decisions, without Ray."""

import math

import pytest

from raytrain import Job, UserError
from raytrain.reporting.trials import as_csv
from raytrain.results import Progress
from raytrain.search.proposals import propose
from raytrain.search.repeats import confirmation
from raytrain.search.rungs import rung_shares, rung_steps
from raytrain.search.space import Space
from raytrain.search.state import Point, SweepState
from raytrain.search.sweep import Sweep, check_sweep
from raytrain.storage.files import write_text
from raytrain.storage.run_folder import RunFolder


def job_with(*overrides):
    return Job.load(None, ["data.train=a", "data.validation=b", "tune.search=tpe", *overrides]).resolved()


def finish_trial(trial, score):
    trial.curve, trial.status = [Point(step=9, share=1, score=score, objective=score)], "finished"
    trial.progress = Progress(step=9)


def proposals(job, objective=lambda values: 0, **options):
    space, state = Space(job), SweepState()
    space.check()
    while len(state.trials) < space.trials:
        trial = state.add(propose(job, space, state.trials, **options))
        finish_trial(trial, objective(trial.values))
    return [trial.values for trial in state.trials]


def test_the_jobs_own_values_come_first_even_from_outside_the_space():
    own, *others = proposals(job_with("tune.space.train.head_lr={log_uniform: [1e-3, 1e-2]}"))
    assert own == {"train.head_lr": 5e-4}
    assert len({values["train.head_lr"] for values in others if 1e-3 <= values["train.head_lr"] <= 1e-2}) == 11


@pytest.mark.parametrize("search", ["tpe", "random"])
def test_the_corners_of_a_given_space_come_next(search):
    ranges = ["tune.space.train.head_lr={log_uniform: [1e-4, 1e-2]}", "tune.space.train.batch_size={uniform: [4, 64]}"]
    job = job_with(*ranges, "tune.space.train.schedule={choice: [linear, cosine]}", f"tune.search={search}")
    tried = [tuple(values.values())[:2] for values in proposals(job, corners_first=True)]
    assert tried[:5] == [(5e-4, 32), (1e-4, 4), (1e-4, 64), (1e-2, 4), (1e-2, 64)]
    assert len(set(tried)) == 12


def test_tpe_homes_in_and_random_search_does_not():
    def objective(values):
        return -abs(math.log(values["train.head_lr"] / 2e-3)) - abs(math.log(values["train.encoder_lr"] / 1e-4))

    tpe, random = (proposals(job_with("tune.trials=40", f"tune.search={how}"), objective) for how in ("tpe", "random"))
    assert sum(map(objective, tpe[20:])) > sum(map(objective, random[20:])) / 1.5


def test_a_grid_is_tried_once_through():
    grid = ["tune.space.train.head_lr={grid: [5e-4, 1e-3]}", "tune.space.train.schedule={grid: [linear, cosine]}"]
    tried = [tuple(values.values()) for values in proposals(job_with(*grid))]
    assert tried == [(5e-4, "linear"), (5e-4, "cosine"), (1e-3, "linear"), (1e-3, "cosine")]
    over_ranges = proposals(job_with("tune.search=grid", "tune.trials=16"))[1:]
    assert (len(over_ranges), len({values["train.head_lr"] for values in over_ranges})) == (16, 4)


def test_whole_numbers_and_lists_can_be_searched():
    space = [
        "tune.space.train.batch_size={uniform: [4, 8]}",
        "tune.space.train.betas={choice: [[0.9, 0.98], [0.8, 0.9]]}",
    ]
    tried = proposals(job_with(*space))[1:]
    assert {values["train.batch_size"] for values in tried} <= {4, 5, 6, 7, 8}
    assert {tuple(values["train.betas"]) for values in tried} == {(0.9, 0.98), (0.8, 0.9)}


def test_the_default_space():
    assert Space(job_with()).dimensions["train.head_lr"].log_uniform == [2e-5, 5e-3]
    assert list(Space(job_with("train.freeze=encoder")).dimensions) == ["train.head_lr"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["train.freeze=encoder", "tune.space.train.encoder_lr={uniform: [0, 1]}"], "no effect: the encoder is frozen"),
        (["tune.space.train.gamma={uniform: [0.1, 1]}"], "no effect: train.schedule is not step"),
        (["tune.space.train.max_tokens={choice: [64, 128]}"], "no effect"),
        (["tune.space.train.metric={choice: [loss]}"], "would not compare"),
        (["tune.space.model.max_length={uniform: [64, 128]}"], "list them as a choice"),
        (["tune.space.train.schedule={choice: [cosin]}"], "train.schedule: should be"),
        (["tune.scheduler=pbt", "tune.space.train.batch_size={choice: [4, 8]}"], "only ranges of the two rates"),
    ],
)
def test_a_space_that_cannot_work_is_refused(overrides, message):
    with pytest.raises(UserError, match=message):
        Space(job_with(*overrides)).check()


def test_a_key_has_effect_if_another_searched_key_can_give_it_one():
    space = ["tune.space.train.gamma={uniform: [0.1, 1]}", "tune.space.train.schedule={choice: [linear, step]}"]
    assert len(proposals(job_with(*space))) == 12


def test_a_winner_at_the_edge_is_noticed():
    space = Space(
        job_with("tune.space.train.head_lr={log_uniform: [1e-5, 1e-2]}", "tune.space.model.dropout={uniform: [0, 0.2]}")
    )
    assert space.edges({"train.head_lr": 9e-3, "model.dropout": 0.0}) == ["train.head_lr"]
    assert space.edges({"train.head_lr": 1e-4, "model.dropout": 0.199}) == ["model.dropout"]


def test_rungs_lie_within_one_epoch_and_after_each_trials_warm_up():
    shares = rung_shares(job_with(), 32)
    assert list(rung_steps(job_with(), 32, shares)) == [5, 13]
    assert list(rung_steps(job_with("train.warmup=0.3"), 32, shares)) == [13]


def test_a_sweep_needs_validation_data():
    with pytest.raises(UserError, match="needs validation data"):
        check_sweep(job_with("data.validation=null"))


def test_a_weight_of_the_loss_can_be_searched_as_a_range_on_one_corpus():
    job = job_with("tune.space.extraction.label_weight={log_uniform: [1, 16]}")
    assert len({values["extraction.label_weight"] for values in proposals(job)}) == 12
    assert Space(job).corpus_variants() == [{}]


def test_under_pbt_a_trial_that_ran_out_of_patience_is_not_taken_for_the_strongest(tmp_path):
    job, folder = job_with("tune.scheduler=pbt", "tune.trials=4", "train.patience=1"), RunFolder(tmp_path)
    sweep, said = Sweep(job, folder, 100, lambda text: said.append(text)), []
    for trial, score in zip(list(iter(sweep.next_trial, None)), [0.1, 0.5, 0.9, 0.3], strict=True):
        gave_up = trial.number == 1
        write_text(folder.trial(trial.number).checkpoints / "owner", str(trial.number))
        write_text(folder.trial(trial.number).metrics, "")
        point = Point(step=15, share=1 if gave_up else sweep.rungs[0], score=score, objective=score)
        sweep.reached(trial.number, point, Progress(step=15) if gave_up else None)
        sweep.ended(trial.number)
    assert [trial.number for trial in iter(sweep.next_trial, None)] == [2, 3, 4]
    assert said == ["trial 4 goes on from trial 3, with new rates"]
    assert (folder.trial(4).checkpoints / "owner").read_text() == "3"


def test_a_value_is_text_in_trials_csv():
    trial = SweepState().add({"seq2seq.prefix": "\x1b[2Jgo", "model.name": "=1+1"})
    assert as_csv([trial.summary()], "bleu").splitlines()[1] == r"1,running,0,,\x1b[2Jgo,'=1+1,,"


@pytest.mark.parametrize(("rival", "exceeds"), [([0.70, 0.71, 0.72], True), ([0.75, 0.79, 0.83], False)])
def test_a_lead_is_weighed_against_seed_noise(rival, exceeds):
    state = SweepState()
    for score in (0.9, 0.8):
        finish_trial(state.add({}), score)
    for number, scores in enumerate([[0.80, 0.81, 0.82], rival], 1):
        for score in scores:
            finish_trial(state.add({}, confirms=number), score)
    assert confirmation(state)["exceeds_noise"] == exceeds
