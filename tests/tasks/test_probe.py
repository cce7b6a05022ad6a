"""A single-label classifier's start from the frozen encoder, its calibration, and its answer `unsure`."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer, pipeline

import raytrain
from raytrain.tasks import Counts
from raytrain.tasks.sequence.calibration import calibration_scores, count_confidence, count_losses
from raytrain.training.batches import SplitCollator
from raytrain.training.model_setup import build_model
from raytrain.training.probe import fitted_head
from tests.rigs.models import FAMILIES
from tests.rigs.ranks import ALONE, finished, make_run
from tests.rigs.samples import EXAMPLE, read_jsonl
from tests.rigs.sequences import job_for

TOPICS = {split: read_jsonl(EXAMPLE / f"topics/{split}.jsonl")[:160] for split in ("train", "validation", "test")}


@pytest.mark.parametrize("family", [family for family in FAMILIES if family != "mpnet"])
def test_the_fitted_head_knows_its_rows_and_transformers_computes_the_same_from_the_export(tmp_path, encoder, family):
    rows = [row | {"text_pair": "Thanks."} for row in TOPICS["train"][:80]]
    run = make_run(job_for("single", tmp_path, encoder(family), train=rows))
    model = build_model(run.task, run.labels).eval()
    model.load_state_dict(fitted_head(run, ALONE), strict=False)
    batch = run.task.collator(run.labels, training=False).collate([*map(run.task.parse, rows)])
    _, logits = model(batch.inputs, predict=True)
    assert (logits.argmax(1) == batch.inputs.targets).float().mean() > 0.5

    run.task.export(model.state_dict(), run.labels, run.folder.model)
    theirs, missing = AutoModelForSequenceClassification.from_pretrained(run.folder.model, output_loading_info=True)
    assert not any(missing.values())
    texts = [[row[name] for row in rows] for name in ("text", "text_pair")]
    encoded = AutoTokenizer.from_pretrained(run.folder.model)(*texts, padding=True, return_tensors="pt")
    if getattr(theirs.config, "type_vocab_size", 0) < 2:
        del encoded["token_type_ids"]
    torch.testing.assert_close(theirs(**encoded).logits, logits, atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize(
    "values", [{"classification.probe_first": False}, {"train.lora": {"rank": 2, "export": "adapter"}}]
)
def test_without_the_probe_the_export_has_the_starting_models_layers(tmp_path, encoder, values):
    folder = finished(job_for("single", tmp_path, encoder(), values))
    assert AutoConfig.from_pretrained(folder.model).num_hidden_layers == 2


def test_a_labels_name_is_trained_on_about_once_an_epoch(tmp_path, encoder):
    rows = [{"text": f"Text {row}.", "label": ["lost_card", "LABEL_1"][row % 2]} for row in range(10)]
    run = make_run(job_for("single", tmp_path, encoder(), {"train.batch_size": 10}, train=rows))
    collator = SplitCollator(run, "train", ALONE)
    batches = [batch for step in range(1, 101) for batch in collator.collate_step(step)]
    assert 70 < sum(batch.loss_units - batch.rows for batch in batches) < 130
    [[name]] = run.task.extra_rows(run.labels)
    assert (name.shown, name.label) == ("lost card", "lost_card")


@pytest.mark.parametrize("truth", [0.5, 1, 2])
def test_the_temperature_that_gave_the_labels_is_found(truth):
    torch.manual_seed(0)
    logits, counts = 3 * torch.randn(4000, 5), Counts()
    labels = torch.multinomial((logits / truth).softmax(1), 1)[:, 0]
    count_losses(counts, logits, labels)
    for confidence, found, label in zip(*logits.softmax(1).max(1), labels, strict=True):
        count_confidence(counts, float(confidence), is_right=bool(found == label))
    scores = calibration_scores(counts)
    assert scores["confidence"]["best_temperature"] == pytest.approx(truth, rel=0.1)
    assert (scores["calibration_error"] < 0.02) == (truth == 1)
    assert scores["confidence"]["answers"][0] == pytest.approx([0, 1, (logits.argmax(1) == labels).sum().item() / 4000])


def test_the_export_is_calibrated_and_unsure_only_below_a_threshold_that_the_user_sets(tmp_path, encoder):
    folder = finished(job_for("single", tmp_path, encoder(), **TOPICS))
    result, texts = folder.read_result(), [row["text"] for row in TOPICS["test"]]
    raw = raytrain.evaluate(folder.checkpoints / f"step-{result['model_step']:08d}", TOPICS["validation"])
    assert result["fitted_values"] == {"classification.temperature": raw["confidence"]["best_temperature"]}
    assert result["validation"]["loss"] < raw["loss"]
    assert result["validation"]["confidence"]["best_temperature"] == 1
    plain = pipeline("text-classification", str(folder.model))(texts)
    assert [row["prediction"] for row in raytrain.predict(folder.path, TOPICS["test"])] == [
        row["label"] for row in plain
    ]

    least = sum(sorted(row["score"] for row in plain)[39:41]) / 2
    expected = [row["label"] if row["score"] >= least else "unsure" for row in plain]
    asked = raytrain.predict(folder.path, TOPICS["test"], overrides={"model.threshold": least})
    assert [row["prediction"] for row in asked] == expected
    stated = finished(job_for("single", tmp_path, encoder(), {"name": "stated", "model.threshold": least}, **TOPICS))
    assert [row["prediction"] for row in raytrain.predict(stated.model, TOPICS["test"])] == expected
    scores = stated.read_result()["test"]
    assert (scores["answered"], scores["accuracy"]) == (0.5, result["test"]["accuracy"])
