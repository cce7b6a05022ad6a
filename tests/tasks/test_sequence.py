"""Classification, regression and multiple choice, against transformers' own forward pass."""

import shutil

import pytest
import torch
from transformers import AutoModelForMultipleChoice, AutoModelForSequenceClassification, AutoTokenizer, pipeline

from raytrain import UserError, predict
from raytrain.storage.files import read_json, write_json
from raytrain.tasks import Counts
from raytrain.training.batches import local_loader
from tests.rigs.models import FAMILIES
from tests.rigs.ranks import ALONE, fit_and_finish, make_run
from tests.rigs.samples import read_jsonl
from tests.rigs.sequences import PAIRS, ROWS, TEXTS, job_for


def reference_output(run, model, tokenizer, record):
    """transformers' loss and logits for one row, unpadded."""
    row = run.task.parse(record)
    encoded = (
        tokenizer(*map(list, zip(*row.sequences, strict=True)), padding=True, return_tensors="pt")
        if row.sequences[0][1]
        else tokenizer(row.shown, return_tensors="pt")
    )
    if getattr(model.config, "type_vocab_size", 0) < 2:
        del encoded["token_type_ids"]
    shape = (lambda tensor: tensor[None]) if "choices" in record else (lambda tensor: tensor)
    labels = run.task.targets([row], run.labels)[0]
    labels = labels.float() if labels.is_floating_point() else labels
    return model(**{name: shape(tensor) for name, tensor in encoded.items()}, labels=labels)


def load_export(run):
    kind = AutoModelForMultipleChoice if run.job.task == "multiple_choice" else AutoModelForSequenceClassification
    return kind.from_pretrained(run.folder.model), AutoTokenizer.from_pretrained(run.folder.model)


