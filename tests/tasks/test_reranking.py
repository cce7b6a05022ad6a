"""The task `reranking`, beside sentence-transformers' `CrossEncoder`."""

from collections import Counter
from importlib import import_module

import numpy as np
import pytest
import torch

import raytrain
from raytrain import UserError
from raytrain.training.evaluation import Evaluator
from raytrain.training.model_setup import build_model
from tests.rigs.queries import CANDIDATES, CORPUS, PAIRS, TEXTS, TRIPLETS, sentence_transformers
from tests.rigs.ranks import ALONE, finished, first_step, make_run
from tests.rigs.samples import guessed, make_job
from tests.rigs.stored_rows import records

STILL = {"task": "reranking", "model.dropout": 0.0, "train.max_steps": 3}


@pytest.fixture(scope="module")
def peer():
    with sentence_transformers():
        import_module("sentence_transformers.cross_encoder.evaluation")
        from sentence_transformers import cross_encoder

        yield cross_encoder


@pytest.fixture(scope="module")
def trained(tmp_path_factory, encoder):
    rows = [*CANDIDATES, {"query": "unanswered", "document": TEXTS[0], "label": 0}]
    return finished(make_job(tmp_path_factory.mktemp("trained"), encoder(), STILL, train=CANDIDATES, test=rows)), rows


def by_query(rows):
    return {row["query"]: [each for each in rows if each["query"] == row["query"]] for row in rows}


@pytest.mark.parametrize("max_tokens", [40, 10_000])
@pytest.mark.parametrize("kind", ["labels", "a teacher's logits"])
def test_the_loss_is_the_sum_of_the_peers_pointwise_and_listwise_one(tmp_path, trained, peer, kind, max_tokens):
    rows = CANDIDATES if kind == "labels" else [row | {"label": n * 0.7 - 4} for n, row in enumerate(CANDIDATES)]
    model, lists = peer.CrossEncoder(str(trained[0].model)).eval(), by_query(rows)
    labels = torch.tensor([float(row["label"]) for row in rows])
    pairs = [[row[name] for row in rows] for name in ("query", "document")]
    loss = peer.losses.BinaryCrossEntropyLoss(model)(pairs, labels if kind == "labels" else labels.sigmoid())
    wanted = [
        torch.tensor([float(row["label"]) for row in own]) * (50 if kind == "labels" else 1) for own in lists.values()
    ]
    documents = [[row["document"] for row in own] for own in lists.values()]
    (loss := loss + peer.losses.ListNetLoss(model)([list(lists), documents], wanted)).backward()
    job = make_job(tmp_path, str(trained[0].model), STILL | {"train.max_tokens": max_tokens}, train=rows)
    found, gradients = first_step(make_run(job))
    assert found == pytest.approx(loss.item(), rel=1e-4)
    expected = {name: each.grad for name, each in model.model.named_parameters()}
    torch.testing.assert_close(gradients, expected, rtol=1e-3, atol=1e-5)


def test_the_export_answers_and_scores_alike_in_its_library(trained, peer):
    folder, rows = trained
    model = peer.CrossEncoder(str(folder.model))
    expected = model.predict([(row["query"], row["document"]) for row in rows]).tolist()
    assert [row["prediction"] for row in raytrain.predict(folder.path, rows)] == pytest.approx(expected, abs=1e-5)
    listed = raytrain.load(folder.path)({"query": rows[0]["query"], "documents": [rows[0]["document"], "other"]})
    assert listed["scores"][0] == pytest.approx(expected[0], abs=1e-5)
    samples = [
        {
            "query": query,
            **{
                side: [r["document"] for r in own if r["label"] == n] for n, side in enumerate(["negative", "positive"])
            },
        }
        for query, own in by_query(rows).items()
    ]
    theirs, ours = peer.evaluation.CrossEncoderRerankingEvaluator(samples)(model), folder.read_result()["test"]
    assert [ours[name] for name in ("map", "mrr", "ndcg_at_10")] == pytest.approx(list(theirs.values()))
    assert (ours["queries"], ours["queries_without_answer"]) == (6, 1)


def test_a_model_that_answers_in_logits_goes_on_doing_so(tmp_path, trained, peer):
    peer.CrossEncoder(str(trained[0].model), activation_fn=torch.nn.Identity()).save(start := str(tmp_path / "start"))
    folder = finished(make_job(tmp_path, start, STILL, train=CANDIDATES))
    model = peer.CrossEncoder(str(folder.model))
    assert isinstance(model.activation_fn, torch.nn.Identity)
    expected = model.predict([("tea", "a cup")])[0]
    assert raytrain.load(folder.path)({"query": "tea", "document": "a cup"})["prediction"] == pytest.approx(
        expected, abs=1e-5
    )


