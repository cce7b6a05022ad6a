"""The default learning rates, and the decisions of the search `rates`, without Ray."""

import math
import re
from random import Random

import pytest
import yaml
from transformers import AutoConfig

import raytrain
from raytrain import Job, UserError
from raytrain.job.keys import RATES
from raytrain.job.rates import Rates
from raytrain.reporting.trials import edge_warnings, sweep_findings
from raytrain.results import Progress
from raytrain.search.rungs import cooling_steps, judge, rung_shares, rung_steps, step_at
from raytrain.search.sweep import Sweep, check_sweep
from raytrain.storage.run_folder import RunFolder
from raytrain.tasks.registry import create_task
from raytrain.training.batches import local_loader
from raytrain.training.loop import Trainer
from tests.rigs.ranks import ALONE, curve, fit, make_run
from tests.rigs.rate_tables import SETTINGS, Table, replay
from tests.rigs.samples import MIXED, write_jsonl

STEPS = 200
BASE = {"hidden_size": 768, "num_hidden_layers": 12}


def job_with(values=None):
    return Job(data={"train": "a", "validation": "b"}).replace(values or {})


def rates_for(folder, family, sizes, values=None, steps=2000):
    AutoConfig.for_model(family, **sizes).save_pretrained(folder)
    job = job_with({"task": "classification", "model.name": folder, **(values or {})})
    return create_task(job).default_rates(steps)


@pytest.mark.parametrize(
    ("family", "sizes", "values", "expected"),
    [
        ("bert", {"hidden_size": 128, "num_hidden_layers": 2}, {}, (1e-3, 1e-2)),
        ("bert", BASE, {}, (3e-5, 3e-3)),
        ("bert", BASE, {"train.lora.rank": 8}, (3e-4, 3e-3)),
        ("bert", BASE | {"architectures": ["BertForSequenceClassification"]}, {}, (3e-5, 3e-4)),
        ("bert", BASE, {"task": "extraction"}, (3e-5, 3e-4)),
        ("bert", BASE, {"task": "extraction", "extraction.like_gliner2": True}, (1e-5, 5e-4)),
        ("roberta", BASE, {}, (3e-5, 3e-4)),
        ("roberta", BASE, {"task": "token_classification"}, (3e-5, 3e-3)),
        ("distilbert", {}, {}, (1e-4, 3e-4)),
        ("deberta-v2", BASE, {}, (1e-5, 3e-4)),
        ("modernbert", {}, {}, (3e-5, 3e-4)),
        ("t5", {"decoder_start_token_id": 0}, {"task": "seq2seq"}, (3e-4, 3e-4)),
        ("llama", {}, {"task": "causal_lm"}, (1e-5, 1e-5)),
        ("gpt2", {}, {"task": "causal_lm", "train.lora.rank": 8}, (1e-3, 1e-3)),
    ],
)
def test_default_rates_follow_the_model_and_the_task(tmp_path, family, sizes, values, expected):
    assert rates_for(tmp_path, family, sizes, values) == expected


@pytest.mark.parametrize(
    ("family", "sizes", "values", "expected"),
    [
        ("bert", {"hidden_size": 128, "num_hidden_layers": 2}, {}, 3e-4),
        ("distilbert", {}, {}, 3e-4),
        ("distilbert", {}, {"task": "token_classification"}, 3e-4),
        ("distilbert", {}, {"classification.probe_first": False}, 3e-5),
        ("modernbert", {}, {}, 3e-4),
        ("roberta", BASE, {}, 1e-4),
        ("roberta", BASE, {"train.lora.rank": 8}, 1e-4),
        (
            "roberta",
            BASE | {"architectures": ["RobertaForTokenClassification"]},
            {"task": "token_classification"},
            1e-5,
        ),
    ],
)
def test_a_short_run_moves_a_large_encoder_faster_under_a_fitted_head_or_new_tags(
    tmp_path, family, sizes, values, expected
):
    AutoConfig.for_model(family, **sizes).save_pretrained(tmp_path)
    task = create_task(job_with({"task": "classification", "model.name": tmp_path, **values}))
    task = task.with_values({key: value for key, value in task.chosen_values().items() if key not in values})
    assert task.rates_for(120, {"classes": ["a", "b"], "multi_label": False}).encoder_lr == expected


