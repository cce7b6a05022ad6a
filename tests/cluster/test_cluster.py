"""End to end, on one real Ray that the tests share."""

import json
import os
import sys
import time
from contextlib import closing
from itertools import pairwise, starmap
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import ray
import ray.train
from ray.data._internal.execution.streaming_executor import StreamingExecutor

import raytrain
from raytrain.cluster import compat, ray_data, workers
from raytrain.cluster.mailbox import Mailbox, Position
from raytrain.cluster.placement import Placement
from raytrain.cluster.preparing import starmap_on_ray
from raytrain.commands.given import as_sources
from raytrain.data import prepare
from raytrain.events import CheckpointSaved, PoolTookOver, StepsTrained
from raytrain.storage.checkpoints import Checkpoints
from raytrain.storage.run_folder import RunFolder
from raytrain.tasks.registry import create_task
from raytrain.training.batches import SplitCollator
from tests.rigs.faulty import witnessed
from tests.rigs.ranks import ALONE, Killed, curve, fit, kill_at, make_run
from tests.rigs.samples import MIXED, command, make_job, read_jsonl, row

pytestmark = pytest.mark.usefixtures("cluster")

SHORT = {"train.batch_size": 4, "train.max_steps": 20, "train.log_every": 1, "model.dropout": 0.0}
ONE_WORKER = Placement(1, {"CPU": 1}, 1, (), embedded=True)


def shards(cache):
    return [file.read_bytes() for file in sorted(cache.rglob("*.arrow"))]


def test_ray_data_prepares_what_one_process_does(tmp_path, encoder, monkeypatch):
    monkeypatch.setattr(prepare, "RANGE_BYTES", 1500)
    job = make_job(tmp_path, encoder(), train=MIXED, test=MIXED[:3])
    mapped = []

    def counted(function, calls):
        mapped.append(len(calls))
        return starmap_on_ray(function, calls)

    on_ray = prepare.prepare(job, create_task(job), tmp_path / "a", counted)
    assert on_ray.splits == prepare.prepare(job, create_task(job), tmp_path / "b", starmap).splits
    assert [calls > 2 for calls in mapped] == [True, True, False]  # The two passes, and the count of duplicates.
    assert shards(tmp_path / "a") == shards(tmp_path / "b") != []
    assert list(starmap_on_ray(os.getpid, [()])) != [os.getpid()]


def test_a_fault_that_is_found_on_ray_data_is_the_users_error(tmp_path, encoder, monkeypatch):
    monkeypatch.setattr(prepare, "RANGE_BYTES", 5)
    (tmp_path / "a.csv").write_text("text,label\na,x\nb,y\n")
    (tmp_path / "b.csv").write_text('text,label\na,x\n"b,y\nc,z\n')
    job = make_job(tmp_path, encoder(), {"task": "classification", "data.train": str(tmp_path / "*.csv")}, train=[])
    with pytest.raises(raytrain.UserError, match=r"^\S+b.csv:3: a quote is out of place"):
        prepare.prepare(job, create_task(job), tmp_path / "cache", starmap_on_ray)


def test_a_dataset_is_stored_as_its_rows_would_be_however_it_is_cut(tmp_path):
    rows = [{"text": f"row ü {number}", "label": number % 3} for number in range(50)]
    [expected] = as_sources(rows, "train", tmp_path / "list")
    for blocks in (1, 7):
        [found] = as_sources(ray.data.from_items(rows, override_num_blocks=blocks), "train", tmp_path / str(blocks))
        assert (Path(found).name, Path(found).read_bytes()) == (Path(expected).name, Path(expected).read_bytes())
    with pytest.raises(raytrain.UserError, match=r"^train: there are no rows$"):
        as_sources(ray.data.from_items(rows).limit(0), "train", tmp_path)


