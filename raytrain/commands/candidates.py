"""What a sweep chooses from: its starting models, and a prepared run for each model, fold or other corpus."""

from dataclasses import dataclass
from statistics import median_low
from typing import Any

from raytrain.cluster.connection import Connection
from raytrain.commands import steps
from raytrain.commands.choices import prepared_run, variant_run
from raytrain.job import Job
from raytrain.job.core import starting_values
from raytrain.job.keys import AUTO, FOLD, MODEL, RATES, Values, value_at
from raytrain.job.rates import Rates
from raytrain.reporting.terminal import Terminal
from raytrain.search.repeats import folds_of, trainings_of
from raytrain.search.state import SweepState, Trial, Variant
from raytrain.search.sweep import Sweep
from raytrain.storage.run_folder import RunFolder
from raytrain.training.evaluation import fitted_values
from raytrain.training.run import Run
from raytrain.training.variants import Variants


def with_models(job: Job, folder: RunFolder, cluster: Connection) -> Job:
    """The job with its list of models as a dimension of its space, and the first of them as its own."""
    if MODEL in job.tune.space or not (names := job.tune.models or _usual_models(job, folder, cluster)):
        return job
    own = names[0] if job.model.name == AUTO else job.model.name
    names = list(dict.fromkeys([own, *names]))
    space = {f"tune.space.{MODEL}": {"choice": names}} if len(names) > 1 else {}
    return job.replace({MODEL: own, "tune.models": names, **space})


def _usual_models(job: Job, folder: RunFolder, cluster: Connection) -> list[str] | None:
    """The default model is one for extraction, so that task takes a list only if it is given minutes."""
    if job.model.name != AUTO:
        return None
    if folder.is_run and folder.has_work:  # The cluster may have other devices now.
        return folder.read_job().tune.models
    spec = job.spec
    if job.has_own_task or (spec.model == job.resolved().model.name and not job.tune.minutes):
        return None
    return list(spec.models_for_gpu if cluster.trains_on_gpus() else spec.models_for_cpu)


def prepare_variants(run: Run, sweep: Sweep, cluster: Connection, terminal: Terminal) -> Variants:
    """Also tells the sweep what follows from each variant."""
    corpora = ({**each, **fold} for each in sweep.space.corpus_variants() for fold in [{}, *folds_of(run.job)])
    variants = Variants([(values, _variant(run, values, sweep.state, cluster, terminal)) for values in corpora])
    first_fold = next(iter(folds_of(run.job)), {})
    scored = [each for values, each in variants.runs if values.get(FOLD) == first_fold.get(FOLD)]
    models = {each.job.model.name: _Candidate(each) for each in scored}
    sweep.plan_for(models, scored[0].corpus.splits["validation"].rows)

    def derive(trial: Trial) -> Values:
        derived = _fitted_on_folds(trial, sweep.state, variants) if trial.role == "final" else first_fold
        job = variants.run_with({**derived, **trial.values}).job
        return {**derived, **{key: value_at(job, key) for key in RATES if key not in trial.values}}

    sweep.derive = derive
    return variants


@dataclass
class _Candidate:
    run: Run

    @property
    def steps(self) -> int:
        return self.run.steps

    def default_rates(self, steps: int) -> Rates:
        return self.run.task.rates_for(steps, self.run.labels)


def _variant(run: Run, values: Values, state: SweepState, cluster: Connection, terminal: Terminal) -> Run:
    if all(value == value_at(run.job, key) for key, value in values.items()):
        return run
    if state.variants is None:  # It has the sweep's choices. Its threshold is fitted if the sweep's is.
        job = run.job.replace({"model.threshold": run.task.stated.model.threshold, **values})
        job = job.replace({"classification.temperature": run.task.stated.classification.temperature})
        return prepared_run(steps.load_task(job, cluster), run.folder, cluster.starmap_for(job), terminal.say)
    job = run.task.stated.replace(values)
    chosen = next((each.chosen for each in state.variants if each.values == values), None)
    variant = variant_run(steps.load_task(job, cluster), run.folder, cluster.starmap_for(job), terminal.say, chosen)
    variant = variant.with_chosen({key: value_at(run.job, key) for key in job.auto_keys() if key.startswith("tune.")})
    if chosen is None:
        chosen = {key: value_at(variant.job, key) for key in starting_values()}
        state.variants.append(Variant(values=dict(values), chosen=chosen))
    return variant


def _fitted_on_folds(final: Trial, state: SweepState, variants: Variants) -> Values:
    """The model that is trained on all rows has no validation set, so it takes the median of what the folds fitted."""
    assert final.confirms
    found: dict[str, list[Any]] = {}
    for trial in trainings_of(state.trials[final.confirms - 1], state):
        scores = trial.progress.best if trial.progress else None
        for key, value in fitted_values(variants.run_with(trial.settings), scores).items():
            found.setdefault(key, []).append(value)
    return {key: median_low(values) for key, values in found.items()}
