"""The boundary architecture: who gets it, what it learns, and what gliner2 makes of its export."""

from random import Random

import pytest
import torch
from gliner2 import AutoExtractor, Schema

import raytrain
from raytrain import UserError
from raytrain.storage.files import read_json
from raytrain.tasks.extraction.boundary.loss import Schedule
from raytrain.tasks.extraction.boundary.settings import PUBLISHED
from tests.rigs.ranks import Ranks, curve, fit, fit_and_finish, make_run
from tests.rigs.samples import KINDS, MIXED, SHORT, approximately, make_job, mood, read_jsonl, row, size

NEW_HEADS = {"extraction.architecture": "boundary"}
QUICK = {"train.max_steps": 100, "train.batch_size": 3, "train.encoder_lr": 3e-3, "train.head_lr": 3e-3}
QUICK |= {"model.dropout": 0.0, "extraction.augment.enabled": False}


def every_kind(name, company, feeling, cups):
    return row(
        f"{name} of {company} is {feeling} with {' and '.join(f'a {cup} {kind}' for kind, cup in cups.items())}.",
        entities={"person": [name], "company": [company]},
        relations=[{"works_for": {"head": name, "tail": company}}],
        json_structures=[{"drink": {"kind": kind, "size": size(cup)}} for kind, cup in cups.items()],
        classifications=[mood(feeling)],
    )


def order(*items):
    text = " and ".join(f"{count} {name}" for count, name in items)
    return row(text, json_structures=[{"item": {"count": count, "name": name}} for count, name in items])


def records_of(run):
    return {known["name"]: known.get("record") for known in run.labels["questions"] if known["kind"] == "structure"}


@pytest.mark.slow
@pytest.mark.parametrize("start", ["new heads", "checkpoint"])
def test_it_learns_every_kind_and_gliner2_finds_the_same(tmp_path, encoder, boundary, start):
    rows = [
        every_kind("Kofi", "Quillon", "calm", {"tea": "small"}),
        every_kind("Vera Silva", "Foxmere", "angry", {"tea": "tall"}),
    ]
    model = boundary() if start == "checkpoint" else encoder()
    run = make_run(make_job(tmp_path, model, QUICK | NEW_HEADS, train=rows, test=rows))
    scores = fit_and_finish(run)["test"]
    assert [scores[f"{kind}_f1"] for kind in ("entity", "relation", "structure", "classification")] == [1, 1, 1, 1]

    model = AutoExtractor.from_pretrained(str(run.folder.model))
    schema = Schema.from_dict(read_json(run.folder.model / "schema.json"))
    options, texts = {"include_confidence": True, "include_spans": True}, [each["input"] for each in rows]
    reported = approximately([each["prediction"] for each in read_jsonl(run.folder.predictions)])
    assert [model.extract(text, schema, **options) for text in texts] == reported
    if start == "new heads":  # For a checkpoint, gliner2's score of a pair depends on the longest text of the batch.
        assert model.batch_extract([*texts, "Nothing " * 40], schema, **options)[:2] == reported


@pytest.mark.slow
@pytest.mark.parametrize(
    ("items", "anchor"),
    [([("two", "lamps"), ("six", "lamps")], "count"), ([("two", "lamps"), ("two", "safes")], "name")],
)
def test_it_tells_a_structures_instances_apart(tmp_path, encoder, items, anchor):
    rows = [order(*items), order(("ten", "drills")), order(("four", "kettles"), ("five", "ladders"), ("nine", "pans"))]
    run = make_run(make_job(tmp_path, encoder(), QUICK | NEW_HEADS, train=rows, test=rows))
    assert records_of(run)["item"]["anchor"] == anchor
    assert fit_and_finish(run)["test"]["structure_f1"] == 1


@pytest.mark.slow
def test_it_tells_instances_apart_where_no_field_is_in_all(tmp_path, encoder):
    rows = [order(("two", "lamps"), ("", "safes")), order(("ten", ""), ("four", "kettles")), order(("six", "pans"))]
    run = make_run(make_job(tmp_path, encoder(), QUICK | NEW_HEADS | {"train.max_steps": 150}, train=rows, test=rows))
    assert records_of(run)["item"]["mode"] == "latent"
    assert fit_and_finish(run)["test"]["structure_f1"] == 1