def test_two_workers_resume_a_lone_run_on_its_curve_and_ray_train_sees_it(tmp_path, encoder, monkeypatch):
    values = SHORT | {"task": "tests.rigs.faulty:Witness"}
    job = make_job(tmp_path, encoder(), values, train=MIXED, validation=MIXED[:1], test=MIXED[:5])
    alone, broken = make_run(job.replace({"name": "alone"})), make_run(job)
    fit(alone)
    broken.folder.begin("train", broken.job, broken.digests)
    with pytest.raises(Killed):
        fit(broken, report=kill_at(6))

    events, reports = [], tmp_path / "reports.jsonl"

    class Overhearing(ray.train.UserCallback):
        def after_report(self, run_context, metrics, checkpoint):
            with reports.open("a") as file:
                print(json.dumps([run_context.run_config.name, metrics[0], checkpoint and checkpoint.path]), file=file)

    plain = workers.ray_storage
    monkeypatch.setattr(workers, "ray_storage", lambda *given: plain(*given) | {"callbacks": [Overhearing()]})
    result = raytrain.train(job, overrides={"scaling": {"workers": 2, "collators": 2}}, callbacks=[events.append])
    assert [event.line["step"] for event in events if isinstance(event, StepsTrained)] == list(range(5, 21))
    last = str(Checkpoints(broken.folder).path(20))
    assert CheckpointSaved(20, last) in events
    names, metrics, paths = zip(*read_jsonl(reports), strict=True)
    assert (set(names), last in paths) == ({job.name}, True)
    losses = {each["step"]: each["loss"] for each in metrics if "loss" in each}
    assert 20 in losses
    assert losses.items() <= dict(enumerate(curve(broken.folder, "loss"), 1)).items()
    assert not any((broken.folder.path / name).exists() for name in compat.TRAIN_FILES)
    assert curve(broken.folder) == pytest.approx(curve(alone.folder), rel=1e-4)
    assert sorted(witnessed(job, "steps", "step")[6:]) == sorted([*range(5, 21)] * 2)
    assert set(witnessed(job, "steps", "workers")[6:]) == {2}
    phases = ["imports", "prepare", "ray", "workers", "model", "first_batch", "steps", "evaluations", "saves"]
    assert list(result["timeline"]) == [*phases, "export", "test", "report"]
    assert '<td class="text">first batch</td>' in broken.folder.report.read_text()
    assert "from step 4" in broken.folder.log.read_text()
    assert (result["steps"], result["validation"]["rows"], result["test"]["rows"]) == (20, 1, 5)
    assert ray.is_initialized(), "the caller's connection is left alone"

    written = broken.folder.metrics.stat().st_mtime_ns
    assert raytrain.train(job) == result
    assert broken.folder.metrics.stat().st_mtime_ns == written
    with pytest.raises(raytrain.UserError, match=f"train.head_lr: {broken.job.train.head_lr} -> 0.1"):
        raytrain.train(job.replace({"train.head_lr": 0.1}))
    with pytest.raises(raytrain.UserError, match=r"the content of data.test has changed\n"):
        raytrain.train(job.replace({"data.test": job.data.train}))
    with broken.folder.locked(), pytest.raises(raytrain.UserError, match="in use"):
        raytrain.train(job)


@pytest.fixture
def mailbox():
    events = []
    with Mailbox("run", events.append, wants_stop=lambda: False) as opened:
        yield opened.channel, events


def test_a_worker_collates_until_its_pool_takes_over_with_the_same_batches(tmp_path, encoder, mailbox):
    job = make_job(
        tmp_path, encoder(), SHORT | {"task": "tests.rigs.faulty:Witness", "train.max_steps": 2000}, train=MIXED
    )
    run = make_run(job)
    plain = SplitCollator(make_run(job.replace({"task": "extraction", "name": "plain"})), "train", ALONE)
    channel, events = mailbox
    feed = ray_data.pool_loader(run, ALONE, ONE_WORKER, channel)(range(5, 2001))
    assert witnessed(job, "batches", "pid")[0] == os.getpid()
    pooled = 0
    for step, [batch] in enumerate(feed, 5):
        [expected] = plain.collate_step(step)
        assert batch.inputs.prompts.packed.token_ids.equal(expected.inputs.prompts.packed.token_ids)
        assert batch.inputs.span_targets.equal(expected.inputs.span_targets)
        pooled = step - 4 - witnessed(job, "batches", "pid").count(os.getpid())
        if pooled >= 10 and events:
            break
        time.sleep(0.05)
    assert pooled >= 10
    assert events == [PoolTookOver()]


def test_a_pool_leaves_out_the_steps_that_its_worker_has_collated(tmp_path, encoder, mailbox):
    run, last_own = make_run(make_job(tmp_path, encoder(), SHORT, train=MIXED)), Position(mailbox[0])
    last_own.set(11)
    assert last_own.get() == 11  # `set` does not wait, so the pool's question could overtake it.
    pooled = ray_data.collate_in_pool(run, ALONE, ONE_WORKER, range(1, 21), last_own)
    assert [step for step, _ in pooled] == list(range(12, 21))


def test_ray_datas_scheduler_rests_between_its_rounds(tmp_path, encoder, monkeypatch, mailbox):
    events = []
    monkeypatch.setattr(ray_data, "_BYTES_AHEAD", 2**17)
    monkeypatch.setattr(StreamingExecutor, "update_metrics", lambda *_: events.append("round"))
    resting = SimpleNamespace(sleep=lambda seconds: (events.append("rest"), time.sleep(seconds)))
    monkeypatch.setattr(compat, "time", resting)
    run = make_run(make_job(tmp_path, encoder(), SHORT | {"train.max_steps": 2000}, train=MIXED))
    with closing(ray_data.collate_in_pool(run, ALONE, ONE_WORKER, range(1, 2001), Position(mailbox[0]))) as feed:
        next(feed)
        assert events.count("round") > 1
        assert ("round", "round") not in pairwise(events)


