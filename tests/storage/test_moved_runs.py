"""A run that is used from another folder, after it was moved, or after its files have changed."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import raytrain
from raytrain import Job, UserError
from raytrain.search.state import SweepState
from raytrain.storage.checkpoints import Checkpoints
from raytrain.storage.files import read_json, write_json
from raytrain.storage.run_folder import RunFolder
from tests.release import stored
from tests.rigs.ranks import begun, finished, fit, interrupt_at
from tests.rigs.samples import approximately, command, write_jsonl
from tests.rigs.sequences import CONTRARY, ROWS, TEXTS, job_for


@pytest.fixture
def job(tmp_path, encoder, monkeypatch):
    """All its paths are relative to the folder `project`."""
    shutil.copytree(encoder(), tmp_path / "project/encoder")
    monkeypatch.chdir(tmp_path / "project")
    return job_for("single", Path(), "encoder", test=ROWS["single"], validation=ROWS["single"][:6])


def go_elsewhere(tmp_path, monkeypatch):
    """To a folder that has other rows under the same names."""
    for name in ("train", "validation", "test"):
        write_jsonl(tmp_path / f"elsewhere/{name}.jsonl", CONTRARY)
    monkeypatch.chdir(tmp_path / "elsewhere")


@pytest.mark.parametrize("moved", [None, "project", "run"])
def test_a_run_is_used_from_another_folder(tmp_path, monkeypatch, job, moved):
    folder = finished(job)
    loss, answers = read_json(folder.result)["test"]["loss"], raytrain.load(folder.path)(TEXTS)
    go_elsewhere(tmp_path, monkeypatch)
    if moved == "project":
        folder = RunFolder((tmp_path / "project").rename(tmp_path / "renamed") / "runs/run")
    elif moved == "run":  # Where the same names lead to the other rows.
        folder = RunFolder(shutil.move(folder.path, tmp_path / "elsewhere/runs/other"))
    scores = raytrain.evaluate(folder.path)
    assert (scores["loss"], scores["scored_on"]["split"]) == (pytest.approx(loss), "test")
    assert raytrain.compare(folder.path, folder.model)["scored_on"]["split"] == "test"
    step = read_json(folder.result)["model_step"]
    assert raytrain.load(Checkpoints(folder).path(step))(TEXTS) == approximately(answers)
    if moved != "run":
        done = command("train", folder.job, "--json")
        assert "already finished" in done.stderr
        assert json.loads(done.stdout)["model"] == str(folder.model)


@pytest.mark.parametrize("version", stored.FORMATS)
def test_an_earlier_releases_run_is_scored_from_another_folder(tmp_path, monkeypatch, version):
    stored.unpack(tmp_path / "project", version)
    go_elsewhere(tmp_path, monkeypatch)
    folder = next(
        each.parent
        for each in sorted(tmp_path.glob("project/finished/*/result.json"))
        if "test" in each.read_text() and read_json(each)["test"] and each.parent.name != "boundary"  # Its loss is new.
    )
    result = read_json(folder / "result.json")
    assert raytrain.evaluate(folder)["loss"] == pytest.approx(result["test"]["loss"], rel=1e-4)


def test_a_copied_run_gives_its_own_paths(tmp_path, job):
    original = finished(job)
    copied = RunFolder(shutil.copytree(original.path, tmp_path / "copies/second"))
    assert command("fetch", copied.path, tmp_path / "fetched").exit_code == 0
    assert read_json(tmp_path / "fetched/result.json")["model"] == str(copied.model)
    assert "<h1>second<" in Path(raytrain.report(copied.path)).read_text()
    result = raytrain.train(job.replace({"storage": str(tmp_path / "copies"), "name": "second"}))
    assert result["model"] == read_json(copied.result)["model"] == str(copied.model)


def test_an_edited_file_is_not_called_the_test_set_and_other_validation_rows_are_flagged(job):
    first = finished(job)
    other = {"name": "second", "data.validation": write_jsonl(Path("other.jsonl"), ROWS["single"][6:])}
    second = finished(job.replace(other))
    printed = command("compare", first.path, second.path).stdout
    assert f"Warning: {first.path} has different validation rows from {second.path}" in printed
    assert (printed.count("Warning"), "On the test set" in printed) == (1, True)
    write_jsonl(Path("test.jsonl"), CONTRARY)
    printed = command("compare", first.path, second.path).stdout
    assert ("On test.jsonl, against" in printed, "have changed since" in printed) == (True, True)
    assert raytrain.evaluate(first.path)["scored_on"] == {"files": ["test.jsonl"], "split": None}


def rename_a_label():
    write_jsonl(Path("train.jsonl"), [row | {"label": row["label"].replace("a", "z")} for row in ROWS["single"]])


@pytest.mark.parametrize("source", ["trial", "export", "rows"])
def test_a_trials_checkpoint_keeps_its_labels(job, source):
    """Earlier releases stored none with a trial."""
    run, state = begun(job), SweepState()
    state.add({"train.seed": 0})
    state.write(run.folder)
    fit(trial := replace(run, folder=run.folder.trial(1)))
    answers = raytrain.load((alone := finished(job.replace({"name": "alone"}))).checkpoints / "step-00000009")(TEXTS)
    if source != "trial":
        trial.folder.labels.unlink()
    if source == "export":
        shutil.copytree(alone.model, run.folder.model)
    rename_a_label()
    checkpoint = Checkpoints(trial.folder).path(9)
    if source == "rows":
        with pytest.raises(UserError, match=r"data.train has changed"):
            raytrain.load(checkpoint)
        write_jsonl(Path("train.jsonl"), ROWS["single"])
    assert raytrain.load(checkpoint)(TEXTS) == answers


def test_an_unfinished_runs_checkpoint_needs_no_data(job):
    interrupt_at(3, run := begun(job))
    Path("train.jsonl").unlink()
    assert list(raytrain.load(Checkpoints(run.folder).path(3))(TEXTS[0])["scores"]) == ["a", "b", "c"]


def test_an_export_of_a_users_task_holds_no_path_and_its_run_still_predicts(tmp_path, job, monkeypatch):
    (tmp_path / "words.txt").write_text("lamp")
    options = {"words": str(tmp_path / "words.txt"), "mark": "-in-house"}
    values = {
        "task": "tests.rigs.faulty:Lexical",
        "task_options": options,
        "model.name": str(Path("encoder").absolute()),
    }
    folder = finished(job.replace(values))
    assert "-in-house" not in (folder.model / "README.md").read_text()
    assert not [file.name for file in folder.model.iterdir() if bytes(tmp_path) in file.read_bytes()]
    go_elsewhere(tmp_path, monkeypatch)
    command("fetch", folder.path, "fetched")
    for model in (folder.path, folder.model, "./fetched/model", Checkpoints(folder).path(9)):
        assert raytrain.load(model)(TEXTS[0])["words"] == "lamp-in-house"
    shared = shutil.copytree(folder.model, "shared/model")
    assert raytrain.load(f"./{shared}", overrides={"task_options.words": options["words"]})(TEXTS[0])["words"]


def test_a_built_in_tasks_export_holds_no_options(job):
    folder = finished(job.replace({"task_options.customer": "Foxmere", "scaling.accelerator_type": "Thornby"}))
    assert not [
        file for file in folder.model.iterdir() for word in (b"Foxmere", b"Thornby") if word in file.read_bytes()
    ]


def test_a_run_that_stored_a_credential_opens_and_passes_it_on_nowhere(job):
    Path("words.txt").write_text("lamp")
    job = job.replace({"task": "tests.rigs.faulty:Lexical", "task_options": {"words": "words.txt", "mark": "!"}})
    folder = finished(job)
    folder.job.write_text(folder.job.read_text().replace("task_options:\n", "task_options:\n  api_key: hunter2\n"))
    record = read_json(folder.model / "raytrain.json")
    record["job"]["task_options"]["api_key"] = "hunter2"
    write_json(folder.model / "raytrain.json", record)

    assert raytrain.evaluate(folder.path)["rows"] == 15
    assert raytrain.load(Checkpoints(folder).path(9))(TEXTS[0])["words"] == "lamp!"
    written = [Path(raytrain.report(folder.path)), *Path("runs/.exported").rglob("*.json")]
    assert not [file for file in written if b"hunter2" in file.read_bytes()]
    assert command("train", folder.job).exit_code == 0
    assert "no credentials" in command("train", folder.job, "name=new").stderr
    assert raytrain.train(job)["steps"] == 9
    assert Job.load(folder.job).task_options == job.task_options
