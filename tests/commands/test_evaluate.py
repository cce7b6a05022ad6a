import json
import re

import numpy as np
import pytest

import raytrain
from raytrain import UserError
from raytrain.results import label_rows
from raytrain.tasks import Counts, Outcome
from raytrain.training.tally import Sample, intervals
from tests.rigs.ranks import fit_and_finish, make_run
from tests.rigs.samples import MIXED, SHORT, approximately, command, make_job, write_jsonl
from tests.rigs.sequences import ROWS, job_for


def trained(job):
    run = make_run(job)
    run.folder.begin("train", run.job, run.digests)
    return run.folder.path, fit_and_finish(run)


def test_the_interval_of_a_share_is_the_binomial_one():
    sample = Sample(Outcome("", "", Counts([("right" if row % 5 else "wrong",)])) for row in range(400))
    found = intervals(sample, lambda tally: {"accuracy": tally.counts["right",] / tally.counts.total()})
    reach = 1.96 * np.sqrt(0.8 * 0.2 / 400)
    assert found["accuracy"] == pytest.approx([0.8 - reach, 0.8 + reach], abs=0.005)


def test_an_interval_without_width_is_not_printed(tmp_path, encoder):
    rows = [{"text": "The same.", "label": label} for label in "aab"]
    job = make_job(tmp_path, encoder(), SHORT | {"task": "classification", "train.max_steps": 1}, train=rows)
    run, _ = trained(job)
    one_label, both = (write_jsonl(tmp_path / f"{count}.jsonl", rows[:count] * 5) for count in (2, 3))
    assert re.search(r"Scored on 10 rows\naccuracy [01].0000\n", command("evaluate", run, one_label).stdout)
    assert re.search(r"accuracy \S+ \(95% interval", command("evaluate", run, both).stdout)


@pytest.mark.slow(but="multi")
@pytest.mark.parametrize("kind", ["extraction", "multi"])
def test_the_scores_are_trainings_and_the_threshold_is_chosen_on_validation(tmp_path, checkpoint, encoder, kind):
    rows = ROWS.get(kind, MIXED)
    splits = {"train": rows, "validation": rows[:6], "test": rows[6:]}
    values = SHORT | {"train.max_steps": 2}
    job = (
        job_for(kind, tmp_path, encoder(), **splits)
        if kind in ROWS
        else make_job(tmp_path, checkpoint(), values, **splits)
    )
    run, result = trained(job)
    scores, metric = raytrain.evaluate(run, job.data.test), result["metric"]
    low, high = scores["intervals"][metric]
    assert low <= scores[metric] <= high
    assert low < high
    assert all(row.pop("f1_interval")[1] >= row["f1"] for row in label_rows(scores).values())
    assert {name: scores[name] for name in result["test"]} == approximately(result["test"])

    chosen, curve = scores["threshold"], dict(scores["threshold"]["validation"])
    assert chosen["chosen_on"] == job.data.validation
    assert curve[0.5] == result["validation"][metric]
    assert curve[chosen["best"]] == max(curve.values()) > min(curve.values())
    again = raytrain.evaluate(run / "model", job.data.test, overrides={"model.threshold": chosen["best"]})
    assert (again[metric], again["threshold"]) == (chosen["scores"][metric], None)
    assert "The best threshold on" in command("evaluate", run, job.data.test[0]).stdout


def test_bad_unseen_and_missing_labels_are_told(tmp_path, encoder):
    run, _ = trained(job_for("single", tmp_path, encoder()))
    data = write_jsonl(tmp_path / "rows.jsonl", [*ROWS["single"], {"text": "a", "label": "new"}, {"label": "a"}])
    assert "rows.jsonl:17: the field 'text' is missing" in command("evaluate", run, data).stderr
    scores = json.loads(command("evaluate", run, data, "data.on_error=skip", "--json").stdout)
    assert (scores["rows"], scores["data"]["rejected"], scores["data"]["lost_labels"]) == (
        16,
        1,
        {"unseen in training": 1},
    )
    with pytest.raises(UserError, match="no row has a label"):
        raytrain.evaluate(run, [{"text": "a"}])
    with pytest.raises(UserError, match="has none"):
        raytrain.evaluate(run, ROWS["single"], validation=ROWS["single"])


def test_slices_have_the_scores_of_their_own_rows_and_a_low_score_fails_the_command(tmp_path, encoder):
    run, _ = trained(job_for("single", tmp_path, encoder()))
    rows = [row | {"shop": ["north", "south", None][place % 4 % 3]} for place, row in enumerate(ROWS["single"])]
    result = raytrain.evaluate(run, file := write_jsonl(tmp_path / "shops.jsonl", rows), by="shop")
    assert [each["value"] for each in result["slices"]] == ["north", None, "south"]
    for each in result["slices"]:
        alone = raytrain.evaluate(run, [row for row in rows if row["shop"] == each["value"]])
        assert [each["scores"][name] for name in ("rows", "macro_f1")] == [alone["rows"], alone["macro_f1"]]

    passed = command("evaluate", run, file, "--by", "shop", "--fail-under", result["accuracy"])
    assert (passed.exit_code, bool(re.search(r"\(none\) +4 ", passed.stdout))) == (0, True)
    failed = command("evaluate", run, file, "--fail-under", 0, "--fail-under", "macro_f1=1.5")
    assert (failed.exit_code, "Failed: macro_f1 is" in failed.stdout) == (3, True)
    for option, message in [
        ("--by=shops", "'shop'"),
        ("--fail-under=loss=1", "no score"),
        ("--fail-under=nan", "a number"),
    ]:
        refused = command("evaluate", run, file, option)
        assert (refused.exit_code, message in refused.stderr) == (2, True)
