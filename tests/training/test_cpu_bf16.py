"""On a CPU that has bf16, the default precision takes the steps in it, and scores in fp32."""

import pytest
import torch
from transformers import AutoConfig, AutoModel, AutoTokenizer

from raytrain.training import precision
from raytrain.training.model_setup import build_model
from raytrain.training.precision import Precision
from tests.rigs.cases import CASES, REGISTERED, first_case
from tests.rigs.ranks import ALONE, Ranks, curve, fit, fit_and_finish, interrupt_at, make_run
from tests.rigs.samples import SHORT, make_job

STEPS = SHORT | {"train.max_steps": 4, "train.batch_size": 7}
CLASSIFICATION = first_case("classification")


def have_bf16(patch, *, has=True):
    """A CPU without it emulates it, which is quick enough for models this narrow."""
    patch.setattr(precision, "cpu_has_bf16", lambda: has)
    patch.setattr(precision, "_LEAST_WIDTH", 0)


@pytest.mark.slow(but="classification")
@pytest.mark.parametrize(
    "case", [*map(first_case, REGISTERED), CASES["new boundary heads"]], ids=[*REGISTERED, "boundary"]
)
def test_it_follows_fp32_resumes_exactly_and_is_scored_as_its_export(request, monkeypatch, case):
    have_bf16(monkeypatch)
    job = case.job(request, STEPS, validation=case.rows[:6], test=case.rows[:6])
    whole, broken = make_run(job), make_run(job.replace({"name": "broken"}))
    exact = make_run(job.replace({"name": "exact", "train.precision": "fp32"}))
    result = fit_and_finish(whole)
    interrupt_at(2, broken)
    fit(broken)
    fit(exact)
    assert curve(broken.folder) == curve(whole.folder) != curve(exact.folder)
    assert curve(whole.folder, "loss")[0] == pytest.approx(curve(exact.folder, "loss")[0], rel=0.03, abs=0.01)
    assert result["validation"]["loss"] == pytest.approx(result["test"]["loss"], rel=1e-5)


def test_a_run_that_began_in_fp32_goes_on_in_it(request, monkeypatch):
    job = CLASSIFICATION.job(request, STEPS)
    whole, moved = make_run(job), make_run(job.replace({"name": "moved"}))
    have_bf16(monkeypatch, has=False)
    fit(whole)
    interrupt_at(2, moved)
    have_bf16(monkeypatch)
    fit(moved)
    assert curve(moved.folder) == curve(whole.folder)


@pytest.mark.parametrize(("width", "dtype"), [(128, torch.float32), (256, torch.bfloat16)])
def test_a_narrow_model_stays_in_fp32(tmp_path, encoder, monkeypatch, width, dtype):
    monkeypatch.setattr(precision, "cpu_has_bf16", lambda: True)
    config = AutoConfig.from_pretrained(encoder(), hidden_size=width, intermediate_size=4 * width)
    AutoModel.from_config(config).save_pretrained(folder := tmp_path / "encoder")
    AutoTokenizer.from_pretrained(encoder()).save_pretrained(folder)
    run = make_run(make_job(tmp_path, str(folder), {"task": "classification"}, train=CLASSIFICATION.rows))
    assert Precision.for_training(run.job, ALONE, build_model(run.task, run.labels)).dtype == dtype


def fit_with_bf16(run, world):
    """Under the name `mixed`, only the first rank's CPU has it."""
    with pytest.MonkeyPatch.context() as patch:
        have_bf16(patch, has=world.leads or run.job.name != "mixed")
        trainer = fit(run, world)
    dtype = trainer.strategy.precision.dtype
    trainer.release()
    return dtype


@pytest.mark.slow
def test_workers_take_it_only_if_all_have_it_and_then_follow_a_lone_one(request):
    job = CLASSIFICATION.job(request, STEPS | {"model.dropout": 0.0}, validation=CLASSIFICATION.rows[:3])
    fit_with_bf16(alone := make_run(job), ALONE)
    with Ranks(2) as pair:
        assert pair(fit_with_bf16, make_run(job.replace({"name": "mixed"}))) == [torch.float32] * 2
        for strategy in ("ddp", "fsdp", "zero2", "zero3"):
            run = make_run(job.replace({"name": strategy, "scaling.strategy": strategy}))
            assert pair(fit_with_bf16, run) == [torch.bfloat16] * 2
            assert curve(run.folder, "loss") == pytest.approx(curve(alone.folder, "loss"), rel=0.02)
