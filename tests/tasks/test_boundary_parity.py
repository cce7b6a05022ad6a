"""raytrain's boundary model against gliner2's own, which is given one row at a time."""

from collections import Counter
from random import Random

import pytest
import torch
from gliner2 import AutoExtractor, Schema

from raytrain.models import kernels
from raytrain.models.kernels import configure_dropout
from raytrain.tasks.extraction.boundary import mentions
from raytrain.tasks.extraction.boundary.settings import PUBLISHED
from raytrain.tasks.extraction.portable import portable_schema
from raytrain.tasks.registry import create_task
from raytrain.tasks.spans.rows import Question
from tests.rigs.samples import KINDS, MIXED, approximately, make_job

AS_GLINER2 = {
    "model.dropout": 0.0,
    "extraction.architecture": "boundary",
    "extraction.like_gliner2": True,
    "extraction.unlisted": "unknown",
    "extraction.augment.enabled": False,
}
# Random heads give few spans the published chance of 0.2, and a text of the samples has fewer spans than the caps.
TIGHT = {"pool_boundary_top_k": 7, "pool_size": 14, "min_pool_per_query": 2, "boundary_attention_window": 3}
TIGHT |= {"relation_pair_cap": 9, "relation_heads_per_type": 5, "relation_tails_per_type": 4}
SETTINGS = {
    "published": PUBLISHED,
    "tight": PUBLISHED | TIGHT,
    "attending": {"candidate_pool": "shared", "enable_span_content": True},
    "a pool for each query": {"enable_records": False},
    "summed": PUBLISHED | {"loss_reduction": "sum", "enable_records": False, "boundary_negative_weight": 0.3},
    "focal": PUBLISHED
    | {"loss_reduction": "per_query", "boundary_marginal_loss": "asymmetric_focal", "use_inside_evidence": False}
    | {"hard_negative_keep_all_when_absent": True, "adaptive_threshold": True, "overlap_policy": "longest"}
    | {"pair_temperature": 0.8, "relation_temperature": 1.5, "classification_temperature": 2.0},
}
PREDICTED = [KINDS["classifications"][1], KINDS["structures"][2], *KINDS["together"]]
DONE, STEPS = 1000, 10_000
CONSISTENCY, OVERLAP = 0.5, 0.95


def in_mode(records, mode):
    metadata = {name: {"mode": mode} for name in ("item", "drink")}
    return [each | {"output": each["output"] | {"record_metadata": metadata}} for each in records] if mode else records


def opened(folder, name, records, values):
    task = create_task(make_job(folder, name, values))
    rows = list(map(task.parse, records))
    labels = task.merge_labels([task.gather_labels(rows)])
    return task, rows, labels, task.build_model(labels)


def weights_of(head):
    return {
        "inside": 0.5,
        "soft_iou": head.soft_iou_aux_weight * OVERLAP,
        "rerank_listwise": head.rerank_listwise_weight,
        "proposal": head.proposal_loss_weight,
        "consistency": head.consistency_loss_weight * CONSISTENCY,
        "abstention": head.abstention_loss_weight,
        "count": head.count_loss_weight,
    }


