"""The tasks that annotate their rows before training, on the real Ray that the tests share."""

import pytest
import ray.data

import raytrain
from raytrain.storage.run_folder import RunFolder
from tests.rigs.queries import CORPUS, PAIRS, PREFERENCES
from tests.rigs.ranks import curve, fit, make_run
from tests.rigs.samples import SHORT, make_job

pytestmark = pytest.mark.usefixtures("cluster")


def test_two_workers_mine_and_train_an_embedding_that_predicts_a_dataset(tmp_path, encoder):
    values = SHORT | {"task": "embedding", "mining.negatives": 2, "model.dropout": 0.0, "scaling.workers": 2}
    job = make_job(tmp_path, encoder(), values, train=PAIRS, validation=PAIRS, corpus=CORPUS)
    result, folder = raytrain.train(job), RunFolder.of(job)
    fit(alone := make_run(job.replace({"name": "alone"})))
    assert curve(folder) == pytest.approx(curve(alone.folder), rel=1e-3)
    assert result["validation"]["passages"] == 50
    assert "ndcg_at_10" in folder.report.read_text()
    [row] = raytrain.load(folder.path)(ray.data.from_items(PAIRS[:1])).take_all()
    [expected] = raytrain.predict(folder.path, PAIRS[:1])
    assert [*row["prediction"], *row["similarities"]] == pytest.approx(
        expected["prediction"] + expected["similarities"]
    )


def test_a_sweeps_trials_share_the_references_scores(tmp_path, llama):
    tune = {"scheduler": "none", "concurrency": 1, "space": {"preference.beta": {"grid": [0.1, 0.5]}}}
    job = make_job(
        tmp_path, llama, SHORT | {"task": "preference", "tune": tune}, train=PREFERENCES, validation=PREFERENCES
    )
    result, folder = raytrain.tune(job), RunFolder.of(job)
    assert len(result["trials"]) > 1
    assert (len([*folder.annotations.iterdir()]), folder.trial(1).annotations.exists()) == (1, False)
    assert raytrain.evaluate(folder.path)["margin"] == pytest.approx(result["validation"]["margin"], rel=1e-3)