def test_how_instances_are_told_apart_comes_from_the_rows(tmp_path, boundary):
    run = make_run(make_job(tmp_path, boundary(), train=KINDS["structures"]))
    scalar = {"cardinality": "optional_one"}
    assert records_of(run) == {
        "item": {"mode": "natural", "anchor": "name", "fields": {"price": scalar}},
        "drink": {"mode": "natural", "anchor": "kind", "fields": {"size": scalar}},
        "guest": None,
    }
    stated = row(
        "Wen came", json_structures=[{"guest": {"name": "Wen"}}], record_metadata={"guest": {"mode": "latent"}}
    )
    assert records_of(make_run(make_job(tmp_path, boundary(), train=[stated])))["guest"]["mode"] == "latent"


@pytest.mark.parametrize("metadata", [{"guest": {"mode": "odd"}}, {"guest": {"mode": "natural", "anchor": "age"}}, [1]])
def test_bad_record_metadata_is_named_with_its_line(tmp_path, boundary, metadata):
    bad = row("Wen came", json_structures=[{"guest": {"name": "Wen"}}], record_metadata=metadata)
    with pytest.raises(UserError, match=r"train\.jsonl:2: 'record_metadata'"):
        make_run(make_job(tmp_path, boundary(), train=[MIXED[0], bad]))


def test_no_gold_span_is_dropped_for_a_cap(tmp_path, boundary):
    numbers = [str(number) for number in range(60)]
    rows = [row(" ".join(numbers), json_structures=[{"entry": {"number": number}} for number in numbers])]
    job = make_job(tmp_path, boundary(), {"extraction.augment.enabled": False}, train=rows)
    assert (run := make_run(job)).job.extraction.max_mentions == 90
    assert not run.corpus.splits["train"].findings.lost_labels

    run = make_run(job.replace({"extraction.max_mentions": 4}))  # Its pool has room for three spans.
    inputs = run.task.collator(run.labels, training=True).collate([run.task.parse(rows[0])], [Random(0)]).inputs
    found = run.task.build_model(run.labels).train()(inputs, predict=True).mentions.candidates
    assert found.spans[0, 0].tolist() == [[at, at + 1] for at in range(60)]


def test_a_mention_is_not_meant_inside_another_if_it_also_stands_alone(tmp_path, boundary):
    rows = [
        row(
            "York is not New York, nor is Bay in Bay Area",
            entities={"a": ["York", "Area"], "b": ["New York", "Bay Area"]},
        )
    ]
    run = make_run(make_job(tmp_path, boundary(), train=rows))
    gold = run.task.collator(run.labels, training=True).collate([run.task.parse(rows[0])]).inputs.gold
    assert gold.spans[0][gold.of_queries[0, 0]].tolist() == [[0, 1], [11, 12]]


def test_the_schedules_end_within_a_short_run(tmp_path, boundary):
    head = make_run(make_job(tmp_path, boundary(), train=MIXED)).task._source.head
    assert Schedule.after(5, 100, head, scaled=True) == pytest.approx((1, 0.5, 0.95))
    assert Schedule.after(100, 100, head, scaled=True) == pytest.approx((0.25, 1, 0))
    assert Schedule.after(100, 100, head, scaled=False) == pytest.approx((0.25, 0.05, 0.995))


@pytest.fixture(scope="module")
def three():
    with Ranks(3) as ranks:
        yield ranks


@pytest.mark.slow
@pytest.mark.parametrize(
    ("start", "strategy"),
    [("published", "zero3"), ("new heads", "ddp"), ("own pools", "fsdp")],
)
def test_one_curve_on_one_and_three_workers(tmp_path, encoder, boundary, three, start, strategy):
    """The published settings draw gold spans; with `per_query` as the reduction, they also draw queries."""
    head = {"published": PUBLISHED | {"loss_reduction": "per_query"}, "own pools": {}}.get(start)
    values = SHORT | NEW_HEADS | {"model.dropout": 0.0, "train.batch_size": 7, "train.max_steps": 5}
    job = make_job(tmp_path, encoder() if head is None else boundary(head=head), values, train=MIXED, test=MIXED)
    expected = fit_and_finish(alone := make_run(job))
    shared = make_run(job.replace({"name": "shared", "train.max_tokens": 200, "scaling.strategy": strategy}))
    found, *_ = three(fit_and_finish, shared)
    assert curve(shared.folder) == pytest.approx(curve(alone.folder), rel=1e-3)
    assert curve(shared.folder, "grad_norm") == pytest.approx(curve(alone.folder, "grad_norm"), rel=1e-2)
    assert found["test"]["loss"] == pytest.approx(expected["test"]["loss"], rel=1e-3)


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
def test_half_precision_follows_fp32(tmp_path, boundary, values):
    job = make_job(
        tmp_path, boundary(), SHORT | {"model.dropout": 0.0, "train.max_steps": 4} | values, train=MIXED, test=MIXED
    )
    half, full = (
        make_run(job),
        make_run(job.replace({"name": "full", "train.precision": "fp32", "train.half_weights": False})),
    )
    fit(full)
    assert fit_and_finish(half)["test"]["loss"] > 0
    assert curve(half.folder) == pytest.approx(curve(full.folder), rel=0.03)
    assert curve(half.folder) != pytest.approx(curve(full.folder), rel=1e-6)


