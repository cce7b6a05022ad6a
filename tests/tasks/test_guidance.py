"""`extraction.guided`: who gets it, where the heads start, and its losses."""

import math

import pytest
import torch

from raytrain import Job
from raytrain.storage.files import write_text
from raytrain.tasks.extraction import guidance
from raytrain.tasks.registry import create_task
from raytrain.tasks.spans.rows import Question
from raytrain.training.model_setup import build_model
from tests.rigs.models import FAMILIES
from tests.rigs.ranks import begun, curve, fit, fit_and_finish, make_run
from tests.rigs.samples import KINDS, MIXED, SHORT, make_job, row, write_jsonl

GUIDED = {"extraction.guided": True, "model.dropout": 0.0, "extraction.drop_negative_spans": 0.0}


def built(folder, model, values, records=MIXED):
    task = create_task(make_job(folder, model, values))
    rows = list(map(task.parse, records))
    labels = task.merge_labels([task.gather_labels(rows)])
    return build_model(task, labels), task.collator(labels, training=True), rows


def test_only_new_heads_are_guided_unless_the_job_says(tmp_path, encoder, checkpoint):
    rows = write_jsonl(tmp_path / "rows.jsonl", MIXED)

    def is_guided(model, values=None):
        job = Job(storage=tmp_path / "runs", model={"name": model}, data={"train": rows}).replace(values or {})
        return make_run(job).job.extraction.guided

    assert is_guided(encoder())
    assert not is_guided(encoder(), {"extraction.guided": False})
    assert not is_guided(encoder(), {"extraction.like_gliner2": True})
    assert not is_guided(checkpoint())
    assert is_guided(checkpoint(), {"extraction.guided": True})


def test_a_run_that_was_stored_without_the_key_goes_on_unguided(tmp_path, encoder):
    data = {"train": write_jsonl(tmp_path / "rows.jsonl", MIXED)}
    job = Job(storage=tmp_path / "runs", model={"name": encoder()}, data=data, train={"max_steps": 1})
    fit(run := begun(job.replace({"extraction.guided": False})))
    lines = run.folder.job.read_text().splitlines(keepends=True)
    write_text(run.folder.job, "".join(line for line in lines if line != "  guided: false\n"))
    assert "guided:" not in run.folder.job.read_text()
    resumed = make_run(job)
    assert not resumed.job.extraction.guided
    assert resumed.folder.changes("train", resumed.job, resumed.digests) == {}


@pytest.mark.parametrize(
    ("family", "layer"),
    [*((each, "count_lstm") for each in FAMILIES), ("bert", "count_lstm_moe"), ("bert", "count_lstm_v2")],
)
def test_every_span_starts_unlikely(tmp_path, encoder, family, layer):
    model, collator, rows = built(tmp_path, encoder(family), GUIDED | {"extraction.counting_layer": layer})
    logits = model(collator.collate(rows).inputs, predict=True).span_logits
    assert torch.allclose(logits, torch.tensor(-6.0), atol=1e-4)


@pytest.mark.parametrize("kind", [*KINDS, "mixed"])
def test_a_rows_loss_does_not_depend_on_the_rest_of_its_batch(tmp_path, checkpoint, kind):
    records = KINDS.get(kind, MIXED)
    model, collator, rows = built(tmp_path, checkpoint(), GUIDED, records)
    together = model(collator.collate(rows).inputs).item()
    assert together == pytest.approx(sum(model(collator.collate([one]).inputs).item() for one in rows), rel=1e-5)

    plain, _, _ = built(tmp_path, checkpoint(), GUIDED | {"extraction.guided": False}, records)
    inputs = collator.collate(rows).inputs
    assert model.eval()(inputs).item() == plain(inputs).item() < together


def test_the_losses_of_markers_that_are_all_alike():
    rows = [
        [Question("entity", "entities", ["a", "b"]), Question("relation", "r", ["head", "tail"])],
        [Question("classification", "three", ["x", "y", "z"]), Question("classification", "none", ["x", "y"])],
    ]
    markers, targets = guidance.Markers.of(rows, 8), torch.tensor([1.0, 1, 0, 0, 0])
    loss = guidance.marker_loss(markers, torch.ones(4, 8), torch.zeros(5, 8), targets)
    assert loss.item() == pytest.approx(6 * math.log(4) + 2 * math.log(3 * 2) + 4 * math.log(3))
    assert guidance.choice_loss(markers, torch.zeros(5), targets).item() == pytest.approx(math.log(3))


@pytest.mark.slow
def test_guided_heads_learn_a_classification_and_the_markers_carry_its_answer(tmp_path, encoder):
    """So small an encoder learns the task unguided too, so the test also reads the answer from its markers alone."""
    words, labels = ["red", "green", "blue", "black", "white"], list("abcde")
    rows = [
        row(f"it is {word}", classifications=[{"task": "t", "labels": labels, "true_label": label}])
        for word, label in zip(words, labels, strict=True)
    ]
    values = SHORT | {"train.max_steps": 130, "train.batch_size": 16, "train.encoder_lr": 3e-3, "train.head_lr": 1e-3}
    run = make_run(make_job(tmp_path, encoder(), values, train=rows * 16))
    fit_and_finish(run)

    model, parsed = run.task.build_model(run.labels, run.folder.model).eval(), list(map(run.task.parse, rows))
    _, outcomes = run.task.evaluate(model, batch := run.task.collator(run.labels, training=False).collate(parsed))
    assert not any(outcome.mistake for outcome in outcomes)
    markers = (
        model.encode(batch.inputs.prompts.packed)
        .split(batch.inputs.prompts.output_sizes)[-1]
        .view(len(rows), len(labels), -1)
    )
    codes = guidance.Markers.of([parsed[0].questions], markers.shape[-1]).codes.float()
    nearest = torch.cosine_similarity(markers.mean(1)[:, None], codes, dim=-1).argmax(1)
    assert nearest.tolist() == list(range(len(labels)))


@pytest.mark.parametrize(
    "values",
    [
        {"train.precision": "bf16"},
        {"train.precision": "bf16", "train.half_weights": True},
        {"train.precision": "bf16", "train.lora.rank": 2},
        {"train.precision": "fp16", "train.loss_scale": 1.0},
    ],
    ids=str,
)
def test_the_defaults_of_new_heads_follow_fp32_in_half_precision(tmp_path, encoder, values):
    """As on a GPU. The heads' start has offsets that must cancel, which rounding could spoil."""
    common = SHORT | GUIDED | {"extraction.relation_instances": 3, "train.max_steps": 6}
    common |= {"extraction.max_width": 8, "extraction.structure_instances": 1}
    common |= {"train.encoder_lr": 1e-3, "train.head_lr": 5e-4}  # Or rounding errors grow.
    job = make_job(tmp_path, encoder(), common | values, train=MIXED)
    half = make_run(job)
    full = make_run(job.replace({"name": "full", "train.precision": "fp32", "train.half_weights": False}))
    fit(half)
    fit(full)
    assert curve(half.folder) == pytest.approx(curve(full.folder), rel=0.02)
    assert curve(half.folder) != pytest.approx(curve(full.folder), rel=1e-6)
    assert curve(half.folder, "grad_norm") == pytest.approx(curve(full.folder, "grad_norm"), rel=0.1)
