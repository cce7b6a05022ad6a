"""The task `embedding`, beside sentence-transformers."""

import json
from importlib import import_module
from pathlib import Path

import pytest
import torch

import raytrain
from raytrain import UserError
from raytrain.data.store import SplitReader
from raytrain.init.job_text import guess_job
from raytrain.training.annotations import annotate
from tests.rigs.queries import CORPUS, PAIRS, SCORED, TEXTS, TRIPLETS, sentence_transformers
from tests.rigs.ranks import ALONE, Ranks, curve, finished, first_step, fit, make_run
from tests.rigs.samples import guessed, make_job, write_jsonl
from tests.rigs.stored_rows import parsed

STILL = {"task": "embedding", "model.dropout": 0.0, "train.log_every": 1, "train.max_steps": 3}


@pytest.fixture(scope="module")
def peer():
    with sentence_transformers():
        from sentence_transformers import sentence_transformer

        import_module("sentence_transformers.sentence_transformer.evaluation")
        yield sentence_transformer


def saved(peer, folder, encoder, mode="mean", *after, pools_prompt=True, **settings):
    pooling = peer.modules.Pooling(32, mode, include_prompt=pools_prompt)
    model = peer.SentenceTransformer(modules=[peer.modules.Transformer(encoder), pooling, *after], **settings)
    model.save(str(folder), create_model_card=False)
    return str(folder)


def peers_step(model, loss, rows, columns, labels=None):
    value = loss([model.preprocess([row[name] for row in rows]) for name in columns], labels)
    value.backward()
    return value.item(), {f"encoder.{name}": each.grad for name, each in model[0].model.named_parameters()}


@pytest.mark.parametrize("max_tokens", [40, 10_000])
@pytest.mark.parametrize("kind", ["pairs", "triplets", "matryoshka", "scores"])
def test_the_loss_and_the_gradients_are_the_peers(tmp_path, encoder, peer, kind, max_tokens):
    rows = {"pairs": PAIRS, "scores": SCORED}.get(kind, TRIPLETS)
    values = STILL | {"train.max_tokens": max_tokens, "embedding.matryoshka": [8] * (kind == "matryoshka")}
    model = peer.SentenceTransformer(saved(peer, tmp_path / "model", encoder())).eval()
    loss = (peer.losses.CoSENTLoss if kind == "scores" else peer.losses.MultipleNegativesRankingLoss)(model)
    loss = peer.losses.MatryoshkaLoss(model, loss, [32, 8]) if kind == "matryoshka" else loss
    scores = torch.tensor([row.get("score", 0.0) for row in rows])
    expected, gradients = peers_step(model, loss, rows, [name for name in rows[0] if name != "score"], scores)
    found, own = first_step(make_run(make_job(tmp_path, encoder(), values, train=rows)))
    assert found == pytest.approx(expected, rel=1e-4)
    torch.testing.assert_close(own, {name: gradients[name] for name in own}, rtol=1e-3, atol=1e-4)


def test_several_passes_give_the_gradient_of_the_loss_that_they_report_under_dropout(tmp_path, encoder):
    values = STILL | {"model.dropout": 0.3, "train.max_tokens": 40}
    run = make_run(make_job(tmp_path, encoder(), values, train=PAIRS))
    _, gradients = first_step(run)
    name = "encoder.encoder.layer.0.output.dense.weight"
    shift = 1e-2 * gradients[name] / gradients[name].norm()
    (higher, _), (lower, _) = (first_step(run, {name: sign * shift}) for sign in (1, -1))
    assert (higher - lower) / 2e-2 == pytest.approx(gradients[name].norm().item(), rel=0.02)


@pytest.mark.parametrize(
    "rows",
    [
        [{"query": query, "positive": "a kettle"} for query in ("tea", "water")],
        [{"query": "tea", "positive": text} for text in ("a kettle", "a cup")],
        [{"query": "tea", "positive": ["a kettle", "a cup"]}, {"query": "tea ", "positive": "a pot"}],
        [{"query": "tea", "positive": "a cup"}, {"query": "a cup", "positive": "tea"}],
    ],
    ids=["one positive", "one query", "a list", "swapped"],
)
def test_no_answer_of_a_query_is_its_negative_and_nor_is_the_query(tmp_path, encoder, rows):
    job = make_job(tmp_path, encoder(), STILL | {"train.max_tokens": 1}, train=rows)
    assert first_step(make_run(job))[0] == 0
    other = make_job(tmp_path / "other", encoder(), STILL, train=[*rows, {"query": "oven", "positive": "a pan"}])
    assert first_step(make_run(other))[0] > 0


