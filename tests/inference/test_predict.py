"""`predict`, against the libraries' own inference."""

import gzip
import json
import shutil
import signal
import subprocess
import sys
import time
import unicodedata
from contextlib import suppress

import pytest
import ray
from gliner2 import GLiNER2, Schema
from pyarrow import parquet
from transformers import pipeline

import raytrain
from raytrain import UserError
from raytrain.data import inputs
from raytrain.inference.predictor import Predictor
from raytrain.tasks.sequence.classification import ClassificationTask
from tests.rigs.ranks import fit_and_finish, make_run
from tests.rigs.samples import MIXED, SHORT, approximately, command, make_job, read_jsonl, write_jsonl
from tests.rigs.sequences import TEXTS, job_for

SCHEMA = {
    "entities": {"person": "a human being", "city": ""},
    "relations": ["works_for"],
    "structures": {
        "drink": {"fields": [{"name": "kind"}, {"name": "size", "dtype": "str", "choices": ["small", "tall"]}]}
    },
    "classifications": [{"task": "mood", "labels": ["calm", "angry"], "multi_label": True}],
}
IN_FULL = {"include_confidence": True, "include_spans": True}


@pytest.fixture(scope="module")
def classifier(tmp_path_factory, encoder):
    run = make_run(job_for("single", tmp_path_factory.mktemp("classifier"), encoder()))
    run.folder.begin("train", run.job, run.digests)
    fit_and_finish(run)
    return run.folder


@pytest.mark.parametrize("threshold", [0.5, 0.45])
def test_a_schema_for_all_rows_or_for_each_gives_what_gliner2_gives(checkpoint, threshold):
    schemas = [{"entities": ["thing"]} if index % 3 else SCHEMA for index in range(len(TEXTS))]
    rows = [
        {"text": text} | ({} if own is SCHEMA else {"schema": own}) for text, own in zip(TEXTS, schemas, strict=True)
    ]
    found = raytrain.predict(checkpoint(), rows, schema=SCHEMA, overrides={"model.threshold": threshold})
    for_gliner2 = SCHEMA | {"classifications": [SCHEMA["classifications"][0] | {"cls_threshold": threshold}]}
    asked = [Schema.from_dict(for_gliner2 if own is SCHEMA else own) for own in schemas]
    expected = GLiNER2.from_pretrained(checkpoint()).batch_extract(TEXTS, asked, threshold=threshold, **IN_FULL)
    assert found == [row | {"prediction": approximately(each)} for row, each in zip(rows, expected, strict=True)]
    assert str(expected).count("'start'") > 10


def test_an_export_is_asked_its_training_schema_whatever_answers_a_row_has(tmp_path, checkpoint):
    rows = MIXED[:2]
    run = make_run(make_job(tmp_path, checkpoint(), SHORT | {"train.max_steps": 1}, train=rows))
    fit_and_finish(run)
    in_other_words = [{"text": each["input"], "schema": each["output"]} for each in rows]
    schema = Schema.from_json((run.folder.model / "schema.json").read_text())
    expected = GLiNER2.from_pretrained(str(run.folder.model)).batch_extract(TEXTS[:2], schema, **IN_FULL)
    found = raytrain.predict(run.folder.model, rows + in_other_words)
    assert [each["prediction"] for each in found] == approximately(expected * 2)


def test_offsets_point_into_the_given_text_to_the_end_of_a_long_one(checkpoint):
    text = unicodedata.normalize("NFD", "Zoë met René in Málaga. " * 40)
    values = {"model.max_length": 64, "model.threshold": 0.01}
    [row] = raytrain.predict(checkpoint(), [{"text": text}], schema={"entities": ["a", "b"]}, overrides=values)
    spans = [span for spans in row["prediction"]["entities"].values() for span in spans]
    assert all(text[span["start"] : span["end"]] == span["text"] for span in spans)
    assert any("\u0301" in span["text"] for span in spans)
    assert max(span["end"] for span in spans) > len(text) - 30
    assert "truncated" not in row


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        (None, "give --schema"),
        ("person", "should be an object"),
        ({"entites": ["a"]}, "schema.entites"),
        ({"entities": {"a": {"threshold": 0.2}}}, "model.threshold sets one"),
        ({"entities": ["[E]"]}, "cannot be"),
        ({"relations": ["entities"], "entities": ["a"]}, "two tasks named"),
    ],
)
def test_a_bad_schema_is_that_rows_error(checkpoint, schema, message):
    bad, good = raytrain.predict(checkpoint(), [{"text": "a", "schema": schema}, {"text": "a", "schema": SCHEMA}])
    assert message in bad["error"]
    assert "prediction" in good


def test_classification_gives_what_a_pipeline_gives_also_without_raytrains_record(tmp_path, classifier):
    classify = pipeline("text-classification", str(classifier.model))
    classify.save_pretrained(tmp_path)
    expected = [{each["label"]: each["score"] for each in scores} for scores in classify(TEXTS, top_k=None)]
    for model in (classifier.path, tmp_path):
        found = raytrain.predict(model, [{"text": text} for text in TEXTS])
        assert [row["scores"] for row in found] == approximately(expected)
        assert [row["prediction"] for row in found] == [max(scores, key=scores.get) for scores in expected]