@pytest.mark.parametrize("command", [raytrain.train, raytrain.tune])
def test_an_error_in_a_callback_saves_the_run_and_stops_it(tmp_path, encoder, command):
    def see(event):
        if isinstance(event, StepsTrained):
            raise ZeroDivisionError

    values = SHORT | {"train.max_steps": 10_000, "train.save_every": 10_000, "train.eval_every": 10_000}
    job = make_job(tmp_path, encoder(), values | {"tune.concurrency": 1}, train=MIXED, validation=MIXED[:1])
    with pytest.raises(ZeroDivisionError):
        command(job, callbacks=[see])
    folder = RunFolder.of(job).trial(1) if command is raytrain.tune else RunFolder.of(job)
    assert 0 < Checkpoints(folder).last_step() == curve(folder, "step")[-1] < 1000


@pytest.mark.skipif(not compat.can_fork_workers(), reason="workers are not forked here")
def test_workers_are_forked_from_a_process_that_has_imported_the_libraries():
    @ray.remote(max_calls=1)
    def origin():
        return psutil.Process().parent().cmdline(), "transformers.modeling_utils" in sys.modules

    parent, has_imported = ray.get(origin.remote())
    assert ("server" in parent, has_imported) == (True, True)


def test_a_collator_that_keeps_dying_ends_the_run(tmp_path, encoder):
    values = {"task": "tests.rigs.faulty:DyingCollator", "scaling.retries": 0, "train.max_steps": 10_000}
    job = make_job(tmp_path, encoder(), SHORT | values, train=MIXED)
    with pytest.raises(raytrain.TrainingError, match=r"a collator keeps dying, and scaling.retries=0 is used up"):
        raytrain.train(job)


def test_an_error_in_a_collators_code_is_not_tried_again(tmp_path, encoder):
    values = {"task": "tests.rigs.faulty:FailingCollator", "train.max_steps": 10_000}
    with pytest.raises(raytrain.TrainingError, match=r"(?s)not tried again.*ZeroDivisionError"):
        raytrain.train(make_job(tmp_path, encoder(), SHORT | values, train=MIXED))


def test_a_workers_error_reaches_the_caller_as_itself(tmp_path, encoder):
    with pytest.raises(raytrain.TrainingError, match=r"^training diverged at step"):
        raytrain.train(make_job(tmp_path, encoder(), SHORT | {"train.head_lr": 1e30}, train=MIXED))


def test_out_of_memory_restarts_the_group_with_smaller_micro_batches(tmp_path, encoder):
    rows = [*MIXED, row("A big one", entities={"person": []})]
    values = SHORT | {"train.max_steps": 4, "train.save_every": 1, "model.dropout": 0.0}
    job = make_job(tmp_path, encoder(), values, train=rows)
    alone = make_run(job.replace({"name": "alone"}))
    fit(alone)
    scaling = {"workers": 2, "strategy": "zero2"}
    result = raytrain.train(job.replace({"task": "tests.rigs.faulty:Greedy", "scaling": scaling}))
    [restart] = result["restarts"]
    assert restart["cause"].startswith(f"out of memory at step {restart['step'] + 1},")
    assert restart["step"] > 0
    assert curve(RunFolder.of(job)) == pytest.approx(curve(alone.folder), rel=1e-4)


def test_retries_that_run_out_name_the_cause_and_leave_a_whole_checkpoint(tmp_path, encoder):
    values = SHORT | {"train.max_steps": 7, "train.save_every": 2, "scaling.workers": 1, "scaling.retries": 1}
    job = make_job(tmp_path, encoder(), values | {"task": "tests.rigs.faulty:DyingThrice"}, train=MIXED)
    (tmp_path / "job.yaml").write_text(job.to_yaml())
    done = command("train", tmp_path / "job.yaml")
    assert done.exit_code == 1
    assert "Error: worker 0 died, and scaling.retries=1 is used up" in done.stderr
    assert witnessed(job, "steps", "step") == [1, 2, 3, 3, 4, 5, 5, 6], "the checkpoint of step 4 renews the retries"
    assert not RunFolder.of(job).result.exists()

    mended = job.replace({"task": "tests.rigs.faulty:Witness"})
    alone = make_run(mended.replace({"name": "alone"}))
    fit(alone)
    fit(make_run(mended))
    assert witnessed(job, "steps", "step")[8:] == [5, 6, 7]
    assert curve(RunFolder.of(job)) == pytest.approx(curve(alone.folder), rel=1e-4)
