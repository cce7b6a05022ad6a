"""What a run settles for itself beside its rates: the threshold and its length. And what it says of a poor result."""

import re
import shlex
from contextlib import chdir
from random import Random

import pytest

import raytrain
from raytrain import Job
from raytrain.commands.choices import prepared_run
from raytrain.reporting.learning import learning_warnings
from raytrain.reporting.summary import summarise
from raytrain.storage.checkpoints import Checkpoints
from raytrain.storage.files import read_json, read_json_lines, write_json_lines
from raytrain.storage.run_folder import RunFolder
from raytrain.tasks.registry import create_task
from tests.rigs.ranks import begun, finished, fit, fit_and_finish, make_run, on_ranks
from tests.rigs.samples import MIXED, SHORT, approximately, command, example_rows, make_job
from tests.rigs.sequences import ROWS

_RANDOM = Random(0)
# Each label is rare, and nothing in the text tells it, so no score comes near 0.5.
RARE = [
    {"text": each["input"], "label": [name for name in "abc" if _RANDOM.random() < 0.25]}
    for each in example_rows("train", 120)
]


def rare_labels(folder, encoder, values=None, validation=RARE[:60]):
    values = SHORT | {"task": "classification", "train.max_steps": 4, "train.eval_every": 2} | (values or {})
    values |= {"train.head_lr": 5e-4}  # The scores stay near the labels' shares.
    return make_job(folder, encoder(), values, train=RARE, validation=validation, test=RARE[60:])


def test_the_fitted_threshold_goes_wherever_the_model_does(tmp_path, encoder):
    folder = finished(job := rare_labels(tmp_path, encoder))
    result = read_json(folder.result)
    fitted = result["fitted_threshold"]
    assert fitted < 0.4
    assert result["test"]["macro_f1"] > 0.2
    at_half = raytrain.evaluate(folder.path, job.data.test, overrides={"model.threshold": 0.5})
    assert at_half["macro_f1"] == 0
    for split in ("validation", "test"):
        scores = raytrain.evaluate(folder.model, getattr(job.data, split))
        assert [scores["macro_f1"], scores["loss"]] == approximately([result[split]["macro_f1"], result[split]["loss"]])

    for model in (folder.model, Checkpoints(folder).path(result["model_step"])):
        [row] = raytrain.predict(model, [{"text": "Your text."}])
        assert row["prediction"] == [name for name, score in row["scores"].items() if score > fitted] != []
    names = {}
    with chdir(folder.model):
        exec(re.search(r"```python\n(.*?)```", (folder.model / "README.md").read_text(), re.DOTALL)[1], names)
    assert sorted(each["label"] for each in names["prediction"]) == row["prediction"]


@pytest.mark.parametrize(("values", "rows"), [({"model.threshold": 0.5}, 60), ({}, 20), ({"train.eval_rows": 20}, 60)])
def test_none_is_fitted_if_the_job_states_one_or_validation_is_small(tmp_path, encoder, values, rows):
    result = fit_and_finish(make_run(rare_labels(tmp_path, encoder, values, RARE[:rows])))
    assert "fitted_threshold" not in result
    assert result["test"]["macro_f1"] == result["validation"]["macro_f1"] == 0


@pytest.mark.slow
def test_extraction_fits_one_threshold_on_any_number_of_workers(tmp_path, checkpoint):
    rows = example_rows("validation", 51)
    values = SHORT | {"train.max_steps": 1, "model.dropout": 0.0, "train.eval_at_start": False}
    job = make_job(tmp_path, checkpoint(), values, train=rows, validation=rows, test=rows)
    alone = fit_and_finish(make_run(job))
    shared, _ = on_ranks(fit_and_finish, make_run(job.replace({"name": "shared", "scaling.strategy": "fsdp"})))
    assert shared["fitted_threshold"] == alone["fitted_threshold"]
    assert shared["validation"] == approximately(alone["test"])
    card = (tmp_path / "runs/run/model/README.md").read_text()
    assert f"threshold={alone['fitted_threshold']}," in card


def test_a_run_that_began_with_a_threshold_and_a_length_keeps_them(tmp_path, encoder):
    job = make_job(tmp_path, encoder(), {"task": "classification", "train.batch_size": 60}, train=RARE)
    fit(begun(job.replace({"model.threshold": 0.5, "train.epochs": 3, "train.eval_every": "epoch"})))
    run = make_run(job)
    assert "model.threshold" not in run.task.stated.auto_keys()
    assert run.steps == 6
    assert run.folder.changes("train", run.job, run.digests) == {}


def test_a_small_data_set_gets_more_epochs_only_for_a_fresh_head(tmp_path, encoder, checkpoint, llama):
    def length(model, rows, values=None):
        job = make_job(tmp_path, model, {"train.batch_size": 4} | (values or {}), train=rows)
        train = make_run(job).job.train
        return train.epochs, train.eval_every, train.save_every

    usual, rows = (3, "epoch", "epoch"), example_rows("train", 40)
    assert length(encoder(), rows) == length(encoder(), rows, {"task": "token_classification"}) == (30, 30, 30)
    assert length(encoder(), rows, {"train.eval_every": 7}) == (30, 7, 30)
    assert length(encoder(), ROWS["single"][:4], {"task": "classification"}) == (75, 8, 8)
    assert length(encoder(), example_rows("train", 400)) == usual
    assert length(encoder(), rows, {"train.epochs": 3}) == length(encoder(), rows, {"train.max_steps": 5}) == usual
    assert length(checkpoint(), MIXED) == length(llama, [{"text": "a b"}], {"task": "causal_lm"}) == usual