def test_bad_rows_keep_their_place_and_every_field_is_kept(tmp_path, classifier):
    lines = [
        b'{"id": 123456789012345678901234, "text": "a", "label": {"odd": 1}, "prediction": "old"}',
        b"{broken",
        b"",
        b'{"id": 3}',
        b'{"text": "\xff"}',
        json.dumps({"text": "word " * 600, "error": "mine"}).encode(),
    ]
    (tmp_path / "in.jsonl").write_bytes(b"\n".join(lines))
    done = command("predict", classifier.path, tmp_path / "in.jsonl", "-o", tmp_path / "out.jsonl")
    assert (done.exit_code, "3 have an error" in done.stdout, "1 were cut" in done.stdout) == (0, True, True)
    first, broken, lacking, undecodable, long = read_jsonl(tmp_path / "out.jsonl")
    assert list(first) == ["id", "text", "label", "input_prediction", "prediction", "scores"]
    assert (first["id"], first["input_prediction"]) == (123456789012345678901234, "old")
    assert (broken["row"], "in.jsonl:2: broken JSON" in broken["error"]) == ("{broken", True)
    assert (lacking["id"], "in.jsonl:4: the field 'text' is missing" in lacking["error"]) == (3, True)
    assert "in.jsonl:5: invalid UTF-8" in undecodable["error"]
    assert (long["truncated"], long["input_error"], "error" in long) == (True, "mine", False)


def test_tables_and_plain_text_in_and_parquet_out(tmp_path, classifier, monkeypatch):
    monkeypatch.setattr(inputs, "_CHUNK_ROWS", 1)
    (tmp_path / "a.csv").write_text("id;text\n1;first\n")
    (tmp_path / "b.txt").write_text("second, in plain text\n\nthird\n")
    write_jsonl(tmp_path / "c.jsonl", [{"id": [4], "text": "fourth", "size": 1}, {"size": 0.5, "more": {}}])
    raytrain.predict(
        classifier.path, [tmp_path / name for name in ("a.csv", "b.txt", "c.jsonl")], tmp_path / "out.parquet"
    )
    table = parquet.read_table(tmp_path / "out.parquet").to_pydict()
    assert table["text"] == ["first", "second, in plain text", "third", "fourth", None]
    assert (table["id"], table["size"][3:]) == (['"1"', None, None, "[4]", None], [1, 0.5])
    assert [sum(scores.values()) for scores in table["scores"][:4]] == pytest.approx([1] * 4)
    assert [bool(error) for error in table["error"]] == [False] * 4 + [True]


def damaged_input(folder):
    rows = "".join(json.dumps({"text": f"row {index}", "more": str(index**9) * 9}) + "\n" for index in range(1500))
    (folder / "in.jsonl.gz").write_bytes(gzip.compress(rows.encode())[:-200])
    return folder / "in.jsonl.gz"


def test_a_failure_leaves_the_old_output(tmp_path, classifier):
    (tmp_path / "out.jsonl").write_text("old")
    with pytest.raises(UserError, match="damaged"):
        raytrain.predict(classifier.path, damaged_input(tmp_path), tmp_path / "out.jsonl")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.jsonl.gz", "out.jsonl"]
    assert (tmp_path / "out.jsonl").read_text() == "old"


def test_text_and_the_faults_of_a_command(tmp_path, classifier, encoder):
    [expected] = raytrain.predict(classifier.path, [{"text": "Hello"}])
    assert json.loads(command("predict", classifier.path, "--text", "Hello").stdout) == expected
    rows, out = write_jsonl(tmp_path / "in.jsonl", [{"body": "a"}]), tmp_path / "out.jsonl"
    assert command("predict", classifier.path, rows, "-o", out, "data.fields.text=body").exit_code == 0
    for message, *arguments in [
        ("no row could be", classifier.path, rows, "-o", out),
        ("also an input", classifier.path, rows, "-o", rows),
        ("or --text alone", classifier.path, rows),
        ("ends in .jsonl", classifier.path, rows, "-o", tmp_path / "out.xlsx"),
        ("no such folder", tmp_path / "nothing", "--text", "a"),
        ("train it first", encoder(), "--text", "a"),
        ("no effect", classifier.path, "--text", "a", "train.epochs=2"),
        ("it is for extraction", classifier.path, "--text", "a", "--schema", rows),
    ]:
        done = command("predict", *arguments)
        assert (done.exit_code, message in done.stderr) == (2, True), done.stderr
    assert [sorted(row) for row in read_jsonl(out)] == [["body", "prediction", "scores"]]
    assert read_jsonl(rows) == [{"body": "a"}]


