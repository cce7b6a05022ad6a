"""A job with its prepared corpus and its folder, and the plan of steps that follows from them."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

from raytrain.data.cache import digest_of
from raytrain.data.groups import GroupedPlan, Groups
from raytrain.data.plan import Mixture, Plan
from raytrain.data.store import Corpus
from raytrain.errors import UserError, did_you_mean
from raytrain.job import Job
from raytrain.job.keys import Values
from raytrain.storage.run_folder import RunFolder
from raytrain.tasks.contract import Task
from raytrain.training.schedule import learning_rates


@dataclass(frozen=True)
class Run:
    task: Task
    corpus: Corpus
    folder: RunFolder
    loss_growth_limit: float = math.inf
    """A loss this many times the first counts as divergence."""
    sweep: RunFolder | None = None
    """The sweep that it is a trial of."""
    starting_task: Task | None = None
    """If the task's own model is a trained one, this has the model that it started from."""

    def __getstate__(self) -> dict[str, object]:
        return {name: getattr(self, name) for name in self.__dataclass_fields__}

    @property
    def job(self) -> Job:
        return self.task.job

    @property
    def labels(self) -> object:
        return self.corpus.splits["train"].labels

    @property
    def digests(self) -> dict[str, str]:
        """What must be unchanged, beside the job, for the run to resume."""
        return {name: split.digest for name, split in self.corpus.splits.items()} | self.task.identity(self.labels)

    @cached_property
    def plan(self) -> Plan:
        split, weights, train = self.corpus.splits["train"], self.job.data.weights, self.job.train
        if self.task.keeps_groups:
            return GroupedPlan(Groups(self.corpus, "train"), train.batch_size, train.seed)
        if not weights:
            return Plan([shard.rows for shard in split.shards], train.batch_size, train.seed)
        corpora = list(map(split.shard_rows, range(len(weights))))
        return Mixture(corpora, weights, train.batch_size, train.seed)

    def annotator(self, split: str) -> Task | None:
        return self.task.annotator(self.corpus.splits[split].labels, training=split == "train")

    def annotated(self, split: str) -> Corpus:
        """The corpus that has the split's rows as they are used. A sweep's trials share their annotations."""
        if not self.annotator(split):
            return self.corpus
        rows = {name: each.digest for name, each in self.corpus.splits.items()}
        recipe = digest_of([rows, self.task.signature(), self.job.data.limit])
        return Corpus((self.sweep or self.folder).annotations / recipe, self.corpus.splits)

    @property
    def steps(self) -> int:
        return self.steps_of(self.job)

    def steps_of(self, job: Job) -> int:
        """For a job with the same rows and batch size."""
        return job.train.max_steps or job.train.epochs * self.plan.steps_per_epoch

    def learning_rates(self, step: int) -> dict[str, float]:
        return learning_rates(self.job.train, step, self.steps, self.plan.steps_per_epoch)

    def with_values(self, values: Values) -> "Run":
        """With job keys changed that leave the prepared corpus as it is."""
        run = self.with_chosen(values)
        run.task.stated = self.task.stated.replace(values)
        return run

    def with_chosen(self, values: Values) -> "Run":
        """Likewise, for keys that the job leaves to the run."""
        return replace(self, task=self.task.for_job(self.job.replace(values)))

    def is_due(self, step: int, every: int | str) -> bool:
        interval = every if isinstance(every, int) else self.plan.steps_per_epoch
        return step % interval == 0 or step == self.steps

    @property
    def _metric_names(self) -> list[str]:
        split = self.corpus.splits.get("validation") or next(iter(self.corpus.splits.values()))
        return self.task.metric_names(split.labels)

    def main_score(self) -> str:
        """The selection metric, or the task's first if that is the loss. Higher is better."""
        return self._metric_names[0] if (metric := self.selection_metric()) == "loss" else metric

    def selection_metric(self) -> str:
        names, chosen = [*self._metric_names, "loss"], self.job.train.metric
        if chosen not in ("auto", *names):
            raise UserError(f"train.metric: this data has no metric '{chosen}'; {did_you_mean(chosen, names)}")
        return names[0] if chosen == "auto" else chosen