def test_a_gliner2_checkpoint_keeps_gliner2s_rates(checkpoint):
    assert create_task(job_with({"model.name": checkpoint()})).default_rates(100) == (1e-5, 5e-4)


@pytest.fixture
def unstated(tmp_path, encoder):
    data = {split: write_jsonl(tmp_path / f"{split}.jsonl", MIXED) for split in ("train", "validation")}
    train = {"batch_size": 4, "max_steps": 20, "log_every": 1}
    return Job(storage=tmp_path / "runs", model={"name": encoder()}, data=data, train=train)


def test_only_unstated_rates_are_chosen_and_they_are_told(unstated):
    said = []
    run = make_run(unstated.replace({"train.head_lr": 5e-4}), say=said.append)
    assert (unstated.train.encoder_lr, run.job.train.head_lr) == ("auto", 5e-4)
    assert run.job.train.encoder_lr == run.task.default_rates(20).encoder_lr != 1e-5
    assert said[-1:] == [
        f"Learning rates chosen for this model and 20 steps: train.encoder_lr={run.job.train.encoder_lr:g}"
    ]
    assert raytrain.check(unstated)["plan"]["encoder_lr"] == run.job.train.encoder_lr


def test_a_key_stays_unstated_in_a_copy_and_in_a_file(unstated, tmp_path):
    (tmp_path / "job.yaml").write_text(unstated.replace({"train.head_lr": 5e-4}).to_yaml())
    assert Job.load(tmp_path / "job.yaml").auto_keys() == [
        key for key in unstated.auto_keys() if key != "train.head_lr"
    ]
    assert {"train.encoder_lr", "train.head_lr", "tune.search"} < set(unstated.auto_keys())


def test_a_run_that_has_begun_keeps_its_rates(unstated):
    begun = make_run(unstated.replace({"train.encoder_lr": 1e-5, "train.head_lr": 5e-4, "train.max_steps": 1}))
    begun.folder.begin("train", begun.job, begun.digests)
    fit(begun)
    train = make_run(unstated).job.train
    assert (train.encoder_lr, train.head_lr) == (1e-5, 5e-4)


@pytest.mark.parametrize(
    ("tune", "search"),
    [
        ({}, "rates"),
        ({"trials": 4}, "rates"),
        ({"search": "tpe"}, "tpe"),
        ({"scheduler": "none"}, "tpe"),
        ({"space": {"train.head_lr": {"log_uniform": [1e-5, 1e-4]}}}, "rates"),
        ({"space": {"train.head_lr": {"uniform": [1e-5, 1e-4]}}}, "tpe"),
    ],
)
def test_rates_is_the_search_of_a_job_that_searches_only_rates_and_names_no_method(unstated, tune, search):
    job = make_run(unstated.replace({"tune": tune}), "tune").job
    assert job.tune.search == search
    assert (job.train.head_lr == 1e-4) == ("space" in tune), "a chosen rate stays within the space"


def test_a_cool_down_scores_a_copy_and_leaves_the_run_as_it_was(unstated):
    job = unstated.replace({"train.encoder_lr": 1e-3})
    run, straight = make_run(job), make_run(job.replace({"name": "straight"}))
    [plain] = Trainer(straight, ALONE, print).fit_in_stages(local_loader(straight, ALONE), [6])
    # The second time, as after a kill, it starts from the checkpoint of that very step.
    cooled = [list(Trainer(run, ALONE, print).fit_in_stages(local_loader(run, ALONE), [6], 2)) for _ in range(2)]
    assert cooled[0] == cooled[1]
    assert cooled[0][0]["loss"] != plain["loss"]
    assert curve(run.folder, "step") == list(range(1, 7))
    fit(run)
    assert curve(run.folder) == curve(straight.folder)