def assert_same_terms_and_gradients(folder, name, records, monkeypatch):
    task, rows, labels, model = opened(folder, name, records, AS_GLINER2)
    model.train().begin_step(DONE + 1, STEPS)
    collator = task.collator(labels, training=True)
    scores = model(collator.collate(rows, [Random(each.text) for each in rows]).inputs, predict=True)
    scores.loss.backward()

    reference = AutoExtractor.from_pretrained(name).train()
    configure_dropout(reference, 0.0)
    reference.boundary_head.set_consistency_scale(CONSISTENCY)
    reference.boundary_head.set_soft_iou_scale(OVERLAP)
    metadata = {known["name"]: known["record"] for known in labels["questions"] if "record" in known}
    weights, expected = weights_of(reference.boundary_settings), Counter()
    for record, row in zip(records, rows, strict=True):
        draws = collator.collate([row], [Random(row.text)]).inputs.gold.query_draws
        monkeypatch.setattr(torch, "rand", lambda *_, draws=draws, **__: draws)
        pair = record["input"], record["output"] | {"record_metadata": metadata}
        output = reference(
            reference.processor.collate_fn_inference([pair], architecture="boundary", build_targets=True)
        )
        output.total_loss.backward()
        for term, value in (output.losses | {"total_loss": output.total_loss}).items():
            expected[term.removesuffix("_loss")] += weights.get(term.removesuffix("_loss"), 1) * value.item()

    found = {term: each.item() for term, each in (scores.terms | {"total": scores.loss}).items() if each}
    assert found == pytest.approx({term: each for term, each in expected.items() if each}, rel=1e-4)
    ours, theirs = (
        {name: torch.zeros_like(value) if value.grad is None else value.grad for name, value in each.named_parameters()}
        for each in (model, reference)
    )
    assert ours.keys() == theirs.keys()
    rounding = 1e-6 * torch.nn.utils.get_total_norm(theirs.values())
    for name, gradient in theirs.items():
        assert (ours[name] - gradient).norm() <= 1e-3 * gradient.norm() + rounding, name
    return found


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_with_the_published_settings(tmp_path, boundary, monkeypatch, kind):
    assert_same_terms_and_gradients(tmp_path, boundary("deberta-v2"), KINDS[kind], monkeypatch)


@pytest.mark.parametrize("settings", SETTINGS)
def test_each_setting(tmp_path, boundary, monkeypatch, settings):
    terms = assert_same_terms_and_gradients(tmp_path, boundary(head=SETTINGS[settings]), MIXED, monkeypatch)
    assert {"pair", "soft_iou", "consistency", "relation", "classification"} <= terms.keys()


@pytest.mark.parametrize("mode", ["latent", "anchorless"])
def test_each_mode_of_records(tmp_path, boundary, monkeypatch, mode):
    terms = assert_same_terms_and_gradients(tmp_path, boundary(), in_mode(KINDS["structures"][:3], mode), monkeypatch)
    assert {"record_object", "record_field"} <= terms.keys()


def test_the_kernels_used_on_a_gpu(tmp_path, boundary, monkeypatch):
    for module in (kernels, mentions):
        monkeypatch.setattr(module, "runs_eagerly_on_cpu", lambda _: False)
    assert_same_terms_and_gradients(tmp_path, boundary(), MIXED, monkeypatch)


@pytest.mark.parametrize(
    ("settings", "mode"),
    [*((each, None) for each in SETTINGS), ("published", "latent"), ("published", "anchorless"), ("own", "latent")],
)
def test_predictions(tmp_path, boundary, settings, mode):
    name, records = boundary(head=SETTINGS.get(settings, {})), in_mode(PREDICTED, mode)
    values = {"extraction.architecture": "boundary", "model.threshold": 0.45}
    task, rows, labels, model = opened(tmp_path, name, records, values)
    with torch.no_grad():
        _, predicted = task.evaluate(model.eval(), task.collator(labels, training=False).collate(rows))

    reference, expected = AutoExtractor.from_pretrained(name), []
    corpus_schema = portable_schema([Question(**known) for known in labels["questions"]])
    multi_label = {known["task"]: known["multi_label"] for known in corpus_schema.pop("classifications")}
    for record in records:
        schema = Schema.from_dict(corpus_schema)
        for given in record["output"].get("classifications", []):
            if described := given.get("label_descriptions"):
                given = given | {"label_descriptions": {each: described.get(each, each) for each in given["labels"]}}
            schema.classification(**given | {"multi_label": multi_label[given["task"]], "cls_threshold": 0.45})
        found = reference.extract(record["input"], schema, 0.45, include_confidence=True, include_spans=True)
        expected.append({name: [] for name in corpus_schema["structures"]} | found)
    assert [each.prediction for each in predicted] == approximately(expected)
    assert str(expected).count("'start'") > 15, "or the comparison would be of empty answers"
    assert "'head'" in str(expected)
