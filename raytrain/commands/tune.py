"""`raytrain tune`: load, prepare, plan, place, run the trials, export and test the winner, report."""

from collections.abc import Sequence
from contextlib import closing
from functools import partial

from raytrain.cluster.placement import Placement, place_trials, runs_as_group
from raytrain.cluster.restarts import GroupLost
from raytrain.cluster.tune_plugins import TuneScheduler, TuneSearcher, callbacks_of
from raytrain.cluster.tuner import TrialRunner
from raytrain.cluster.workers import run_alone, run_once_placed
from raytrain.commands import finish, steps
from raytrain.commands.candidates import prepare_variants, with_models
from raytrain.commands.choices import resolved_run
from raytrain.commands.driver import hold_folder
from raytrain.job import Job
from raytrain.reporting.model_card import write_model_card
from raytrain.reporting.terminal import Terminal
from raytrain.reporting.trackers import Tracking
from raytrain.reporting.trials import TrialTable
from raytrain.results import Progress, RunResult, is_averaged
from raytrain.search.kept import to_average
from raytrain.search.state import Trial
from raytrain.search.sweep import Sweep, check_sweep
from raytrain.storage.checkpoints import Checkpoints
from raytrain.storage.files import remove
from raytrain.storage.paths import uri_of
from raytrain.storage.run_folder import EXPORT_RECORD, RunFolder
from raytrain.training.average import export_best_average
from raytrain.training.batches import local_loader
from raytrain.training.export import evaluate_export, export_model
from raytrain.training.failures import MachineFault
from raytrain.training.loop import Trainer
from raytrain.training.run import Run
from raytrain.training.strategies.zero_config import with_deepspeed_checked
from raytrain.training.variants import Variants
from raytrain.training.world import World


def tune(
    job: Job,
    *,
    owns_process: bool,
    searcher: object = None,
    scheduler: object = None,
    callbacks: Sequence[object] = (),
    command: str = "tune",
) -> RunResult:
    """`searcher` and `scheduler` are objects of the classes that the job names, if the caller has created them.

    With folds or seeds, the `command` `train` is a sweep too, whose only setting is the job's own.
    """
    job, searches = with_deepspeed_checked(job), command == "tune"
    if searches:
        check_sweep(job)
        callbacks = [*callbacks_of(job), *callbacks]
    with hold_folder(command, job, owns_process=owns_process) as (folder, terminal, control, cluster):
        if searches:
            check_sweep(job := with_models(job, folder, cluster))
        run = resolved_run(command, steps.load_task(job, cluster), folder, cluster.starmap_for(job), terminal.say)
        alone = {"trials": 1, "search": "random", "scheduler": "none", "concurrency": job.tune.concurrency}
        job = run.job if searches else run.job.replace({"tune": alone})
        steps.begin(command, run, terminal)
        if folder.is_finished:
            return finish.report_again(control)
        rates = run.task.rates_for(run.steps, run.labels)
        sweep = Sweep(job, folder, run.steps, terminal.say, rates, stated=run.task.stated)
        if ":" in job.tune.search:
            sweep.searcher = TuneSearcher(job, searcher, folder, run.selection_metric())
        if ":" in job.tune.scheduler:
            sweep.scheduler = TuneScheduler(job, scheduler, sweep.state.searched, run.selection_metric())
        variants = prepare_variants(run, sweep, cluster, terminal)
        control.status.corpora = [each.corpus.folder.name for _, each in variants.runs]

        control.timeline.ended("prepare")
        cluster.start()
        with closing(Tracking(run.job, folder, terminal.say, is_sweep=True)) as tracking:
            control.timeline.ended("ray")
            place = partial(place_trials, job, most_at_a_time=sweep.most_at_a_time)
            placement, at_a_time = cluster.wait_for(place, control)
            terminal.say(f"Trying {sweep.budget}, {at_a_time} at a time, each on {placement}")
            table = TrialTable(terminal, run.selection_metric())
            with terminal.showing(table.render):
                TrialRunner(run, sweep, table, tracking, control, callbacks).run_all(variants, placement, at_a_time)

            control.timeline.ended("trials")
            sweep.clock.started(0)  # The export and the test are part of its minutes.
            tested = _test_winner(run, variants, sweep, placement, terminal)
            winner = variants.run_with(sweep.to_export()[0].settings).job
            summary = sweep.conclude(winner, averaged=is_averaged(tested))
            result: RunResult = {**tested, **summary, "ray_experiment": uri_of(folder.experiment)}
            control.timeline.ended("test")
            return finish.report(result, tracking, control)


def _test_winner(run: Run, variants: Variants, sweep: Sweep, placement: Placement, terminal: Terminal) -> RunResult:
    """A reopened sweep may have its winner's model already, or may have lost its checkpoint to `clean`."""
    (best, progress), folder = sweep.to_export(), run.folder
    trial = variants.of_trial(best.number, best.settings, best.max_tokens)
    is_sharded = run.job.scaling.shards_weights and placement.workers > 1
    alike = [] if is_sharded else to_average(run.job, sweep.state, folder, sweep.clock.seconds_left)
    averaged = {each.number: each.progress for each in alike if each.progress}
    earlier = _earlier_result(folder, sweep.winner(), progress)
    if earlier and is_averaged(earlier):  # The winner alone, or with other trials, might be worse.
        return earlier
    exported = earlier and len(averaged) < 2
    trains = not exported and progress.chosen_step not in Checkpoints(trial.folder).steps()
    if trains:
        terminal.say(f"The checkpoint of trial {best.number}, which has won, is gone, so it is trained again.")
    if not exported:  # It describes the model that is about to be replaced. `earlier_result` has a copy.
        remove(folder.result)
    winner = variants.run_with(best.settings, best.max_tokens)
    work = partial(_export_and_test, winner, None if trains else progress, None if exported else trial, averaged)
    try:
        if is_sharded or (trains and runs_as_group(run.job)):
            return run_once_placed(work, run, placement)
        return run_alone(work, placement)
    except GroupLost as error:
        raise MachineFault(f"{error}, while the winner was tested. The same command resumes the sweep.") from None


def _earlier_result(folder: RunFolder, best: Trial, progress: Progress) -> RunResult | None:
    """That of a sweep which had this winner before it was reopened, if its model is still there."""
    if not (folder.result.exists() and (folder.model / EXPORT_RECORD).exists()):
        return None
    earlier = folder.read_result()
    return (
        earlier if (earlier["best"]["number"], earlier["model_step"]) == (best.number, progress.chosen_step) else None
    )


def _export_and_test(
    run: Run, progress: Progress | None, trial: Run | None, averaged: dict[int, Progress], world: World
) -> RunResult:
    """Without `progress`, the trial is trained first. Without `trial`, its model is there already."""
    average = None
    if trial and not progress:
        trainer = Trainer(trial, world, lambda event: None)
        progress = trainer.fit(local_loader(trial, world))
        trainer.release()
    elif len(averaged) > 1:
        average, progress = export_best_average(run, world, averaged)
    assert progress
    if trial and not (average and average["exported"]):
        export_model(run, world, progress, trial.folder)
    result = evaluate_export(run, world, progress)
    if average:
        result["average"] = average
    if world.leads:
        write_model_card(run, result)
    return result
