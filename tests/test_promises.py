"""The six promises, for every registered task."""

import re
import sys
from contextlib import chdir, nullcontext

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import raytrain
from raytrain import UserError
from tests.rigs import sequences
from tests.rigs.cases import CASES, REGISTERED, Case, each_task, first_case
from tests.rigs.queries import sentence_transformers
from tests.rigs.ranks import Killed, Ranks, begun, curve, fit, fit_and_finish, kill_at, make_run
from tests.rigs.samples import ROOT, SHORT, approximately, read_jsonl

WITH_OWN = CASES | {"own": Case("complaints:Complaints", "encoder", sequences.ROWS["single"], {}, "ddp")}
STEPS = SHORT | {"train.save_every": 3, "train.batch_size": 7}
each_case = pytest.mark.parametrize("case", WITH_OWN.values(), ids=WITH_OWN)


@pytest.fixture(scope="module", autouse=True)
def own_task(tmp_path_factory):
    """Makes the task that the manual shows importable."""
    folder = tmp_path_factory.mktemp("own")
    (folder / "complaints.py").write_text(python_in(ROOT / "docs/own-task.md"))
    sys.path.append(str(folder))
    yield
    sys.path.remove(str(folder))


@pytest.fixture(scope="module")
def pair(own_task):
    with Ranks(2) as ranks:
        yield ranks


def python_in(page):
    return re.search(r"```python\n(.*?)```", page.read_text(), re.DOTALL)[1]


def test_every_registered_task_has_a_case():
    assert {case.task for case in CASES.values()} == set(REGISTERED)


@pytest.mark.slow(but="multi")
@each_case
def test_workers_micro_batches_and_the_strategy_change_no_loss(request, pair, case):
    job = case.job(request, STEPS | {"model.dropout": 0.0}, test=case.rows)
    split = job.replace({"name": "shared", "train.max_tokens": 1, "scaling.strategy": case.strategy})
    shared = make_run(split)
    found, _ = pair(fit_and_finish, shared)
    expected = fit_and_finish(alone := make_run(job))
    assert curve(shared.folder) == pytest.approx(curve(alone.folder), rel=1e-3)
    assert found["test"]["loss"] == pytest.approx(expected["test"]["loss"], rel=1e-3)


@pytest.mark.slow(but="multi")
@each_case
def test_a_killed_run_resumes_at_the_exact_step(request, case):
    job = case.job(request, STEPS, validation=case.rows[:1])
    whole, broken = make_run(job), make_run(job.replace({"name": "broken"}))
    fit(whole)
    with pytest.raises(Killed):
        fit(broken, report=kill_at(5))
    timings = curve(broken.folder, "step_seconds")
    fit(broken)
    assert curve(broken.folder, "step_seconds")[:3] == timings[:3], "the saved steps are not trained again"
    assert curve(broken.folder) == curve(whole.folder)
    assert curve(whole.folder, "step") == list(range(1, 10))


@pytest.mark.parametrize(
    "case", [*map(first_case, REGISTERED), CASES["new boundary heads"]], ids=[*REGISTERED, "boundary"]
)
def test_no_layer_computes_on_padding(request, case):
    run = make_run(case.job(request))
    model, collator = run.task.build_model(run.labels).eval(), run.task.collator(run.labels, training=False)

    def work(rows):
        """Of the products with a weight matrix."""
        batch = collator.collate([run.task.parse(row) for row in rows])
        assert batch.padding == 0
        with FlopCounterMode(display=False) as counter, torch.no_grad():
            model(batch.inputs)
        counts = counter.get_flop_counts()["Global"]
        return counts.get(torch.ops.aten.mm, 0) + counts.get(torch.ops.aten.addmm, 0)

    assert 0 < work(case.rows) <= sum(work([row]) for row in case.rows)


@each_task
def test_a_bad_row_and_an_unread_field_are_counted(request, task):
    first, second, *others = (case := first_case(task)).rows
    job = case.job(request, train=[first, second | {"remark": "unread"}, {"nothing": "to read"}, *others])
    with pytest.raises(UserError, match=r"1 bad row:\n.*train\.jsonl:3: "):
        make_run(job)
    corpus = make_run(job.replace({"data.on_error": "skip"})).corpus
    found = corpus.summary()["train"]
    assert (found["rows"], found["rejected"], found["unread_fields"]["remark"]) == (len(case.rows), 1, 1)
    [rejected] = read_jsonl(corpus.folder / "rejected.jsonl")
    assert rejected["at"].endswith("train.jsonl:3")
    assert rejected["reason"]


@pytest.mark.slow(but="multi")
@each_case
def test_the_export_is_an_ordinary_model_that_answers_as_it_was_scored(request, case):
    rows = case.rows
    run = begun(case.job(request, STEPS | {"train.max_steps": 3}, test=rows))
    trained, result, task = fit(run).strategy.model.eval(), fit_and_finish(run), run.task

    batch = task.collator(run.labels, training=False).collate([task.parse(row) for row in rows])
    with torch.no_grad():
        loss, outcomes = task.evaluate(trained, batch)
        exported_loss, exported = task.evaluate(task.build_model(run.labels, run.folder.model).eval(), batch)
    predictions = approximately([outcome.fields() for outcome in outcomes])
    assert [outcome.fields() for outcome in exported] == predictions
    assert exported_loss.item() == pytest.approx(loss.item(), rel=1e-4)

    assert raytrain.evaluate(run.folder.model, rows)["loss"] == pytest.approx(result["test"]["loss"], rel=1e-4)
    predicted = raytrain.predict(run.folder.model, rows)
    assert [{name: each[name] for name in row} for each, row in zip(predicted, rows, strict=True)] == rows
    assert all("prediction" in each and "error" not in each for each in predicted)
    # These score something else than they predict: a row's own classifications, a search, or a choice of answers.
    if case.task not in ("extraction", "embedding", "preference"):
        assert [{name: each[name] for name in outcomes[0].fields()} for each in predicted] == predictions

    card = run.folder.model / "README.md"
    assert {each.stat().st_mode for each in run.folder.model.rglob("*.safetensors")} == {card.stat().st_mode}
    assert run.digests["train"] in card.read_text()
    assert f"{result['test'][result['metric']]:.4f}" in card.read_text()
    if case.task in REGISTERED:
        code, names = python_in(card), {}
        with chdir(run.folder.model), sentence_transformers() if "sentence_transformers" in code else nullcontext():
            exec(code, names)
        assert "raytrain" not in code.partition("\n")[2]
        if case.task in ("seq2seq", "causal_lm", "preference"):
            [own] = raytrain.predict(run.folder.model, [{"source": names["text"]}])
            assert names["prediction"].strip() == own["prediction"].strip()


@pytest.mark.slow(but="classification")
@each_task
def test_a_job_that_states_no_rate_or_length_learns(request, task):
    rows = (case := first_case(task)).rows[:6]
    result = fit_and_finish(run := make_run(case.job(request, train=rows, validation=rows)))
    # A new head gets enough steps to learn the rows. A pretrained model gets its usual three, one for each epoch.
    most = 0.1 if run.task.least_steps() else 0.97
    assert result["validation"]["loss"] < most * result["baseline"]["loss"]