@pytest.mark.parametrize(
    ("steps", "warmup", "rungs"), [(200, 0.1, [20, 60]), (200, 0.5, [100]), (3, 0.1, [1]), (2, 0.1, [])]
)
def test_rungs_leave_room_for_the_warm_up_and_the_cool_down(steps, warmup, rungs):
    job = job_with({"tune.search": "rates", "train.warmup": warmup})
    assert list(rung_steps(job, steps, rung_shares(job, steps))) == rungs


def bowl(values):
    """Best at 3e-4 and 1e-2, with a cliff above."""
    if values["train.encoder_lr"] > 2e-3:
        return None
    return 1 - sum(math.log10(values[key] / best) ** 2 for key, best in zip(RATES, (3e-4, 1e-2), strict=True)) / 10


def swept(folder, values, at_a_time=1, killed_every=None):
    """Live trials report in a random order."""
    job, random = job_with({"tune.search": "rates", **values}), Random(at_a_time)
    sweep, live, reports = Sweep(job, RunFolder(folder), STEPS, print), [], 0
    while True:
        while len(live) < at_a_time and (trial := sweep.next_trial()):
            live.append((trial, [*sweep.rungs_ahead(trial), 1.0][0]))
        if not live:
            return sweep
        trial, share = live.pop(random.randrange(len(live)))
        if (score := bowl(trial.values)) is not None:
            point = judge(job, {"accuracy": score, "loss": 2 - score}, "accuracy", step_at(share, STEPS), share)
            point.cooling = cooling_steps(job, STEPS, share) if share < 1 else 0
            assert not sweep.reached(trial.number, point, Progress(step=STEPS) if share == 1 else None)
        if killed_every and score is not None and (reports := reports + 1) % killed_every == 0:
            sweep, live = Sweep(job, RunFolder(folder), STEPS, print), []
        else:
            sweep.ended(trial.number, error=None if score is not None else "diverged")


@pytest.mark.parametrize("start", [(3e-4, 1e-2), (1e-5, 3e-4), (1e-2, 0.3), (1e-5, 0.3), (0.1, 1e-2)])
def test_the_search_finds_the_best_rates_from_far_away(tmp_path, start):
    sweep = swept(tmp_path, dict(zip(RATES, start, strict=True)))
    assert tuple(sweep.state.trials[0].values.values()) == start
    assert tuple(sweep.winner().values.values()) == (3e-4, 1e-2)
    assert "running" not in {trial.status for trial in sweep.state.trials}


def test_the_search_gives_up_where_lower_rates_do_not_help(tmp_path):
    sweep = swept(tmp_path, {"train.encoder_lr": 1e4, "train.head_lr": 1e-2})
    assert [trial.status for trial in sweep.state.trials] == ["failed"] * 10


@pytest.mark.parametrize(("at_a_time", "killed_every"), [(2, None), (9, None), (1, 1), (3, 2), (4, 5)])
def test_the_sweep_is_the_same_at_any_concurrency_and_after_kills(tmp_path, at_a_time, killed_every):
    start = {"train.encoder_lr": 3e-5, "train.head_lr": 0.1}
    alone, other = swept(tmp_path / "a", start), swept(tmp_path / "b", start, at_a_time, killed_every)
    assert other.state.trials == alone.state.trials


def test_a_given_space_is_never_left_and_its_corners_are_tried(tmp_path):
    space = {"train.encoder_lr": {"log_uniform": [5e-6, 2e-4]}, "train.head_lr": {"log_uniform": [2e-5, 5e-3]}}
    sweep = swept(tmp_path, {"tune.space": space})
    tried = [tuple(trial.values.values()) for trial in sweep.state.trials]
    assert tried[0] == (1e-5, 5e-4)
    assert set(tried) >= {(5e-6, 2e-5), (5e-6, 5e-3), (2e-4, 2e-5), (2e-4, 5e-3)}
    assert all(5e-6 <= encoder <= 2e-4 and 2e-5 <= head <= 5e-3 for encoder, head in tried)
    result = sweep.conclude()
    assert result["at_edge"] == list(RATES)
    assert ["tune.space" in warning for warning in edge_warnings(result)] == [True, True]
    assert not list(edge_warnings(result | {"best": result["best"] | {"score": 1.0}}))


