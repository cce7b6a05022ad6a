"""A job that names no model. Local folders with the names of the hub's models stand for them."""

import shutil
from contextlib import chdir

import pytest

import raytrain
from raytrain import Job, UserError
from raytrain.cluster.connection import Connection
from raytrain.commands.submit import pack_job
from raytrain.search.state import SweepState
from raytrain.storage.run_folder import RunFolder
from tests.rigs.ranks import begun, finished, interrupt_at
from tests.rigs.samples import MIXED, write_jsonl

NEW, OLD = "fastino/gliner2.5-base-v1", "fastino/gliner2-base-v1"


class WouldTrain(Exception):
    pass


@pytest.fixture
def job(tmp_path, monkeypatch, checkpoint):
    def start(_):
        raise WouldTrain

    monkeypatch.setattr(Connection, "start", start)
    monkeypatch.chdir(tmp_path)
    shutil.copytree(checkpoint(), OLD)
    rows = write_jsonl(tmp_path / "rows.jsonl", MIXED)
    return Job(storage=tmp_path / "runs", data={"train": rows, "validation": rows}, train={"max_steps": 2})


def model_taken(command, job):
    """Runs the command until it would start Ray, and returns the model in the run's `job.yaml`."""
    with pytest.raises(WouldTrain):
        command(job)
    return RunFolder.of(job).read_stated_job().model.name


def test_a_new_run_takes_the_default_and_names_it(job):
    shutil.copytree(OLD, NEW)
    assert model_taken(raytrain.train, job) == NEW


def test_a_revision_stays_with_the_default(job):
    resolved = job.replace({"model.revision": "abc"}).resolved()
    assert (resolved.model.name, resolved.model.revision) == (NEW, "abc")
    assert resolved.replace({"model.name": OLD}).model.revision == "auto"


def test_a_run_of_the_earlier_default_is_resumed_finished_and_extended(job):
    earlier = job.replace({"model.name": OLD})
    interrupt_at(1, begun(earlier))
    assert raytrain.check(job)["plan"]["steps"] == 2
    assert model_taken(raytrain.train, job) == model_taken(raytrain.train, Job(**job.model_dump())) == OLD
    result = finished(earlier).read_result()
    assert raytrain.train(job) == result
    assert model_taken(raytrain.train, job.replace({"train.max_steps": 4})) == OLD
    assert RunFolder.of(job).read_job().train.max_steps == 4


def test_a_sweep_of_the_earlier_default_goes_on(job):
    assert model_taken(raytrain.tune, job.replace({"model.name": OLD})) == OLD
    SweepState.read(folder := RunFolder.of(job)).write(folder)  # As its first trial would.
    assert model_taken(raytrain.tune, job) == OLD


@pytest.mark.parametrize(("began_with", "named"), [(OLD, NEW), ("other", "auto")])
def test_another_model_makes_a_different_run(job, began_with, named):
    for name in (NEW, "other"):
        shutil.copytree(OLD, name)
    interrupt_at(1, begun(job.replace({"model.name": began_with})))
    with pytest.raises(UserError, match=f"holds a different run:\n  model.name: {began_with} -> {NEW}"):
        raytrain.train(job.replace({"model.name": named}))


def test_submit_leaves_the_choice_to_the_cluster(job, tmp_path):
    interrupt_at(1, begun(job.replace({"model.name": OLD})))
    pack_job(job, tmp_path / "packed")
    with chdir(tmp_path / "packed"):
        assert model_taken(raytrain.train, Job.load("submitted-job.yaml")) == OLD


@pytest.mark.parametrize("task", ["causal_lm", "seq2seq"])
def test_a_task_that_writes_text_has_no_default_model(tmp_path, task):
    with pytest.raises(raytrain.UserError, match=f"{task} has no default model; name one"):
        raytrain.check({"task": task, "storage": str(tmp_path), "data.train": "a"})