@pytest.mark.parametrize(
    ("family", "mode", "settings"),
    [
        ("bert", "cls", {"similarity_fn_name": "dot"}),
        ("mpnet", "lasttoken", {"prompts": {"query": "Find: ", "passage": "Text: "}}),
        ("modernbert", ("max", "weightedmean", "mean_sqrt_len_tokens"), {"prompts": {"query": "Find: "}}),
        ("bert", "dense", {"truncate_dim": 12}),
        ("roberta", None, {}),
    ],
)
def test_the_export_keeps_the_models_layout_and_answers_alike_in_its_library(
    tmp_path, encoder, peer, family, mode, settings
):
    after = [peer.modules.Dense(32, 16), peer.modules.Normalize()] if mode == "dense" else []
    start = encoder(family)
    if mode:
        pooling = "mean" if after else mode
        start = saved(peer, tmp_path / "start", start, pooling, *after, pools_prompt=family == "mpnet", **settings)
        before = peer.SentenceTransformer(start).encode_query(TEXTS[:2], convert_to_tensor=True)
        predicted = raytrain.predict(start, [{"query": text} for text in TEXTS[:2]])
        torch.testing.assert_close(torch.tensor([row["prediction"] for row in predicted]), before, atol=1e-4, rtol=0)
    folder = finished(make_job(tmp_path, start, STILL | {"train.encoder_lr": 1e-3}, train=TRIPLETS))
    model = peer.SentenceTransformer(str(folder.model))
    queries, passages = model.encode_query(TEXTS[:2]), model.encode_document(TEXTS[:5])
    rows = raytrain.predict(folder.path, [*({"query": text, "documents": TEXTS[:5]} for text in TEXTS[:2]), *CORPUS])
    texts = raytrain.load(folder.path)(TEXTS[:5])
    found = [[row["prediction"] for row in own] for own in (rows[:2], texts)] + [[r["similarities"] for r in rows[:2]]]
    for own, expected in zip(found, (queries, passages, model.similarity(queries, passages)), strict=True):
        torch.testing.assert_close(torch.tensor(own), torch.as_tensor(expected), atol=1e-4, rtol=1e-4)
    assert not mode or not torch.allclose(torch.tensor(queries), before, atol=1e-4)
    assert model.prompts["document"] == settings.get("prompts", {}).get("passage", "")


def test_a_model_with_modules_of_another_kind_is_refused(tmp_path, encoder, peer):
    start = saved(peer, tmp_path / "start", encoder(), "mean", peer.modules.LayerNorm(32))
    with pytest.raises(UserError, match=r"model\.name: .*LayerNorm"):
        make_run(make_job(tmp_path, start, STILL, train=PAIRS))


def test_the_scores_are_those_of_the_peers_evaluators(tmp_path, encoder, peer):
    rows = [*PAIRS, *({"query": pair["query"], "positive": TEXTS[-1 - n]} for n, pair in enumerate(PAIRS[:6]))]
    values = STILL | {"embedding.matryoshka": [8]}
    folder = finished(make_job(tmp_path, encoder(), values, train=PAIRS, validation=SCORED, test=rows, corpus=CORPUS))
    model, result = peer.SentenceTransformer(str(folder.model)), folder.read_result()
    texts = {*(row["positive"] for row in rows), *(row["text"] for row in CORPUS)}
    answers = {row["query"]: {each["positive"] for each in rows if each["query"] == row["query"]} for row in rows}
    given = {each: each for each in answers}, {each: each for each in texts}, answers
    whole, cut = (peer.evaluation.InformationRetrievalEvaluator(*given, truncate_dim=n)(model) for n in (None, 8))
    expected = {
        name: whole[f"cosine_{name.removesuffix('_at_10')}@10"] for name in ("ndcg_at_10", "mrr", "recall_at_10")
    }
    expected |= {"ndcg_at_10_of_8": cut["cosine_ndcg@10"], "passages": len(texts), "queries": len(answers)}
    assert 0 < expected["ndcg_at_10"] < 1
    for found in (result["test"], raytrain.evaluate(folder.path), raytrain.evaluate(folder.path, rows)):
        assert {name: found[name] for name in expected} == pytest.approx(expected)
    assert raytrain.evaluate(folder.model, rows)["passages"] == len(rows)
    columns = ([row[name] for row in SCORED] for name in SCORED[0])
    correlations = peer.evaluation.EmbeddingSimilarityEvaluator(*columns)(model)
    assert result["validation"]["spearman"] == pytest.approx(correlations["spearman_cosine"])


def test_mined_negatives_are_the_nearest_passages_below_the_margin(tmp_path, encoder, peer):
    rows = [*PAIRS, {"query": PAIRS[0]["query"], "positive": TEXTS[40]}]
    values = STILL | {"mining": {"negatives": 3, "margin": 0.02}}
    run = make_run(make_job(tmp_path, encoder(), values, train=rows, corpus=CORPUS))
    annotate(run, ["train"], ALONE)
    records = SplitReader(run.annotated("train"), "train").records(torch.arange(len(rows)).numpy())
    model, texts = peer.SentenceTransformer(encoder()), TEXTS[:50]
    held_back = 0
    for row, record in zip(rows, records, strict=True):
        found = dict(zip(texts, model.similarity(model.encode(row["query"]), model.encode(texts))[0], strict=True))
        wrong = [text for text in sorted(texts, key=found.get)[::-1] if row | {"positive": text} not in rows]
        expected = [text for text in wrong if found[text] <= 0.98 * found[row["positive"]]][:3]
        assert run.task.parse(json.loads(record)).passages == [row["positive"], *expected]
        held_back += expected != wrong[:3]
    assert held_back


