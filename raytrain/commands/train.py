"""`raytrain train`: load, prepare, plan, place, fit, export, test, report."""

import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial

from raytrain.cluster.connection import Connection
from raytrain.cluster.mailbox import Channel, Mailbox
from raytrain.cluster.placement import Placement, place
from raytrain.cluster.ray_data import pool_loader
from raytrain.cluster.restarts import Retries, as_group_lost, record_restart
from raytrain.cluster.train_reports import reporting_to_ray_train
from raytrain.cluster.watch import GroupWatch
from raytrain.cluster.workers import announce_workers, run_on_group
from raytrain.commands import finish, steps
from raytrain.commands.choices import resolved_run
from raytrain.commands.driver import hold_folder
from raytrain.commands.extend import extend
from raytrain.errors import UserError
from raytrain.events import Listener
from raytrain.job import Job
from raytrain.job.keys import AUTO
from raytrain.reporting.model_card import write_model_card
from raytrain.reporting.terminal import Terminal
from raytrain.reporting.trackers import Tracking
from raytrain.results import Restart, RunResult
from raytrain.storage.checkpoints import Checkpoints
from raytrain.storage.control import Control
from raytrain.training.export import evaluate_export, export_model
from raytrain.training.loop import Stopped, Trainer
from raytrain.training.run import Run
from raytrain.training.strategies.zero_config import with_deepspeed_checked
from raytrain.training.world import World


def train(job: Job, *, owns_process: bool, callbacks: Sequence[Listener] = ()) -> RunResult:
    if job.model.name == AUTO and job.tune.models:
        raise UserError("model.name: only raytrain tune chooses from a list of models; to train, name one")
    if job.is_repeated:
        from raytrain.commands.tune import tune  # Ray Tune is slow to import.

        return tune(job, owns_process=owns_process, callbacks=callbacks, command="train")
    job = with_deepspeed_checked(job)
    with hold_folder("train", job, owns_process=owns_process) as (folder, terminal, control, cluster):
        task = steps.load_task(job, cluster)
        control.timeline.ended("imports")
        run = resolved_run("train", task, folder, cluster.starmap_for(job), terminal.say)  # It plans every step.
        control.status.corpora = [run.corpus.folder.name]
        extend(run, terminal)
        steps.begin("train", run, terminal)
        if folder.result.exists():
            return finish.report_again(control)
        control.timeline.ended("prepare")
        cluster.start()
        with closing(Tracking(run.job, folder, terminal.say, is_sweep=False)) as tracking:
            control.timeline.ended("ray")
            result = _run_workers(run, cluster, terminal, control, [tracking.see, control.see, *callbacks])
            control.timeline.ended("workers", within=result["timeline"])
            return finish.report(result, tracking, control)


def _run_workers(
    run: Run, cluster: Connection, terminal: Terminal, control: Control, listeners: Sequence[Listener]
) -> RunResult:
    """Place a group of workers on the cluster as it is now, again and again, until one group finishes."""
    retries, restart, collators = Retries(), None, 0
    while True:
        placement = cluster.wait_for(partial(place, run.job), control, after_restart=restart is not None)
        placement = replace(placement, collators=max(placement.collators, collators))
        terminal.say(f"Training {run.steps:,} steps on {placement}")
        retries.note_start()
        try:
            with (
                terminal.training_progress(run.steps, run.selection_metric()) as show,
                closing(GroupWatch(run.job, placement, control.interruption, show)) as watch,
                Mailbox(run.job.name, watch.see, show, *listeners, wants_stop=watch.wants_stop) as mailbox,
            ):
                return run_on_group(
                    partial(_on_each_worker, run, placement, mailbox.channel), run, placement, watch.group
                )
        except Stopped:
            lost, collators = None, watch.collators
        except Exception as error:
            if not (lost := as_group_lost(error, run.job)):
                raise
        control.interruption.raise_if_asked()

        control.timeline.ended("restarts")
        if lost:
            watch.group.release()
            restart = retries.after(lost, run, placement)
        else:
            restart = Restart(cause=watch.cause, step=Checkpoints(run.folder).last_step(), time=time.time())
        if "max_tokens" in restart:
            run = run.with_values({"train.max_tokens": restart["max_tokens"]})
        terminal.say(record_restart(run.folder, restart))


def _on_each_worker(run: Run, placement: Placement, channel: Channel, world: World) -> RunResult:
    with reporting_to_ray_train(channel.report, leads=world.leads) as report:
        trainer = Trainer(run, world, report, channel.should_stop)
        announce_workers(world, channel, trainer.progress.step)
        progress = trainer.fit(pool_loader(run, world, placement, channel))
        trainer.release()
        export_model(run, world, progress, run.folder)
        trainer.timeline.ended("export")
        result = evaluate_export(run, world, progress)
        if world.leads:
            write_model_card(run, result)
    trainer.timeline.ended("test")
    result["timeline"] = trainer.timeline.seconds()
    return result
