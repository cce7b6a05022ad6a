"""What a sweep asks of a trial's training: to end in time, and to be averaged with others."""

import pytest
from safetensors.torch import load_file

from raytrain.storage.checkpoints import Checkpoints
from raytrain.training.average import export_best_average
from raytrain.training.batches import local_loader
from raytrain.training.loop import Trainer
from raytrain.training.variants import Variants
from tests.rigs.ranks import ALONE, curve, fit, make_run
from tests.rigs.sequences import ROWS, job_for


def test_a_run_that_is_out_of_time_cools_down_and_ends_with_a_scored_checkpoint(tmp_path, encoder):
    values = {"train.max_steps": 1000, "train.warmup": 0, "train.schedule": "constant", "train.eval_every": 1000}
    run = make_run(job_for("regression", tmp_path, encoder(), values, validation=ROWS["regression"]))
    trainer = Trainer(run, ALONE, lambda event: None)
    trainer.stopwatch.steps_after = lambda step, seconds: 40 - step
    progress = trainer.fit(local_loader(run, ALONE))
    assert (progress.step, progress.best_step, trainer.is_cut_short) == (40, 40, True)
    assert Checkpoints(run.folder).last_step() == 40
    rates = curve(run.folder, "encoder_lr")
    assert rates[:32] == [rates[0]] * 32
    assert rates[32:] == sorted(set(rates[32:]), reverse=True)
    assert rates[-1] == pytest.approx(rates[0] / 10)

    late = Trainer(run := make_run(run.job.replace({"name": "late"})), ALONE, print, seconds_left=lambda: 0)
    assert late.fit(local_loader(run, ALONE)).best_step == 3, "two steps tell its pace"


@pytest.mark.parametrize("helps", [True, False])
def test_the_mean_of_the_best_trials_is_exported_only_if_it_scores_higher(tmp_path, encoder, helps):
    run = make_run(job_for("regression", tmp_path, encoder(), {"train.metric": "loss"}, validation=ROWS["regression"]))
    variants, rates = Variants([({}, run)]), [3e-3, 1e-5] if helps else [1e-5, 3e-3]
    trials = [variants.of_trial(number, {"train.head_lr": rate}, None) for number, rate in enumerate(rates, 1)]
    ends = {number: fit(trial).progress for number, trial in enumerate(trials, 1)}
    average, progress = export_best_average(run, ALONE, ends)
    assert (average["trials"], average["exported"], run.folder.model.exists()) == ([1, 2], helps, helps)
    assert progress.best["validation"]["loss"] == min(average["score"], ends[1].best["validation"]["loss"])
    if helps:
        files = [
            Checkpoints(trial.folder).at(end.chosen_step).file("model")
            for trial, end in zip(trials, ends.values(), strict=True)
        ]
        one, other, mean = (
            load_file(file)["bert.pooler.dense.bias"] for file in [*files, run.folder.model / "model.safetensors"]
        )
        assert mean.equal((one + other) / 2)