@pytest.mark.parametrize("batch_size", [1, 7, 100])
def test_a_querys_rows_share_their_split_and_their_step(tmp_path, encoder, batch_size):
    queries = [f"query {n % 23 * (n % 3 > 0)}" for n in range(90)]
    rows = [{"query": query, "document": f"text {n}", "label": n % 2} for n, query in enumerate(queries)]
    job = make_job(tmp_path, encoder(), STILL | {"train.batch_size": batch_size}, train=rows)
    plan, sizes = make_run(job).plan, Counter(queries)
    epochs = [
        [plan.rows_of(epoch * plan.steps_per_epoch + n + 1) for n in range(plan.steps_per_epoch)] for epoch in (0, 1)
    ]
    for steps in epochs:
        assert sorted(np.concatenate(steps)) == list(range(90))
        assert all(len(ids) and Counter(queries[each] for each in ids).items() <= sizes.items() for ids in steps)
    assert list(np.concatenate(epochs[0])) != list(np.concatenate(epochs[1]))
    run = make_run(job.replace({"data.validation": 0.4}))
    found = run.corpus.summary()
    assert (found["validation"]["shared_with_train"], found["train"]["duplicates"]) == (0, 0)
    seen = []
    Evaluator(run, "validation", ALONE, 5).score(
        build_model(run.task, run.labels), lambda own: seen.extend(own.values())
    )
    assert 5 <= len(seen) < found["validation"]["rows"]
    assert Counter(each.group for each in seen).items() <= sizes.items()


def test_a_model_that_scores_all_alike_gains_nothing_from_the_files_order(tmp_path, encoder):
    run = make_run(make_job(tmp_path, encoder(), STILL, train=CANDIDATES, test=TRIPLETS))
    model = build_model(run.task, run.labels)
    model.classifier.weight.data.zero_()
    assert Evaluator(run, "test", ALONE).score(model)["map"] == 0.5


@pytest.mark.parametrize("labels", [(1, 0), (True, False), ("1", "0"), (1, -1), (5, 1), (1.0, 0.0)])
def test_two_labels_train_alike_however_they_are_written(tmp_path, encoder, labels):
    rows = [row | {"label": labels[1 - row["label"]]} for row in CANDIDATES]
    found, expected = (
        first_step(make_run(make_job(tmp_path / str(n), encoder(), STILL, train=own)))[0]
        for n, own in enumerate((rows, CANDIDATES))
    )
    assert found == expected


def test_rows_without_a_negative_get_mined_ones_in_training_and_in_every_score(tmp_path, encoder):
    job = make_job(
        tmp_path, encoder(), STILL | {"mining.model": encoder("distilbert")}, train=PAIRS, test=PAIRS[:8], corpus=CORPUS
    )
    folder = finished(job)
    tested = folder.read_result()["test"]
    assert 1 / 6 <= tested["map"] < 1
    assert raytrain.evaluate(folder.path)["map"] == tested["map"]
    with pytest.raises(UserError, match="nothing to tell apart"):
        make_run(job.replace({"name": "none", "mining.negatives": 0}))
    with pytest.raises(UserError, match=r"mining\.model: there is no folder"):
        make_run(job.replace({"name": "lost", "mining.model": "./lost"}))


def test_what_predict_writes_is_a_teachers_scores(tmp_path, encoder, trained):
    bare = [{"query": row["query"], "document": row["document"]} for row in CANDIDATES]
    with pytest.raises(UserError, match=r"train\.jsonl:1: the row needs .* 'label'"):
        make_run(make_job(tmp_path, encoder(), STILL, train=bare))
    taught = raytrain.predict(trained[0].path, bare)
    named = [row | {"label": each["prediction"]} for row, each in zip(bare, taught, strict=True)]
    found, expected = (
        first_step(make_run(make_job(tmp_path / str(n), encoder(), STILL, train=own)))[0]
        for n, own in enumerate((taught, named))
    )
    assert found == expected


def test_init_finds_the_task(tmp_path):
    assert guessed(tmp_path, CANDIDATES).task == "reranking"


@pytest.mark.parametrize("passage", ["document", "answer"])
def test_an_answer_is_prodigys_verdict_only_beside_another_passage(tmp_path, encoder, passage):
    rows = [{"query": "Shall we?", "answer": each, "label": int(each == "accept")} for each in ("accept", "reject")]
    if passage == "document":
        rows = [row | {"document": text} for row, text in zip([*rows, rows[0] | {"label": 0}], TEXTS, strict=False)]
    stored = str(records(make_run(make_job(tmp_path, encoder(), STILL, train=rows)).corpus))
    found = {text for text in ("accept", "reject", *TEXTS[:3]) if text in stored}
    assert found == ({TEXTS[0], TEXTS[2]} if passage == "document" else {"accept", "reject"})