@pytest.mark.parametrize(
    ("metric", "curve", "said"),
    [
        ("accuracy", [0.2, 0.8, 0.9], "still improving at the end (0.8000 -> 0.9000)"),
        ("loss", [3.0, 2.0, 1.0], "still improving at the end (2.0000 -> 1.0000)"),
        ("accuracy", [0.2, 0.895, 0.9], None),
        ("accuracy", [0.2, 0.9], None),
        ("accuracy", [0.2, 0.8, 1.0], None),
        ("accuracy", [0.2, 0.6, 0.71], "a guess would score about 0.70"),
        ("entity_f1", [0.0, 0.0, 0.01], "a guess would score about 0.00"),
    ],
)
def test_a_run_that_has_learnt_too_little_says_so(tmp_path, metric, curve, said):
    folder, steps = RunFolder(tmp_path / "my run"), 10 * (len(curve) - 1)
    write_json_lines(folder.metrics, ({"step": 10 * at, "validation": {metric: each}} for at, each in enumerate(curve)))
    data = {"validation": {"rows": 10, "label_counts": {"a": 7, "b": 3}}}
    result = {"metric": metric, "validation": {metric: curve[-1]}, "steps": steps, "model_step": steps, "data": data}
    warnings = list(learning_warnings(result | {"baseline": {metric: curve[0]}}, folder))
    assert [said in each for each in warnings] == [True] * bool(said)
    for warning in warnings:
        assert shlex.split(warning.partition("To train longer: ")[2])[2] == str(folder.job)


@pytest.mark.parametrize(
    ("scores", "warns"),
    [({"accuracy": 1.0, "mcc": 1.0}, False), ({"accuracy": 0.96, "mcc": 0.6}, False), ({"accuracy": 0.97}, True)],
    ids=["perfect", "finds the rare class", "only the common class"],
)
def test_a_score_on_unbalanced_classes_is_a_guess_only_if_it_tells_none_apart(tmp_path, scores, warns):
    data = {"validation": {"rows": 100, "label_counts": {"a": 97, "b": 3}}}
    result = {"metric": "accuracy", "validation": scores, "baseline": None, "steps": 9, "model_step": 9, "data": data}
    assert ["a guess" in each for each in learning_warnings(result, RunFolder(tmp_path))] == [True] * warns


def test_a_model_that_training_made_worse_is_not_called_best(tmp_path, encoder):
    rows, values = ROWS["single"], {"task": "classification", "train.encoder_lr": 3e-3, "train.head_lr": 1e-2}
    values |= {"train.max_steps": 30, "train.eval_every": 30}
    first = finished(make_job(tmp_path / "first", encoder(), values, train=rows, validation=rows))
    wrong = [each | {"label": "bca"["abc".index(each["label"])]} for each in rows]
    second = finished(make_job(tmp_path / "second", str(first.path), values, train=wrong, validation=rows))
    good, bad = ("\n".join(summarise(read_json(each.result), each)) for each in (first, second))
    assert "Model (best checkpoint" in good
    assert "worse" not in good
    assert f"accuracy was {read_json(first.result)['validation']['accuracy']:.4f} before it" in bad
    assert "Model (worse than the starting model" in bad


def test_only_rows_with_a_label_are_counted_as_tested(tmp_path, encoder):
    rows, values = ROWS["single"], {"task": "classification", "train.max_steps": 1}
    folder = finished(make_job(tmp_path, encoder(), values, train=rows, test=[*rows[:4], {"text": "No label"}]))
    assert any(line.startswith("Test (4 rows): accuracy") for line in summarise(read_json(folder.result), folder))
    assert len(read_json_lines(folder.predictions)) == 5


def test_a_threshold_is_not_ignored_in_silence(tmp_path, encoder):
    for kind, task in (("multi", "classification"), ("single", "classification"), ("regression", "regression")):
        values = {"task": task, "train.max_steps": 1, "model.threshold": 0.9}
        job, said = make_job(tmp_path / kind, encoder(), values, train=ROWS[kind]), []
        prepared_run(create_task(job), RunFolder.of(job), say=said.append)
        assert ["model.threshold has no effect" in each for each in said] == [True] * (kind == "regression")
    refused = command("predict", finished(job).path, "--text", "a", "model.threshold=0.9")
    assert (refused.exit_code, "model.threshold has no effect" in refused.stderr) == (2, True)


def test_a_multiple_choice_model_that_guesses_says_so(tmp_path, encoder):
    rows = [{"context": "Which?", "choices": ["same"] * size, "label": at} for size in (2, 4) for at in range(size)]
    values = {"task": "multiple_choice", "train.max_steps": 1}
    folder = finished(make_job(tmp_path, encoder(), values, train=rows, validation=rows))
    result = read_json(folder.result)
    assert result["validation"]["chance"] == pytest.approx((2 / 2 + 4 / 4) / 6)
    [warning] = learning_warnings(result, folder)
    assert "a guess would score about 0.33" in warning


def test_the_command_that_it_gives_trains_on(tmp_path, encoder):
    folder = finished(rare_labels(tmp_path, encoder, {"model.threshold": 0.5}))
    [warning] = learning_warnings(read_json(folder.result), folder)
    _, _, file, *overrides = shlex.split(warning.partition("To train longer: ")[2])
    assert finished(Job.load(file, overrides)) == folder
    assert [line["step"] for line in read_json_lines(folder.metrics) if "loss" in line] == list(range(1, 9))