@pytest.mark.parametrize("varied", [False, True])
def test_another_schema_is_warned_of_if_training_never_varied_it(tmp_path, encoder, varied):
    values = SHORT | {"train.max_steps": 1, "extraction.augment.enabled": varied}
    run = make_run(make_job(tmp_path, encoder(), values, train=MIXED))
    fit_and_finish(run)
    other = write_jsonl(tmp_path / "schema.json", [{"entities": ["thing"]}])
    for schema, warns in ((run.folder.model / "schema.json", False), (other, not varied)):
        done = command("predict", run.folder.model, "--text", "Hello", "--schema", schema)
        assert (done.exit_code, "fixed schema" in done.stderr) == (0, warns)


def test_an_export_cannot_allow_its_own_code(tmp_path, classifier):
    model = shutil.copytree(classifier.model, tmp_path / "model")
    record, config = (json.loads((model / name).read_text()) for name in ("raytrain.json", "config.json"))
    record["job"]["model"]["trust_remote_code"] = True
    (model / "raytrain.json").write_text(json.dumps(record))
    (model / "config.json").write_text(json.dumps(config | {"auto_map": {"AutoConfig": "own.Config"}}))
    with pytest.raises(UserError, match="code of its own"):
        raytrain.predict(model, [{"text": "a"}])


@pytest.mark.usefixtures("cluster")
def test_pools_of_one_and_two_actors_give_what_one_process_gives(tmp_path, classifier):
    rows = [{"id": index, "text": TEXTS[index % len(TEXTS)]} if index % 100 else {"id": index} for index in range(900)]
    source = write_jsonl(tmp_path / "in.jsonl", rows)
    expected = raytrain.predict(classifier.path, source)
    assert raytrain.predict(classifier.path, source, overrides={"scaling.workers": 1}) == approximately(expected)
    found = raytrain.predict(classifier.path, ray.data.from_items(rows[1:]), overrides={"scaling.workers": 2})
    assert [(row["id"], row.get("scores")) for row in found] == [
        (row["id"], approximately(row.get("scores"))) for row in expected[1:]
    ]
    with pytest.raises(UserError, match="damaged"):
        raytrain.predict(classifier.path, damaged_input(tmp_path), overrides={"scaling.workers": 1})
    assert ray.is_initialized()


@pytest.mark.usefixtures("cluster")
def test_a_task_that_a_script_defines_predicts_on_actors(classifier, monkeypatch):
    mine = type("Mine", (ClassificationTask,), {"__module__": "__main__"})
    monkeypatch.setattr(sys.modules["__main__"], "Mine", mine, raising=False)
    rows, values = [{"text": text} for text in TEXTS], {"task": "__main__:Mine", "scaling.workers": 1}
    expected = raytrain.predict(classifier.path, rows)
    assert raytrain.predict(classifier.path, rows, overrides=values) == approximately(expected)
    table = raytrain.load(classifier.path, overrides=values)(ray.data.from_items(rows, override_num_blocks=1))
    assert [row["prediction"] for row in table.take_all()] == [row["prediction"] for row in expected]


@pytest.mark.parametrize("output", ["link.jsonl", "linked/rows.jsonl", "new/../rows.jsonl"])
def test_an_input_is_not_overwritten_under_another_name(classifier, tmp_path, output):
    before = (source := tmp_path / "rows.jsonl").write_text('{"text": "kept"}\n')
    (tmp_path / "link.jsonl").symlink_to(source)
    (tmp_path / "linked").symlink_to(tmp_path)
    for given, written in [(source, tmp_path / output), (tmp_path / "link.jsonl", source)]:
        with pytest.raises(UserError, match="is also an input"):
            raytrain.predict(classifier.path, given, written)
    assert len(source.read_text()) == before


@pytest.mark.parametrize("text", ["it\x92s", "café", "\x7f"])
def test_a_text_is_answered_in_valid_json(classifier, text):
    printed = command("predict", classifier.path, "--text", text).stdout
    assert json.loads(printed)["text"] == text
    assert (text in printed) == text.isprintable()


@pytest.mark.slow
def test_sigterm_leaves_no_draft_behind(classifier, tmp_path):
    write_jsonl(source := tmp_path / "rows.jsonl", [{"text": TEXTS[0]}] * 50_000)
    arguments = [sys.executable, "-m", "raytrain", "predict", classifier.path, source, "-o", tmp_path / "out/a.jsonl"]
    with subprocess.Popen(arguments) as process:
        while process.poll() is None and not list(tmp_path.glob("out/*")):
            time.sleep(0.05)
        process.terminate()
    assert process.returncode == 130
    assert not list(tmp_path.glob("out/*"))


def test_an_interrupt_that_a_library_discards_still_stops_predict(classifier, tmp_path, monkeypatch):
    predict = Predictor.__call__

    def discarding(self, lines):
        with suppress(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
        return predict(self, lines)

    monkeypatch.setattr(Predictor, "__call__", discarding)
    with pytest.raises(KeyboardInterrupt):
        raytrain.predict(classifier.path, [{"text": TEXTS[0]}], output=tmp_path / "out/a.jsonl")
    assert not list(tmp_path.glob("out/*"))