@pytest.mark.parametrize(
    ("family", "kind"),
    [
        *((family, kind) for family in FAMILIES for kind in ("single", "multiple_choice")),
        ("bert", "multi"),
        ("bert", "regression"),
    ],
)
def test_the_loss_and_gradients_are_those_of_transformers(tmp_path, encoder, family, kind):
    values = {"model.dropout": 0.0, "train.batch_size": 15, "regression.standardize": False}  # As transformers trains.
    run = make_run(job_for(kind, tmp_path, encoder(family), values))
    ours = run.task.build_model(run.labels).train()
    run.task.export(ours.state_dict(), run.labels, run.folder.model)
    [batches] = local_loader(run, ALONE)(range(1, 2))
    loss = sum(ours(batch.inputs) for batch in batches)
    theirs, tokenizer = load_export(run)
    expected = sum(reference_output(run, theirs, tokenizer, record).loss for record in ROWS[kind])
    (loss + expected).backward()
    assert loss.item() == pytest.approx(expected.item(), rel=1e-4)
    gradients = [{name: each.grad for name, each in model.named_parameters()} for model in (ours, theirs)]
    own = {name: each for name, each in gradients[0].items() if not name.startswith("pooling.")}  # A layer there.
    torch.testing.assert_close(own, {name: gradients[1][name] for name in own}, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("kind", ROWS)
def test_the_export_has_the_tested_loss_in_transformers(tmp_path, encoder, kind):
    run = make_run(job_for(kind, tmp_path, encoder(), test=ROWS[kind]))
    result = fit_and_finish(run)
    model, tokenizer = load_export(run)
    losses = [reference_output(run, model, tokenizer, record).loss.item() for record in ROWS[kind]]
    assert result["test"]["loss"] == pytest.approx(sum(losses) / len(losses), rel=1e-4)


@pytest.mark.parametrize("values", [{}, {"train.lora.rank": 2}, {"train.freeze": "encoder"}], ids=str)
def test_a_pipeline_predicts_the_same_also_for_rows_without_labels(tmp_path, encoder, values):
    run = make_run(job_for("single", tmp_path, encoder(), values, test=PAIRS))
    assert fit_and_finish(run)["test"] == {"rows": 0}
    expected = pipeline("text-classification", str(run.folder.model))(PAIRS)
    predicted = read_jsonl(run.folder.predictions)
    assert [each["prediction"] for each in predicted] == [each["label"] for each in expected]
    assert [max(each["scores"].values()) for each in predicted] == pytest.approx(
        [each["score"] for each in expected], abs=1e-5
    )


def test_labels_are_names_and_an_unseen_one_is_reported(tmp_path, encoder):
    train = [{"q": "a", "y": 10}, {"q": "b", "y": "10"}, {"q": "c", "y": 9}]
    values = {"data.fields": {"text": "q", "label": "y"}}
    run = make_run(job_for("single", tmp_path, encoder(), values, train=train, validation=[*train, {"q": "d", "y": 3}]))
    result = fit_and_finish(run)
    assert load_export(run)[0].config.id2label == {0: "9", 1: "10"}
    assert result["data"]["validation"]["lost_labels"] == {"unseen in training": 1}
    assert result["validation"]["per_label"]["3"]["missed"] == 1


def test_class_weights_and_smoothing_are_torchs(tmp_path, encoder):
    values = {"classification": {"class_weights": "balanced", "label_smoothing": 0.2}, "model.dropout": 0.0}
    run = make_run(job_for("single", tmp_path, encoder(), values, train=ROWS["single"][:4]))
    [[batch]] = local_loader(run, ALONE)(range(1, 2))
    loss, logits = run.task.build_model(run.labels)(batch.inputs, predict=True)
    weights = torch.tensor([2 / 3, 4 / 3, 4 / 3])
    expected = torch.nn.functional.cross_entropy(
        logits, batch.inputs.targets, weights, reduction="sum", label_smoothing=0.2
    )
    assert loss.item() == pytest.approx(expected.item())


@pytest.mark.parametrize(
    ("settings", "odds"),
    [
        ({}, [11.5 / 4.5, 7.5 / 8.5, 3.5 / 12.5]),
        ({"labels": ["a", "b", "c", "d"]}, [11.5 / 4.5, 7.5 / 8.5, 3.5 / 12.5, 0.5 / 15.5]),
        ({"class_weights": {"c": 5}}, [11.5 / 4.5, 7.5 / 8.5, 17.5 / 12.5]),
        ({"label_smoothing": 0.5}, [9.75 / 6.25, 7.75 / 8.25, 5.75 / 10.25]),
    ],
)
def test_a_fresh_multi_label_head_starts_at_the_labels_odds(tmp_path, encoder, settings, odds):
    run = make_run(job_for("multi", tmp_path, encoder(), {"classification": settings}))
    assert run.task.build_model(run.labels).classifier.bias.exp().tolist() == pytest.approx(odds, rel=1e-5)


def test_a_trained_multi_label_head_keeps_its_bias(tmp_path, encoder):
    first = make_run(job_for("multi", tmp_path / "a", encoder()))
    fit_and_finish(first)
    second = make_run(job_for("multi", tmp_path / "b", first.folder.model, train=ROWS["multi"][:4]))
    assert second.task.build_model(second.labels).classifier.bias.equal(load_export(first)[0].classifier.bias)


def test_scores_worked_by_hand(tmp_path, encoder):
    run, counts = make_run(job_for("single", tmp_path / "a", encoder())), Counts()
    for gold, found in ["aa", "aa", "ab", "bb", "ba", "cc"]:
        logits = torch.tensor([[float(name == found) for name in "abc"]])
        row = run.task.parse({"text": "", "label": gold})
        counts += run.task.outcome(row, logits, run.task.head_settings(run.labels)).counts
    scores = run.task.metrics(counts, run.labels)
    assert [scores[name] for name in ("accuracy", "macro_f1", "mcc")] == pytest.approx(
        [4 / 6, (2 / 3 + 1 / 2 + 1) / 3, 10 / 22]
    )

    task, counts = make_run(job_for("regression", tmp_path / "b", encoder())).task, Counts()
    for gold, found in [(1, 1.0), (2, 4.0), (2, 2.0), (10, 5.0)]:
        counts += task.outcome(task.parse({"text": "", "label": gold}), torch.tensor([[found]]), {}).counts
    errors = {"rmse": (29 / 4) ** 0.5, "mae": 7 / 4, "r2": 1 - 29 / 52.75}
    assert task.metrics(counts, None) == pytest.approx({"pearson": 18 / 527.5**0.5, "spearman": 0.9**0.5} | errors)


@pytest.mark.parametrize(
    ("preset", "record", "texts"),
    [
        ("afqmc", {"sentence1": "甲", "sentence2": "乙"}, ("甲", "乙")),
        ("cmnli", {"sentence1": "甲", "sentence2": "乙"}, ("甲", "乙")),
        ("ocnli", {"sentence1": "甲", "sentence2": "乙", "genre": "news"}, ("甲", "乙")),
        ("tnews", {"sentence": "甲", "label_desc": "news_world", "keywords": ""}, ("甲", None)),
        ("iflytek", {"sentence": "甲", "label_des": "打车"}, ("甲", None)),
        ("csl", {"abst": "甲", "keyword": ["乙", "丙"]}, ("乙; 丙", "甲")),
        (
            "cluewsc2020",
            {
                "text": "小猫说它饿了",
                "target": {"span1_index": 0, "span1_text": "小猫", "span2_index": 3, "span2_text": "它"},
            },
            ("_小猫_说[它]饿了", None),
        ),
    ],
)
def test_clue_presets(tmp_path, encoder, preset, record, texts):
    undecided = [record | {"label": "-"}] if preset.endswith("nli") else []
    rows = [record | {"label": "0"}, *undecided, record | {"label": "1"}]
    run = make_run(job_for("single", tmp_path, encoder(), {"data.preset": preset}, train=rows, test=[record]))
    assert run.task.parse(record).sequences == [texts]
    assert (run.corpus.splits["train"].rows, run.corpus.splits["train"].findings.rejected) == (2, len(undecided))


@pytest.mark.parametrize(
    ("kind", "record", "message"),
    [
        ("single", {"sentence": "a", "label": "a"}, "'text' is missing .the row has 'sentence', 'label'"),
        ("single", {"text": "a"}, "'label' is missing or null"),
        ("single", {"text": 5, "label": "a"}, "'text' should be text, not 5"),
        ("single", {"text": "a", "label": 0.5}, "a name or a whole number, not 0.5"),
        ("regression", {"text": "a", "label": "NaN"}, 'a finite number, not "NaN"'),
        ("multiple_choice", {"context": "a", "choices": ["b", "c"], "label": 2}, "index from 0 to 1, not 2"),
        ("multiple_choice", {"context": "a", "choices": ["1", "2"], "label": "1"}, "may be a choice or an index"),
        ("multiple_choice", {"context": "a", "choices": "bc", "label": 0}, "a list of two or more texts"),
    ],
)
def test_a_bad_row_is_named(tmp_path, encoder, kind, record, message):
    with pytest.raises(UserError, match=f"train.jsonl:3: .*{message}"):
        make_run(job_for(kind, tmp_path, encoder(), train=[*ROWS[kind][:2], record]))


def test_a_models_own_code_runs_only_when_asked_for(tmp_path, encoder, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder, mark = shutil.copytree(encoder(), tmp_path / "own"), tmp_path / "it ran"
    code = f"import transformers\nopen({str(mark)!r}, 'w')\nclass Own(transformers.BertForSequenceClassification): ..."
    (folder / "own.py").write_text(code)
    config = read_json(folder / "config.json") | {"auto_map": {"AutoModelForSequenceClassification": "own.Own"}}
    write_json(folder / "config.json", config)
    job = job_for("single", tmp_path, str(folder), test=ROWS["single"])
    with pytest.raises(UserError, match=r"runs only with model.trust_remote_code"):
        make_run(job)
    assert not mark.exists()
    assert fit_and_finish(make_run(job.replace({"model.trust_remote_code": True})))["test"]["rows"] == len(TEXTS)
    assert mark.exists()


def test_stored_predictions_do_not_grow_with_the_number_of_classes(tmp_path, encoder):
    rows = [{"text": f"row {number}", "label": f"class {number}"} for number in range(300)]
    run = make_run(job_for("single", tmp_path, encoder(), {"train.max_steps": 1}, train=rows, test=rows[:3]))
    fit_and_finish(run)
    for stored, served in zip(read_jsonl(run.folder.predictions), predict(run.folder.model, rows[:3]), strict=True):
        assert (stored["prediction"], len(served["scores"])) == (served["prediction"], 300)
        assert list(stored["scores"].values()) == pytest.approx(sorted(served["scores"].values(), reverse=True)[:20])
