import json
import runpy
import subprocess
import sys

import jsonschema
import pytest

from raytrain import Job, UserError
from raytrain.data.sources import split_files
from raytrain.job.keys import dotted_fields
from raytrain.job.yaml_file import read_mapping
from raytrain.tasks.registry import create_task
from tests.rigs.samples import ROOT, command, read_jsonl


def load(tmp_path, text, *overrides):
    (tmp_path / "job.yaml").write_text(text)
    return Job.load(tmp_path / "job.yaml", overrides)


def test_scientific_notation_is_a_number_in_files_and_overrides(tmp_path):
    job = load(tmp_path, "data: {train: a}\ntrain: {encoder_lr: 1e-5}", "train.head_lr=3E-4")
    assert (job.train.encoder_lr, job.train.head_lr) == (1e-5, 3e-4)


def test_overrides_are_enough_without_a_file():
    job = Job.load(None, ["data.train=*.jsonl", "name=2026-01-31", "tune.space.train.head_lr={uniform: [0, 1]}"])
    assert (job.data.train, job.name) == (["*.jsonl"], "2026-01-31")
    assert job.tune.space["train.head_lr"].uniform == [0, 1]


@pytest.mark.parametrize("typed", ["2.10", "007", "1e3", "0x1F", "1_000", "12:30", "no", "True"])
def test_a_key_that_takes_text_keeps_it_as_typed(tmp_path, typed):
    overridden = Job.load(None, ["data.train=a", f"name={typed}", f"classification.labels=[01, {typed}]"])
    written = load(tmp_path, f"data: {{train: a}}\nname: {typed}\nclassification:\n  labels: [01, {typed}]")
    assert (written.name, written.classification.labels) == (typed, ["01", typed])
    assert overridden == written == load(tmp_path, written.to_yaml())


def test_searched_values_and_names_of_sets_are_kept_as_typed_too(tmp_path):
    job = load(tmp_path, "data: {train: 010, validation: {2024: 1.50}}", "tune.space.seq2seq.prefix={choice: [1.0, 2]}")
    assert (job.data.train, job.data.validation) == (["010"], {"2024": ["1.50"]})
    assert job.tune.space["seq2seq.prefix"].choice == ["1.0", "2"]
    assert load(tmp_path, "data: {train: a, validation: 0.10}").data.validation == 0.1


def test_a_job_survives_being_written(tmp_path):
    job = Job.load(ROOT / "jobs" / "sweep.yaml", ["name='1e5'", "train.warmup=20"])
    assert load(tmp_path, job.to_yaml()) == job


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "train:\n  encoder_rl: 1",
            r"job.yaml:3: train.encoder_rl: unknown key; did you mean 'train.encoder_lr'",
        ),
        ("batch_size: 8", r"job.yaml:2: batch_size: unknown key; did you mean 'train.batch_size'"),
        ("trian: {epochs: 1, seed: 1}", r"did you mean 'train'"),
        ("train.epochs: 1", r"nested sections"),
        ("train: {epochs: many}", r"job.yaml:2: train.epochs: should be a valid integer, .*'auto' \(got 'many'\)"),
        ("train: {epochs: true}", r"train.epochs: should be a valid integer"),
        ("train: {head_lr: .nan}", r"train.head_lr: should be"),
        ("train: {eval_every: 0}", r"train.eval_every: should be greater than 0, or should be 'epoch'"),
        ("name: a\nname: b", r"job.yaml:3: 'name' is already set at .*job.yaml:2"),
        ("task: CLASSIFICATION", r"did you mean 'classification'"),
        ("train:\n  epochs:\u00a02", r"job.yaml:3: the line has a no-break space"),
        ("train:\n\u00a0\u00a0epochs: 2", r"job.yaml:3: the line has a no-break space"),
        ("name: ../up", r"no slash"),
        ("train:\n\tepochs: 1", r"job.yaml:3: not valid YAML"),
        ("a: &a [*a]", r"more than 10,000 values"),
        ("tune: {space: {train.haed_lr: {uniform: [0, 1]}}}", r"did you mean 'train.head_lr'"),
        ("tune: {space: {train.head_lr: [0, 1]}}", r"tune.space.train.head_lr: give one of log_uniform"),
        ("tune: {space: {train.head_lr: {log_uniform: [0, 1]}}}", r"above 0"),
    ],
)
def test_a_bad_job_is_explained(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        load(tmp_path, "data: {train: a}\n" + text)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([], "data.train: this key is required"),
        (["data.train=a", "scaling.worker=2"], "did you mean 'scaling.workers'"),
        (["data.train"], "write key=value"),
    ],
)
def test_a_bad_override_is_explained(overrides, message):
    with pytest.raises(UserError, match=message):
        Job.load(None, overrides)


@pytest.mark.parametrize(
    "path",
    sorted(path for path in (ROOT / "jobs").glob("*.yaml") if path.stem not in ("rayjob", "runtime-env")),
    ids=lambda path: path.name,
)
def test_shipped_jobs_load_and_find_their_data(path, monkeypatch):
    monkeypatch.chdir(ROOT)
    job = Job.load(path)
    files = [file for own in split_files(job).values() for _, file in own]
    assert len(files) == 3
    assert all(create_task(job).parse(record) for file in files for record in read_jsonl(file))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["task=token_classification", "data.fields.text=[a, b]"], "token_classification reads one field"),
        (["model.trust_remote_code=true"], "extraction takes only encoders"),
        (["task=seq2seq", "model.name=transformer", "seq2seq.heads=7"], "a multiple of seq2seq.heads"),
        (["task=regression", "data.preset=tnews"], "tnews is for the task classification"),
        (["data.preset=code_to_name"], "code_to_name is for the task seq2seq"),
    ],
)
def test_a_task_refuses_a_job_that_it_cannot_run(overrides, message):
    with pytest.raises(UserError, match=message):
        Job.load(None, ["data.train=a", *overrides])


def test_reading_a_job_imports_no_slow_library_and_no_task_of_the_users():
    code = (
        "import sys, raytrain.cli; raytrain.Job.load(None, ['data.train=a', 'task=not_installed:Mine']);"
        "print(*{'numpy', 'pyarrow', 'torch', 'transformers'} & sys.modules.keys())"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout.split() == []


def test_the_job_reference_is_current():
    reference = runpy.run_path(ROOT / "docs" / "job_reference.py")
    assert reference["PAGE"].read_text(encoding="utf-8") == reference["render"](), "run `make docs`"


def test_the_json_schema_takes_the_shipped_jobs_and_no_wrong_key():
    schema = json.loads(command("schema").stdout)
    for name in ("quickstart", "sweep", "seq2seq"):
        jsonschema.validate(read_mapping(ROOT / "jobs" / f"{name}.yaml")[0], schema)
    with pytest.raises(jsonschema.ValidationError, match="epoch"):
        jsonschema.validate({"data": {"train": "a"}, "train": {"epoch": 1}}, schema)


def test_the_table_of_other_trainers_arguments_names_real_ones():
    from gliner2.training.trainer import TrainingConfig
    from transformers import Seq2SeqTrainingArguments

    known = [
        TrainingConfig.__dataclass_fields__,
        Seq2SeqTrainingArguments.__dataclass_fields__,
        dict(dotted_fields(Job)),
    ]
    rows = [line.split("|")[1:4] for line in (ROOT / "docs/switching.md").read_text().splitlines() if line[:2] == "| "]
    named = [
        (name, own) for row in rows[1:] for cell, own in zip(row, known, strict=True) for name in cell.split("`")[1::2]
    ]
    assert len(named) > 100
    assert [name for name, own in named if name not in own and name != "gliner2"] == []
