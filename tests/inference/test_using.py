"""A trained model in use: as a table, kept in memory, and handed on."""

import csv
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd
import pytest
import ray
import yaml

import raytrain
from raytrain import UserError
from tests.rigs.ranks import finished
from tests.rigs.samples import MIXED, approximately, command, make_job, read_jsonl, write_jsonl
from tests.rigs.sequences import ROWS, TEXTS, job_for

BARE = [{"text": text} for text in TEXTS]


@pytest.fixture(scope="module")
def run(tmp_path_factory, encoder):
    return finished(job_for("single", tmp_path_factory.mktemp("classifier"), encoder(), validation=ROWS["single"]))


def read_csv(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_a_table_has_the_label_and_its_confidence_and_no_formula(run, tmp_path):
    texts = ["=SUM(A1)", " @x", "-2+3", "\tcmd", 'a,"b"\r\nü', "-5"]
    rows = [*({"text": text, "confidence": -1.5} for text in texts), {"=late": [1]}]
    data, table = write_jsonl(tmp_path / "in.jsonl", rows), tmp_path / "out.csv"
    assert command("predict", run.path, data, "-o", table, "--top-k", 2).exit_code == 0
    *found, bad = read_csv(table)
    assert [each["text"] for each in found] == [*(f"'{text}" for text in texts[:4]), *texts[4:]]
    assert (bad["'=late"], bad["prediction"], bad["error"].startswith(f"{data}:7: ")) == ("[1]", "", True)
    command("predict", run.path, data, "-o", tmp_path / "out.jsonl", "--top-k", 2)
    for cells, row, top in zip(
        found, raytrain.predict(run.path, data), read_jsonl(tmp_path / "out.jsonl"), strict=False
    ):
        best = sorted(row["scores"].items(), key=lambda each: -each[1])
        assert (cells["prediction"], float(cells["confidence"])) == best[0]
        assert (cells["label_2"], float(cells["confidence_2"]), cells["input_confidence"]) == (*best[1], "-1.5")
        assert [(each["label"], each["confidence"]) for each in top["top"]] == best[:2]


def test_a_loaded_model_answers_as_predict_does_and_needs_its_files_no_more(tmp_path, encoder):
    folder = finished(job_for("single", tmp_path, encoder(), {"train.max_steps": 1}))
    expected, model = raytrain.predict(folder.path, BARE), raytrain.load(folder.path)
    folder.path.rename(tmp_path / "gone")
    assert model(TEXTS) == model(iter(BARE)) == expected
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(model, TEXTS)) == approximately(expected)
    assert model(pd.DataFrame(BARE)) == model(Path(write_jsonl(tmp_path / "rows.jsonl", BARE))) == expected
    assert model([]) == []
    assert "data:2: the field 'text' is missing" in model(["a", {}])[1]["error"]
    for given, message in (({}, "'text' is missing"), (3, "not a int"), (b"a", "not a bytes")):
        with pytest.raises(UserError, match=message):
            model(given)


def test_every_function_takes_overrides_and_paths_in_the_same_forms(run, tmp_path):
    forms = [{"model.max_length": 4}, {"model": {"max_length": 4}}, ["model.max_length=4"]]
    for overrides in forms:
        assert raytrain.load(run.path, overrides=overrides)(TEXTS[0])["truncated"]
        assert raytrain.predict(run.path, BARE, overrides=overrides)[0]["truncated"]
    stored = yaml.safe_load(run.job.read_text()) | {"name": "other"}
    (file := tmp_path / "job.yaml").write_text(yaml.safe_dump(stored))
    for job, overrides in zip([file, stored, raytrain.Job.load(file)], forms, strict=True):
        assert raytrain.check(job, overrides=overrides)["data"]["train"]["tokens"]["max"] == 4


def test_top_k_is_refused_without_labels_to_rank(checkpoint):
    with pytest.raises(UserError, match="this model's task is extraction"):
        raytrain.load(checkpoint(), top_k=2)


def test_a_dataset_gives_a_dataset(cluster, run):
    rows = [{"id": index, "text": text, "error": index} for index, text in enumerate([*TEXTS, None])]
    model = raytrain.load(run.path)
    predicted = model(ray.data.from_items(rows, override_num_blocks=2))
    assert isinstance(predicted, ray.data.Dataset)
    *found, bad = sorted(predicted.take_all(), key=lambda row: row["id"])
    assert [{name: each[name] for name in ("text", "prediction", "scores")} for each in found] == approximately(
        model(TEXTS)
    )
    assert [(each["error"], each["input_error"]) for each in found] == [(None, index) for index in range(len(TEXTS))]
    assert (bad["prediction"], "the field 'text' is missing" in bad["error"]) == (None, True)


def test_an_exports_card_and_record_hold_no_path(tmp_path, encoder):
    values = {"train.max_steps": 1, "task_options.more": [str(tmp_path / "words.txt"), "a/b"]}
    job = make_job(tmp_path, encoder(), values, train=MIXED, test=MIXED)
    model = finished(job.replace({"data.validation": {"a": job.data.train}})).model
    for name in ("README.md", "raytrain.json"):
        assert str(tmp_path.parent) not in (model / name).read_text()
    assert "- train.jsonl" in (model / "README.md").read_text()
    assert "words.txt" not in (model / "README.md").read_text()
