"""Ray Tune's own spaces, searchers and schedulers in a sweep's decisions. No Ray is started."""

import pytest
from ray import tune
from ray.tune.schedulers import ASHAScheduler, MedianStoppingRule, PopulationBasedTraining
from ray.tune.search.optuna import OptunaSearch

from raytrain import Job, UserError
from raytrain.cluster.tune_plugins import TuneScheduler, TuneSearcher, callbacks_of, job_keys_for
from raytrain.results import Progress
from raytrain.search.state import Point
from raytrain.search.sweep import Sweep
from raytrain.storage.run_folder import RunFolder

JOB = Job(data={"train": "a", "validation": "b"})


def course(folder, scheduler, trials=6):
    """Later trials score lower."""
    job = JOB.replace({**job_keys_for(None, None, scheduler), "tune.trials": trials}).resolved()
    sweep = Sweep(job, RunFolder(folder), 100, print)
    sweep.scheduler = TuneScheduler(job, scheduler, [], "accuracy")
    while trial := sweep.next_trial():
        for share in [*sweep.rungs_ahead(trial), 1]:
            point = Point(step=round(100 * share), share=share, score=-trial.number, objective=-trial.number)
            if not sweep.reached(trial.number, point, Progress(step=100) if share == 1 else None):
                break
        sweep.ended(trial.number)
    return [(trial.status, trial.curve[-1].step) for trial in sweep.state.trials]


def test_tunes_spaces_become_the_jobs_keys():
    space = {
        "train": {"head_lr": tune.loguniform(1e-4, 1e-2), "batch_size": tune.randint(8, 17), "epochs": 2},
        "train.warmup": tune.quniform(0.1, 0.3, 0.1),
        "train.schedule": tune.grid_search(["linear", "cosine"]),
        "model.dropout": tune.choice([0.0, 0.1]),
    }
    job = JOB.replace(job_keys_for(space, None, None))
    assert job.train.epochs == 2
    assert {key: each.model_dump(exclude_none=True) for key, each in job.tune.space.items()} == {
        "train.head_lr": {"log_uniform": [1e-4, 1e-2]},
        "train.batch_size": {"uniform": [8, 16]},
        "train.warmup": {"choice": [0.1, 0.2, 0.3]},
        "train.schedule": {"grid": ["linear", "cosine"]},
        "model.dropout": {"choice": [0.0, 0.1]},
    }
    with pytest.raises(UserError, match=r"train\.warmup takes choice"):
        job_keys_for({"train.warmup": tune.randn()}, None, None)


def test_the_median_rule_stops_the_weak(tmp_path):
    scheduler = MedianStoppingRule(time_attr="step", grace_period=20, min_samples_required=2)
    assert course(tmp_path, scheduler, 3) == [("finished", 100), ("finished", 100), ("stopped", 20)]


def test_if_a_scheduler_stops_every_trial_the_best_is_trained_to_its_end(tmp_path):
    assert course(tmp_path, ASHAScheduler(max_t=4), 2) == [("finished", 100), ("stopped", 10)]


def test_what_cannot_work_is_refused_with_its_cause(tmp_path):
    with pytest.raises(UserError, match="has no 'acuracy'; did you mean 'accuracy'"):
        course(tmp_path / "a", ASHAScheduler(metric="acuracy", mode="max"))
    with pytest.raises(UserError, match=r"set tune\.scheduler=pbt"):
        course(tmp_path / "b", PopulationBasedTraining(hyperparam_mutations={"a": [1]}))
    own_space = OptunaSearch({"a": tune.uniform(0, 1)}, "loss", "min")
    with pytest.raises(UserError, match="without a space"):
        TuneSearcher(JOB.resolved(), own_space, RunFolder(tmp_path), "loss")
    with pytest.raises(UserError, match="cannot create pathlib:Path: it is not a Callback"):
        callbacks_of(JOB.replace({"tune.callbacks": {"pathlib:Path": None}}))
    with pytest.raises(UserError, match="may hold no credentials"):
        JOB.replace({"tune.callbacks": {"a:B": {"api_key": "0123456789abcdef"}}})


@pytest.mark.parametrize(("choices", "most"), [(5, 3), (500, 16)])
def test_a_sweep_by_the_clock_asks_only_for_the_trials_that_it_can_use(tmp_path, choices, most):
    job = JOB.replace({"tune": {"minutes": 5, "space": {"train.seed": {"choice": list(range(choices))}}}})
    assert Sweep(job, RunFolder(tmp_path), 100, print).most_at_a_time == most
