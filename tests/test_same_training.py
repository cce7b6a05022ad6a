"""What a run chooses follows from its model and its data, and not from how its job was written."""

import sys
from types import ModuleType

import pytest

from raytrain import Job
from raytrain.tasks.registry import create_task
from tests.rigs.cases import CASES
from tests.rigs.ranks import begun, curve, interrupt_at, make_run
from tests.rigs.samples import MIXED, make_job


def training_of(job):
    """The job with all that the run chose, and its first steps."""
    interrupt_at(2, run := make_run(job))
    return run.job.model_dump(exclude={"name", "task"}), run.steps, curve(run.folder)


@pytest.mark.slow(but="new span heads")
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_an_empty_subclass_and_a_jobs_own_dump_train_as_the_original(request, monkeypatch, case):
    job = case.job(request, {"train.log_every": 1})
    monkeypatch.setitem(sys.modules, "mine", module := ModuleType("mine"))
    module.Mine = type("Mine", (type(create_task(job)),), {"__module__": "mine"})
    expected = training_of(job)
    assert len(expected[-1]) == 2 * 3
    assert training_of(Job(**job.model_dump() | {"name": "dump"})) == expected
    assert training_of(job.replace({"name": "subclass", "task": "mine:Mine"})) == expected


def test_a_runs_job_file_with_another_model_gets_that_models_choices(tmp_path, encoder, checkpoint):
    job = make_job(tmp_path, encoder(), train=MIXED)
    interrupt_at(1, first := begun(job))
    reused = make_run(Job.load(first.folder.job, ["name=other", f"model.name={checkpoint()}"])).job
    assert reused == make_run(job.replace({"name": "other", "model.name": checkpoint()})).job
    for key in ("encoder_lr", "head_lr", "epochs"):
        assert getattr(reused.train, key) != getattr(first.job.train, key)
    assert (first.job.extraction.guided, reused.extraction.guided) == (True, False)