def test_a_long_text_is_answered_whole(tmp_path, boundary):
    rows = [row("Ada met " + "a man and " * 60 + "Bo", entities={"person": ["Ada", "Bo"]})]
    values = SHORT | {
        "model.max_length": 96,
        "extraction.window_overlap": 4,
        "model.threshold": 0.05,
        "train.max_steps": 1,
    }
    run = make_run(make_job(tmp_path, boundary(), values, train=rows))
    fit_and_finish(run)
    [predicted] = raytrain.predict(run.folder.model, rows)
    assert max(span["end"] for span in predicted["prediction"]["entities"]["person"]) > len(rows[0]["input"]) - 20


def test_cut_texts_train_and_are_counted(tmp_path, boundary):
    rows = [row("Ada met " + "a man and " * 300 + "Bo", entities={"person": ["Ada", "Bo"]})]
    run = make_run(make_job(tmp_path, boundary(), SHORT | {"extraction.windows": False}, train=rows))
    assert run.corpus.splits["train"].findings.lost_labels == {"cut by model.max_length": 1}
    inputs = run.task.collator(run.labels, training=True).collate([run.task.parse(rows[0])]).inputs
    assert inputs.gold.spans.tolist() == [[[0, 1]]]
    assert torch.isfinite(run.task.build_model(run.labels)(inputs))


@pytest.mark.parametrize(
    ("start", "values"),
    [
        ("boundary", {"extraction.max_width": 4}),
        ("boundary", {"extraction.architecture": "span"}),
        ("span", {"extraction.architecture": "boundary"}),
        ("span", {"extraction.max_mentions": 40}),
    ],
    ids=str,
)
def test_a_key_of_the_other_architecture_is_refused(tmp_path, checkpoint, start, values):
    with pytest.raises(UserError, match=f"{next(iter(values))}: .*(is a|model's is) {start}"):
        make_run(make_job(tmp_path, checkpoint(architecture=start), values, train=MIXED))


def reversed_throughout(schema):
    if isinstance(schema, dict):
        return {key: reversed_throughout(schema[key]) for key in reversed(schema)}
    return list(map(reversed_throughout, schema[::-1])) if isinstance(schema, list) else schema


@pytest.mark.parametrize("architecture", ["span", "boundary"])
def test_new_heads_answer_alike_for_a_schema_in_any_order(tmp_path, encoder, architecture):
    rows = [KINDS["entities"][2], KINDS["structures"][2], *KINDS["relations"], *KINDS["together"]]
    values = {"extraction.architecture": architecture, "train.max_steps": 1, "model.threshold": 1e-4}
    fit_and_finish(run := make_run(make_job(tmp_path, encoder(), values, train=rows)))
    schema, text = reversed_throughout(read_json(run.folder.model / "schema.json")), {"text": "Kofi left Oslo"}
    [expected] = raytrain.predict(run.folder.model, [text])
    assert "confidence" in str(expected["prediction"]["entities"])
    assert raytrain.predict(run.folder.model, [text], schema=schema) == [expected]
    assert raytrain.predict(run.folder.model, [text | {"schema": schema}]) == [expected | {"schema": schema}]


@pytest.mark.parametrize(
    ("kind", "values", "expected"),
    [
        ("entities", {}, "span"),
        ("classifications", {}, "span"),
        ("relations", {}, "boundary"),
        ("structures", {}, "boundary"),
        ("entities", {"extraction.max_mentions": 40}, "boundary"),
        ("relations", {"extraction.max_width": 4}, "span"),
        ("relations", {"extraction.architecture": "span"}, "span"),
        ("relations", {"extraction.like_gliner2": True}, "span"),
    ],
    ids=str,
)
def test_the_architecture_of_new_heads_follows_the_data_and_the_job(tmp_path, encoder, kind, values, expected):
    run = make_run(make_job(tmp_path, encoder(), {"extraction.architecture": "auto"} | values, train=KINDS[kind]))
    assert run.job.extraction.architecture == expected
