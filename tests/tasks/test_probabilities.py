"""A classifier that learns from a teacher's probabilities."""

import pytest
import torch
from torch.nn import functional

import raytrain
from raytrain import UserError
from raytrain.training.model_setup import build_model
from tests.rigs.ranks import finished, make_run
from tests.rigs.samples import guessed
from tests.rigs.sequences import TEXTS, job_for


@pytest.mark.parametrize("kind", ["single", "multi"])
def test_what_predict_writes_is_learnt_with_the_teachers_classes(tmp_path, encoder, kind):
    teacher = finished(job_for(kind, tmp_path / "teacher", encoder()))
    rows = raytrain.predict(teacher.path, [{"text": text} for text in TEXTS])
    run = make_run(job_for(kind, tmp_path, encoder(), {"data.validation": 0.2}, train=rows))
    assert (run.labels["classes"], run.labels["multi_label"]) == (["a", "b", "c"], kind == "multi")
    found = run.corpus.summary()
    assert not found["train"]["unread_fields"]
    assert [*found["validation"]["remarks"].values()] == [found["validation"]["rows"]]
    batch = run.task.collator(run.labels, training=False).collate([run.task.parse(row) for row in rows])
    loss, logits = build_model(run.task, run.labels).eval()(batch.inputs, predict=True)
    expected = functional.cross_entropy if kind == "single" else functional.binary_cross_entropy_with_logits
    wanted = torch.tensor([list(row["scores"].values()) for row in rows])
    assert loss.item() / len(rows) == pytest.approx(expected(logits, wanted).item(), rel=1e-5)
    assert finished(run.job).read_result()["validation"]["rows"] == found["validation"]["rows"]
    assert guessed(tmp_path, rows).task == "classification"


def test_a_rows_own_label_outranks_the_teachers_and_a_bad_probability_is_named(tmp_path, encoder):
    taught = {"text": "tea", "prediction": "a", "scores": {"a": 0.7, "b": 0.2, "c": 0.1}}
    run = make_run(job_for("single", tmp_path, encoder(), train=[taught, taught | {"label": "b"}]))
    rows = [run.task.parse(row) for row in (taught, taught | {"label": "b"})]
    assert run.task.targets(rows, run.labels)[0].flatten().tolist() == pytest.approx([0.7, 0.2, 0.1, 0, 1, 0])
    with pytest.raises(UserError, match=r"train\.jsonl:1: .* a probability from 0 to 1"):
        make_run(job_for("single", tmp_path, encoder(), train=[{"text": "tea", "label": {"a": 70, "b": 30}}]))
