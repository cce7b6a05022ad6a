"""`raytrain tune`: load, prepare, plan, place, run the trials, export and test the winner, report."""

from collections.abc import Sequence
from contextlib import closing
from functools import partial

from raytrain.cluster.connection import Connection
from raytrain.cluster.placement import Placement, place_trials, runs_as_group
from raytrain.cluster.restarts import GroupLost
from raytrain.cluster.trial import Variants
from raytrain.cluster.tune_plugins import TuneScheduler, TuneSearcher, callbacks_of
from raytrain.cluster.tuner import TrialRunner
from raytrain.cluster.workers import run_alone, run_once_placed
from raytrain.commands import finish, steps
from raytrain.commands.choices import prepared_run, resolved_run
from raytrain.commands.driver import hold_folder
from raytrain.job import Job
from raytrain.job.keys import Values
from raytrain.reporting.model_card import write_model_card
from raytrain.reporting.terminal import Terminal
from raytrain.reporting.trackers import Tracking
from raytrain.reporting.trials import TrialTable
from raytrain.results import Progress, RunResult
from raytrain.search.state import Trial
from raytrain.search.sweep import Sweep, check_sweep
from raytrain.storage.checkpoints import Checkpoints
from raytrain.storage.files import remove
from raytrain.storage.paths import uri_of
from raytrain.storage.run_folder import EXPORT_RECORD, RunFolder
from raytrain.training.batches import local_loader
from raytrain.training.export import evaluate_export, export_model
from raytrain.training.failures import MachineFault
from raytrain.training.loop import Trainer
from raytrain.training.run import Run
from raytrain.training.strategies.zero_config import with_deepspeed_checked
from raytrain.training.world import World


def tune(
    job: Job, *, owns_process: bool, searcher: object = None, scheduler: object = None, callbacks: Sequence[object] = ()
) -> RunResult:
    """`searcher` and `scheduler` are objects of the classes that the job names, if the caller has created them."""
    job = with_deepspeed_checked(job)
    check_sweep(job)
    callbacks = [*callbacks_of(job), *callbacks]
    with hold_folder("tune", job, owns_process=owns_process) as (folder, terminal, control, cluster):
        run = resolved_run("tune", steps.load_task(job, cluster), folder, cluster.starmap_for(job), terminal.say)
        job = run.job
        steps.begin("tune", run, terminal)
        if folder.is_finished:
            return finish.report_again(control)
        sweep = Sweep(job, folder, run.steps, terminal.say, run.task.default_rates(run.steps), stated=run.task.stated)
        if ":" in job.tune.search:
            sweep.searcher = TuneSearcher(job, searcher, folder, run.selection_metric())
        if ":" in job.tune.scheduler:
            sweep.scheduler = TuneScheduler(job, scheduler, sweep.state.searched, run.selection_metric())
        corpora = sweep.space.corpus_variants()
        variants = Variants([(each, _variant(run, each, cluster, terminal) if each else run) for each in corpora])
        control.status.corpora = [each.corpus.folder.name for _, each in variants.runs]

        control.timeline.ended("prepare")
        cluster.start()
        with closing(Tracking(run.job, folder, terminal.say, is_sweep=True)) as tracking:
            control.timeline.ended("ray")
            placement, at_a_time = cluster.wait_for(
                partial(place_trials, job, most_at_a_time=sweep.most_at_a_time), control
            )
            terminal.say(f"Trying {sweep.budget}, {at_a_time} at a time, each on {placement}")
            table = TrialTable(terminal, run.selection_metric())
            with terminal.showing(table.render):
                TrialRunner(run, sweep, table, tracking, control, callbacks).run_all(variants, placement, at_a_time)

            control.timeline.ended("trials")
            tested = _test_winner(run, variants, *sweep.winner(), placement, terminal)
            result: RunResult = {**tested, **sweep.conclude(), "ray_experiment": uri_of(folder.experiment)}
            control.timeline.ended("test")
            return finish.report(result, tracking, control)


def _variant(run: Run, values: Values, cluster: Connection, terminal: Terminal) -> Run:
    """A variant has its own corpus, and otherwise the sweep's choices. Its threshold is fitted if the sweep's is."""
    job = run.job.replace({"model.threshold": run.task.stated.model.threshold, **values})
    return prepared_run(steps.load_task(job, cluster), run.folder, cluster.starmap_for(job), terminal.say)


def _test_winner(
    run: Run, variants: Variants, best: Trial, progress: Progress, placement: Placement, terminal: Terminal
) -> RunResult:
    """A reopened sweep may have its winner's model already, or may have lost its checkpoint to `clean`."""
    folder, trial = run.folder, variants.of_trial(best.number, best.values, best.max_tokens)
    exported = _is_exported(folder, best, progress)
    trains = not exported and progress.chosen_step not in Checkpoints(trial.folder).steps()
    if trains:
        terminal.say(f"The checkpoint of trial {best.number}, which has won, is gone, so it is trained again.")
    if not exported:  # It describes the model that is about to be replaced. `earlier_result` has a copy.
        remove(folder.result)
    winner = variants.run_with(best.values, best.max_tokens)
    work = partial(_export_and_test, winner, None if trains else progress, None if exported else trial)
    is_sharded = run.job.scaling.shards_weights and placement.workers > 1
    try:
        if is_sharded or (trains and runs_as_group(run.job)):
            return run_once_placed(work, run, placement)
        return run_alone(work, placement)
    except GroupLost as error:
        raise MachineFault(f"{error}, while the winner was tested. The same command resumes the sweep.") from None


def _is_exported(folder: RunFolder, best: Trial, progress: Progress) -> bool:
    if not (folder.result.exists() and (folder.model / EXPORT_RECORD).exists()):
        return False
    earlier = folder.read_result()
    return (earlier["best"]["number"], earlier["model_step"]) == (best.number, progress.chosen_step)


def _export_and_test(run: Run, progress: Progress | None, trial: Run | None, world: World) -> RunResult:
    """Without `progress`, the trial is trained first. Without `trial`, its model is there already."""
    if trial and not progress:
        trainer = Trainer(trial, world, lambda event: None)
        progress = trainer.fit(local_loader(trial, world))
        trainer.release()
    assert progress
    if trial:
        export_model(run, world, progress, trial.folder)
    result = evaluate_export(run, world, progress)
    if world.leads:
        write_model_card(run, result)
    return result