def test_a_budget_of_trials_is_kept_and_can_be_raised(tmp_path):
    start = {"train.encoder_lr": 1e-4, "train.head_lr": 3e-3}
    assert len(swept(tmp_path, start | {"tune.trials": 4}).state.trials) == 4
    assert tuple(swept(tmp_path, start).winner().values.values()) == (3e-4, 1e-2)


def test_the_summary_says_what_was_gained_at_what_cost(tmp_path):
    sweep = swept(tmp_path, {"train.encoder_lr": 1e-3, "train.head_lr": 1e-2})
    result = sweep.conclude() | {"metric": "accuracy"}
    trained = sum(
        trial.curve[-1].step + sum(each.cooling for each in trial.curve) for trial in sweep.state.trials if trial.curve
    )
    assert result["cost_in_runs"] == trained / STEPS
    lines = list(sweep_findings(result))
    assert re.match(r"Trial 1 \(the starting values, train.encoder_lr=0.001\) .* with accuracy 0.9727", lines[2])
    assert sum("train.encoder_lr=0.001" in line for line in lines) == 1
    assert lines[-1].startswith("Early scores are noisy")
    tied = result["gain"] | {"step": STEPS, "other": result["gain"]["winner"]}
    assert "at a tie" not in lines[2]
    assert "at a tie, the lower validation loss wins" in list(sweep_findings(result | {"gain": tied}))[2]
    assert [each["values"] for each in result["neighbours"]] == [
        {"train.encoder_lr": 1e-4},
        {"train.encoder_lr": 1e-3},
        {"train.head_lr": 3e-3},
        {"train.head_lr": 3e-2},
    ]
    assert yaml.safe_load((tmp_path / "best.yaml").read_text()) == {
        "name": "run-best",
        "data": {"train": ["a"], "validation": ["b"]},
        "train": {
            "epochs": 3,
            "encoder_lr": 3e-4,
            "head_lr": 1e-2,
            "eval_every": "epoch",
            "save_every": "epoch",
            "reuse_masks": True,
        },
        "tune": {"search": "rates"},
    }


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"tune.space.train.batch_size": {"choice": [4, 8]}}, "only log_uniform ranges of the two rates"),
        ({"train.head_lr": 1e-2, "tune.space.train.head_lr": {"log_uniform": [1e-5, 1e-3]}}, "outside its range"),
        ({"tune.scheduler": "pbt"}, "leave scheduler out"),
    ],
)
def test_what_the_search_cannot_do_is_refused(values, message):
    with pytest.raises(UserError, match=message):
        check_sweep(job_with({"tune.search": "rates", **values}))


@pytest.mark.parametrize("shift", [0, -3, 3], ids=["default", "30 times lower", "30 times higher"])
@pytest.mark.parametrize("name", SETTINGS)
def test_the_search_ends_near_the_best_cell_of_a_stored_table(name, shift):
    encoder, head = default = SETTINGS[name].default
    assert replay(Table(name, 0), {"search": "rates"}, (encoder + shift, head + shift), default).regret <= 1.5


def test_the_search_leaves_rates_at_which_nothing_is_learnt_though_the_defaults_lie_there():
    too_high = (-4, -2)
    assert replay(Table("restaurant-tiny", 0), {"search": "rates"}, too_high, too_high).regret <= 1.5


def test_a_sweep_keeps_the_default_rates_that_it_began_with(tmp_path):
    job, folder = job_with({"tune.search": "rates"}), RunFolder(tmp_path)
    Sweep(job, folder, STEPS, print, Rates(1e-3, 5e-2)).next_trial()
    resumed = Sweep(job, folder, STEPS, print, Rates(1e-4, 5e-3))
    assert [tuple(resumed.next_trial().values.values()) for _ in range(2)] == [(1e-5, 5e-4), (1e-3, 5e-2)]