@pytest.mark.slow
def test_a_batch_of_512_gives_one_curve_on_one_and_three_workers(tmp_path, encoder):
    words = sorted({word for text in TEXTS for word in text.split()})
    rows = [{"query": words[n % 90], "positive": f"{words[n % 90]} {words[n // 9]}"} for n in range(513)]
    job = make_job(tmp_path, encoder(), STILL | {"train.batch_size": 512, "train.max_tokens": 10**5}, train=rows)
    fit(alone := make_run(job))
    with Ranks(3) as three:
        for strategy in ("ddp", "zero3"):
            run = make_run(job.replace({"name": strategy, "scaling.strategy": strategy, "train.max_tokens": 500}))
            three(curve_of_fit, run)
            assert curve(run.folder) == pytest.approx(curve(alone.folder), rel=1e-3, abs=1e-5)


def curve_of_fit(run, world):
    fit(run, world)


@pytest.mark.parametrize(
    "text",
    [
        "Anchor;Positive;Negative_1;Negative_2\ntea;a cup;a nail;a saw\n;;;\nbread;an oven;a car;\n",
        "question,answer,negatives\ntea,a cup,\"['a nail', 'a saw']\"\nbread,an oven,['a car']\n",
    ],
)
def test_a_table_with_other_usual_names_gives_the_same_rows(tmp_path, encoder, text):
    (file := tmp_path / "rows.csv").write_text(text)
    run = make_run(make_job(tmp_path, encoder(), STILL | {"data.train": str(file)}))
    rows = [
        run.task.parse(json.loads(each)) for each in SplitReader(run.corpus, "train").records(torch.arange(2).numpy())
    ]
    assert [row[:3] for row in rows] == [
        ("tea", ["a cup", "a nail", "a saw"], [1, 0, 0]),
        ("bread", ["an oven", "a car"], [1, 0]),
    ]
    assert not run.corpus.summary()["train"]["unread_fields"]


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ([*PAIRS, {"query": "tea", "positive": " "}], "needs a 'positive'"),
        ([*PAIRS, {"positive": "a cup"}], "'query' is missing"),
        ([*PAIRS, {"query": "tea", "positive": 3}], "'positive' should be a text"),
        ([*PAIRS, SCORED[0]], "has a score, and most"),
        ([*SCORED, SCORED[0] | {"score": None}], "has no 'label', and most"),
        ([*SCORED, SCORED[0] | {"score": "high"}], "'score' should be a number"),
    ],
)
def test_a_bad_row_is_named(tmp_path, encoder, rows, cause):
    with pytest.raises(UserError, match=rf"train\.jsonl:16: .*{cause}"):
        make_run(make_job(tmp_path, encoder(), STILL, train=rows))


def test_init_finds_the_task_and_its_corpus(tmp_path):
    for name, rows in {"train": TRIPLETS, "corpus": CORPUS}.items():
        write_jsonl(tmp_path / f"{name}.jsonl", rows)
    (tmp_path / "job.yaml").write_text(guess_job(str(tmp_path), {}))
    job = raytrain.Job.load(tmp_path / "job.yaml")
    assert (job.task, [Path(each).name for each in job.data.corpus]) == ("embedding", ["corpus.jsonl"])
    titled = [{"title": row["query"], "body": row["positive"]} for row in PAIRS]
    fields = guessed(tmp_path, titled, {"task": "embedding"}).data.fields
    assert (fields.query, fields.positive) == ("title", "body")


def test_scores_in_a_table_may_have_a_decimal_comma(tmp_path, encoder):
    def scores(*cells):
        (file := tmp_path / f"{len(cells)}.csv").write_text(
            "Query;Document;Score\n" + "".join(f"tea {each};a kettle;{each}\n" for each in cells)
        )
        job = make_job(tmp_path, encoder(), STILL, train=PAIRS).replace({"data.train": file, "name": file.stem})
        return [row.labels for row in parsed(make_run(job))]

    assert scores("0,25", "1,500", "3") == [[0.25], [1.5], [3.0]]
    with pytest.raises(UserError, match=r"csv:2: '1,500' can be read in two ways"):
        scores("1,500", "3")


def test_a_label_beside_a_positive_that_the_job_names_is_no_score(tmp_path, encoder):
    rows = [{"query": pair["query"], "body": pair["positive"], "label": index % 3} for index, pair in enumerate(PAIRS)]
    run = make_run(make_job(tmp_path, encoder(), STILL | {"data.fields.positive": "body"}, train=rows))
    assert [(row.labels, row.scored) for row in parsed(run)] == [([1.0], False)] * len(rows)
