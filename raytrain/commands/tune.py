"""`raytrain tune`: load, prepare, plan, place, run the trials, export and test the winner, report."""

from functools import partial

from raytrain.cluster.connection import Connection
from raytrain.cluster.placement import place_trials
from raytrain.cluster.trial import Variants
from raytrain.cluster.tuner import TrialRunner
from raytrain.cluster.workers import run_alone, run_once_placed
from raytrain.commands import steps
from raytrain.commands.choices import prepared_run, with_choices
from raytrain.job import Job
from raytrain.reporting.model_card import write_model_card
from raytrain.reporting.trials import TrialTable
from raytrain.results import Progress, RunResult
from raytrain.search.sweep import Sweep, check_sweep
from raytrain.storage.run_folder import RunFolder
from raytrain.training.export import evaluate_export, export_model
from raytrain.training.run import Run
from raytrain.training.strategies.zero_config import with_deepspeed_checked
from raytrain.training.world import World


def tune(job: Job, *, owns_process: bool) -> RunResult:
    job = with_deepspeed_checked(job)
    check_sweep(job)
    with steps.hold_folder("tune", job, owns_process=owns_process) as (folder, terminal, control, cluster):
        run = with_choices("tune", _prepared(job, folder, cluster), terminal.say)
        job = run.job
        steps.begin("tune", run, terminal)
        if folder.result.exists():
            return steps.report_again(folder, terminal)
        sweep = Sweep(job, folder, run.steps, terminal.say, run.task.default_rates(run.steps))
        corpora = sweep.space.corpus_variants()
        variants = Variants(
            [(each, _prepared(job.replace(each), folder, cluster) if each else run) for each in corpora]
        )
        control.status.corpora = [each.corpus.folder.name for _, each in variants.runs]

        control.timeline.ended("prepare")
        with steps.start("tune", run, cluster, terminal) as tracking:
            control.timeline.ended("ray")
            placement, at_a_time = cluster.wait_for(
                partial(place_trials, job, most_at_a_time=sweep.most_at_a_time), control
            )
            terminal.say(f"Trying {sweep.budget}, {at_a_time} at a time, each on {placement}")
            with TrialTable(terminal, run.selection_metric()) as table:
                TrialRunner(run, sweep, table, tracking, control).run_all(variants, placement, at_a_time)

            control.timeline.ended("trials")
            best, progress = sweep.winner()
            winner = partial(_export_and_test, variants.run_with(best.values), progress, folder.trial(best.number))
            is_sharded = job.scaling.shards_weights and placement.workers > 1
            tested = run_once_placed(winner, run, placement) if is_sharded else run_alone(winner, placement)
            result: RunResult = {**tested, **sweep.conclude()}
            control.timeline.ended("test")
            return steps.report(folder, result, tracking, control.timeline)


def _prepared(job: Job, folder: RunFolder, cluster: Connection) -> Run:
    return prepared_run(steps.load_task(job, cluster), folder, cluster.starmap_for(job))


def _export_and_test(run: Run, progress: Progress, trial: RunFolder, world: World) -> RunResult:
    export_model(run, world, progress, trial)
    result = evaluate_export(run, world, progress)
    if world.leads:
        write_model_card(run, result)
    return result
