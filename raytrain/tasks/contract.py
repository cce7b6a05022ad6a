"""The contract between a task and the loop: `TaskCore` is required, the rest optional. A task knows no ranks."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from random import Random
from typing import Any, ClassVar, Generic, NamedTuple, Self, cast

import torch
from torch import Tensor, nn
from typing_extensions import TypeVar

from raytrain.data.passes import Measure
from raytrain.data.records import as_list
from raytrain.data.store import TRUNCATED
from raytrain.errors import UserError
from raytrain.job import Job
from raytrain.job.core import starting_values
from raytrain.job.keys import value_at
from raytrain.job.rates import Rates
from raytrain.models.mapped import maps_weights
from raytrain.models.packing import move
from raytrain.models.pretrained import commit_of, read_config
from raytrain.models.transformers_compat import kept_in_fp32
from raytrain.results import Start
from raytrain.storage.cache import cached
from raytrain.storage.paths import RemotePath, locate
from raytrain.tasks.fields import Record
from raytrain.tasks.outcome import Counts, Outcome, total

RowT = TypeVar("RowT", default=Any)
LabelsT = TypeVar("LabelsT", default=Any)
"""JSON for what the model takes from the whole corpus, such as its classes. None unless `merge_labels` gives it."""
LONGER_TEXTS = "leave model.max_length to the run, or take a model that reads longer texts"
NO_THRESHOLD = "model.threshold has no effect: it is for spans and classes, and this model has neither"
received_classes: dict[str, type] = {}
"""The class of each task that was sent to this process, by `job.task`. A worker cannot import one from `__main__`."""


@dataclass(frozen=True)
class Batch:
    """One micro-batch."""

    inputs: Any
    """The model's argument: tensors, at any depth of named tuples, dicts and lists."""
    rows: int
    loss_units: int
    """What the loss sums over, such as rows or target tokens. A step divides by their number on all workers."""
    tokens: int
    padding: int = 0
    references: Sequence[Any] = ()
    """For evaluation: what decoding and scoring need of each row."""
    further_inputs: Sequence[Any] = ()
    """For evaluation: the arguments of more passes, if a row is too long for one."""
    index: Any = None
    """For a task that searches: what its `index_of` gave for the whole split."""

    def to(self, device: torch.device) -> "Batch":
        return replace(self, inputs=move(self.inputs, device), further_inputs=move([*self.further_inputs], device))


def largest_stack(module: nn.Module) -> nn.ModuleList:
    stacks = [each for each in module.modules() if isinstance(each, nn.ModuleList)]
    return max(stacks, key=lambda stack: len(list(stack.parameters())), default=nn.ModuleList())


class Card(NamedTuple):
    library: str
    pipeline: str
    """The hub's name for the task."""
    code: str
    """Python that loads the export from `folder`, and sets `prediction` to its answer for `text`."""
    remark: str = ""


class TaskModel(nn.Module):
    """`model(batch.inputs)` is the loss, summed over the batch's loss units.

    It must run the same modules in the same order whatever the batch, or sharded ranks mix up their gradients.
    """

    encoder: nn.Module
    """Its parameters learn at `encoder_lr`, and all others at `head_lr`."""
    classifier: nn.Module
    """What `train.freeze: all_but_classifier` leaves to learn."""
    grown: Sequence[str] = ()
    """The encoder's modules that differ from those of `model.name`, which an adapter must therefore carry."""
    loaded_from: Start | None = None
    """Set by the built-in tasks, and told to the user at step 0."""
    sharded = False
    """Whether the workers share the weights, and so must all call each module equally often."""
    built_in = False
    """Whether only raytrain's code builds and calls it. Then its weights may stay in their files, or be halved."""
    skips_parameters = False
    """Whether a trained parameter may take no part in a pass, so that DDP must look for such ones."""

    def heads(self) -> dict[str, nn.Module]:
        return {
            name: child
            for name, child in self.named_children()
            if child is not self.encoder and list(child.parameters())
        }

    def layers(self) -> nn.ModuleList:
        """The encoder's stack, bottom first."""
        return largest_stack(self.encoder)

    def blocks(self) -> list[nn.Module]:
        """The units of sharding, checkpointing and compiling, and the place of LoRA's adapters."""
        return list(self.layers())

    def exact_modules(self) -> list[nn.Module]:
        """Those that autocast must leave in fp32. Each takes one tensor."""
        return []

    def overflowing_modules(self) -> list[nn.Module]:
        """Likewise under fp16 alone, since their outputs can exceed its range."""
        names = kept_in_fp32(self.encoder)
        linear = ((name, each) for name, each in self.named_modules() if hasattr(each, "in_features"))
        return [each for name, each in linear if name.rpartition(".")[2] in names]

    def load_weights(self, weights: Mapping[str, Tensor]) -> None:
        """From a checkpoint, which holds a tied weight under only one of its names."""
        first_names = {parameter: name for name, parameter in self.named_parameters()}
        tied = {name: weights[first_names[each]] for name, each in self.named_parameters(remove_duplicate=False)}
        self.load_state_dict({**weights, **tied}, assign=maps_weights())

    def begin_step(self, step: int, steps: int) -> None:
        """For a loss that changes over the run. Steps count from 1."""

    def use_cuda_graphs(self) -> None:
        """Replay from CUDA graphs whatever part of the model allows it."""

    def train(self, mode: bool = True) -> Self:
        """A frozen encoder stays in evaluation mode."""
        super().train(mode)
        if not any(parameter.requires_grad for parameter in self.encoder.parameters()):
            self.encoder.eval()
        return self


class Collator(ABC, Generic[RowT]):
    @abstractmethod
    def measure(self, row: RowT) -> Measure:
        """The row's size without augmentation. Raises `RowError` if the model cannot take it at all."""

    @abstractmethod
    def collate(self, rows: Sequence[RowT], randoms: Sequence[Random] = ()) -> Batch:
        """In training, each row comes with the only source of randomness that it may use."""


class Gathered(NamedTuple):
    values: Tensor
    own: slice
    """Where this worker's lie among them."""


class Step(ABC):
    """What `Task.step` works with. Every worker must make the same calls in the same order."""

    loss_units: int
    """Of all the step's micro-batches, on all workers."""

    @abstractmethod
    def forward(self, batch: Batch, *arguments: object, **options: object) -> Any:
        """`model(batch.inputs, ...)`, on the device. A second pass over a batch draws the same dropout."""

    @abstractmethod
    def backward(self, loss: Tensor) -> None:
        """Adds the loss's gradient to the sum over all workers. The last call must follow the last batch's pass."""

    @abstractmethod
    def gather(self, values: Tensor) -> Gathered:
        """Every worker's `values`, joined along the first dimension. Gradients flow back to each worker."""

    @abstractmethod
    def frozen(self, batch: Batch, *arguments: object, **options: object) -> Any:
        """As `forward`, with `Task.frozen_model`, and without dropout or gradients."""


class TaskCore(ABC, Generic[RowT, LabelsT]):
    """What every task must define."""

    def __init__(self, job: Job) -> None:
        self.job = job.resolved()
        self.stated = job
        """The job as the user gave it. In `job`, each `auto` has a value."""

    def overrides(self, *methods: str) -> bool:
        """Whether a user's class defines any of them."""
        return any(not getattr(type(self), each).__module__.startswith("raytrain.") for each in methods)

    @property
    def has_own_model(self) -> bool:
        """Whether a user's code builds, calls or saves the model, and so may need all its weights whole and in fp32."""
        return self.overrides("build_model", "evaluate", "predict", "export")

    def step(self, batches: Sequence[Batch], step: Step) -> Tensor:
        """Computes the gradients of one optimizer step. Returns this worker's part of its loss.

        All workers have equally many `batches`. One with no `rows` holds a stand-in, which must count for nothing.
        """
        losses = []
        for batch in batches:
            step.backward(loss := step.forward(batch) * (bool(batch.rows) / step.loss_units))
            losses.append(loss.detach())
        return torch.stack(losses).sum()

    @abstractmethod
    def parse(self, record: Record) -> RowT:
        """Raises `RowError` for a bad record."""

    @abstractmethod
    def collator(self, labels: LabelsT, *, training: bool) -> Collator[RowT]: ...

    @abstractmethod
    def build_model(self, labels: LabelsT, export: Path | None = None) -> TaskModel:
        """The model that training starts from, or the one in `export`."""

    @abstractmethod
    def evaluate(self, model: nn.Module, batch: Batch) -> tuple[Tensor, list[Outcome]]:
        """The summed loss, and the outcome of each row."""

    @abstractmethod
    def metric_names(self, labels: LabelsT) -> list[str]:
        """The scores that `metrics` gives for such labels, the main one first. Higher is better."""

    @abstractmethod
    def metrics(self, counts: Counts, labels: LabelsT) -> dict[str, Any]: ...

    def group_metrics(self, groups: Sequence[Sequence[Any]], labels: LabelsT) -> dict[str, float]:
        """Scores that need all rows at once. A group has the `value` of each of its `Outcome`s that has one."""
        return {}

    @abstractmethod
    def export(self, weights: Mapping[str, Tensor], labels: LabelsT, folder: Path) -> None:
        """Write a model that loads without raytrain. `folder` does not exist yet."""


class Preparation(TaskCore[RowT, LabelsT]):
    """Optional: how rows are checked and cached, and the labels of the corpus."""

    remedies: ClassVar[dict[str, str]] = {TRUNCATED: LONGER_TEXTS}
    """What `check` advises for each reason that a label is lost for."""

    def signature(self) -> Any:
        """JSON that changes whenever parsing or measuring would. Raises `UserError` for a bad model."""
        model = {"name", "max_length", *["revision"] * bool(self.job.model.revision)}
        keys: Any = {"task": True, "task_options": True, "model": model, "data": {"fields", "preset"}}
        return self.job.model_dump(include=keys)

    def check_row(self, row: RowT, split: str) -> None:
        """Raises `RowError` for a row that would do in another split, such as one without a label."""

    def input_of(self, row: RowT) -> Any:
        """JSON for the row without its answer. Rows that agree in it are duplicates."""
        return repr(row)

    def gather_labels(self, rows: Iterable[RowT]) -> Any:
        """A JSON summary of the labels in one shard's rows."""

    def merge_labels(self, parts: Iterable[Any], training: LabelsT | None = None) -> Any:
        """A split's `labels`, from its shards' summaries. Every other split is also given the training split's."""

    def describe_task(self, labels: LabelsT) -> str:
        """For `check`: what the model is to learn, in a line."""
        return self.job.task

    def preview_row(self, row: RowT, labels: LabelsT) -> tuple[str, str]:
        """For `check`: what the model reads, and the answer that it is taught."""
        return repr(row), ""

    def identity(self, labels: LabelsT) -> dict[str, str]:
        """Digests of what a run cannot resume without, beside its job and its rows."""
        return {}


def _receive(kind: type, job: Job) -> object:
    received_classes[job.task] = kind
    return kind(job)


class StartingModel(TaskCore[RowT, LabelsT]):
    """Optional: the model that `model.name` names."""

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        place = locate(job.model.name, job.storage_options)
        self.model_folder = place.absolute() if isinstance(place, RemotePath) or place.is_dir() else None
        """Where every node finds the starting model, unless it is on the hub."""
        start = job.model.warm_start.path
        self.warm_start_file = locate(start, job.storage_options).absolute() if start else None

    def __reduce__(self) -> tuple[object, ...]:
        """A task travels as its job, and loads its tokenizer again where it lands."""
        return (
            _receive,
            (type(self), self.job),
            {name: vars(self)[name] for name in ("model_folder", "warm_start_file", "stated")},
        )

    def with_values(self, values: Mapping[str, object]) -> Self:
        """The task with these values chosen, which may change its signature but not its starting model."""
        if all(value == value_at(self.job, key) for key, value in values.items()):
            return self
        twin = type(self)(self.job.replace(values))
        twin.model_folder, twin.warm_start_file, twin.stated = self.model_folder, self.warm_start_file, self.stated
        return twin

    @cached_property
    def model_name(self) -> str:
        """The starting model, as `from_pretrained` takes it on this node."""
        if self.model_folder and not self.model_folder.is_dir():
            raise UserError(f"model.name: there is no folder {self.model_folder}")
        return str(cached(self.model_folder)) if self.model_folder else self.job.model.name

    @property
    def stored_config(self) -> dict[str, Any]:
        """The starting model's `config.json`."""
        return read_config(self.model_name, self.job.model.revision)

    def model_commit(self) -> str | None:
        """The commit that `model.revision` stands for now, if the starting model is on the hub."""
        # A user's task may mean anything by `model.name`.
        if self.model_folder or (self.has_own_model and not self.job.model.revision):
            return None
        return commit_of(self.model_name, self.job.model.revision)

    @property
    def export_dtype(self) -> torch.dtype:
        """What the weights that `export` is given are rounded to."""
        return torch.float32

    @property
    def pads(self) -> bool:
        """Whether the model pads the rows of a micro-batch to one length."""
        return True

    def meta_model(self, labels: LabelsT) -> TaskModel:
        """For `check`, which reads only its names and shapes. It may lie on the meta device."""
        return self.build_model(labels)

    def frozen_model(self, labels: LabelsT) -> TaskModel:
        """What `Step.frozen` runs. It is never trained or saved. By default, the model that training starts from."""
        return self.build_model(labels)

    def default_rates(self, steps: int) -> Rates:
        """For a run of this length whose job states none."""
        return Rates(*(cast(float, starting_values()[f"train.{name}"]) for name in Rates._fields))

    def rates_for(self, steps: int, labels: LabelsT) -> Rates:
        """`default_rates`, for a task whose rates also depend on its labels."""
        return self.default_rates(steps)

    def rows_to_fit_head(self, labels: LabelsT) -> int:
        """On how many training rows `fit_head` is to work before the first step. By default it is not called."""
        return 0

    def extra_rows(self, labels: LabelsT) -> Iterable[Sequence[RowT]]:
        """Further rows for `fit_head`, in micro-batches."""
        return ()

    def frozen_states(self, model: nn.Module, batch: Batch) -> Sequence[Any]:
        """What `fit_head` needs of each row, from the starting model."""
        raise NotImplementedError

    def fit_head(self, states: Sequence[Any], labels: LabelsT) -> dict[str, Tensor]:
        """The parameters that training starts with in place of the model's own, by name."""
        raise NotImplementedError

    def chosen_values(self) -> Mapping[str, object]:
        """What a new run takes for `auto` keys, where that is not their usual starting value.

        A row's `Measure.needs` may then raise them.
        """
        return {}

    def values_for(self, labels: LabelsT) -> Mapping[str, object]:
        """Those of `chosen_values` that change once the training labels are known. The rows are then prepared again."""
        return {}

    def least_steps(self) -> int:
        """If the job does not say how long to train, a small data set is repeated for about this many steps."""
        return 0

    def labels_of_model(self) -> Any:
        """`labels` for a `model.name` that raytrain did not train."""
        return None


class WholeSplits(TaskCore[RowT, LabelsT]):
    """Optional: what one row needs of the others, or of the model before training."""

    keeps_groups: ClassVar[bool] = False
    """Whether a step takes all the rows that have one `input_of`."""

    def annotator(self, labels: LabelsT, *, training: bool) -> "Task | None":
        """The task whose starting model sees each row of such a split once, before the row is used."""
        return None

    def annotate(self, model: nn.Module, batch: Batch, *, training: bool) -> list[Record]:
        """Of an annotator: the fields to add to each row's record."""
        raise NotImplementedError

    def started_from(self, labels: LabelsT) -> dict[str, object] | None:
        """For a trained model that is its own annotator: the job's `model` section that names its start on the hub."""
        return None

    def searches(self, labels: LabelsT) -> bool:
        """Whether `evaluate` and `annotate` need `Batch.index`. If so, the next three methods build it."""
        return False

    def passages_of(self, rows: Iterable[RowT]) -> list[RowT]:
        """A row for each distinct text that is to be searched."""
        raise NotImplementedError

    def embed(self, model: nn.Module, batch: Batch) -> Tensor:
        """A vector for each row of a batch of those."""
        raise NotImplementedError

    def index_of(self, rows: Iterable[RowT], passages: Sequence[RowT], vectors: Tensor) -> Any:
        """`rows` are the split's own."""
        raise NotImplementedError


class Thresholds(TaskCore[RowT, LabelsT]):
    """Optional: scoring at several values of `model.threshold`."""

    def has_threshold(self, labels: LabelsT) -> bool:
        """Whether `model.threshold` bears on the predictions."""
        return False

    def may_use_threshold(self, labels: LabelsT) -> bool:
        """Whether it has a threshold, or a user's code could read `model.threshold` without saying so."""
        return self.overrides("evaluate", "predict") or self.has_threshold(labels)

    def counts_at(self, model: nn.Module, batch: Batch, thresholds: Sequence[float]) -> list[Counts]:
        """The batch's counts at each value of `model.threshold`. This runs the model for each."""
        tasks = (self.for_job(self.job.replace({"model.threshold": each})) for each in thresholds)
        return [total(task.evaluate(model, batch)[1]) for task in tasks]

    def loss_and_counts_at(
        self, model: nn.Module, batch: Batch, thresholds: Sequence[float]
    ) -> tuple[Tensor, list[Counts]]:
        """With the summed loss. The built-in tasks get all of it from one pass."""
        return self.evaluate(model, batch)[0], self.counts_at(model, batch, thresholds)

    def fitted_values(self, scores: Mapping[str, Any]) -> Mapping[str, object]:
        """What the export takes for other `auto` keys than the threshold, given its validation scores."""
        return {}

    def for_job(self, job: Job) -> Self:
        """The task of a job with the same signature, sharing what this one has loaded."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), job=job.resolved())
        return twin


class Prediction(TaskCore[RowT, LabelsT]):
    """Optional: using the trained model."""

    @property
    def takes_schema(self) -> bool:
        return type(self).with_schema is not Prediction.with_schema

    def record_of(self, text: str) -> Record:
        """The row that a bare text stands for."""
        return {as_list(self.job.data.fields.text)[0]: text}

    def parse_input(self, record: Record, labels: LabelsT) -> RowT:
        """A row that is only to be predicted, whatever answer it may carry."""
        return self.parse(record)

    def predict(self, model: nn.Module, batch: Batch, rows: Sequence[RowT]) -> list[dict[str, Any]]:
        """The fields that `raytrain predict` adds to each of the batch's rows."""
        return [outcome.fields() for outcome in self.evaluate(model, batch)[1]]

    @property
    def has_fixed_schema(self) -> bool:
        """Whether training shows the model one prompt only, on which it then relies."""
        return False

    def with_schema(self, labels: LabelsT, schema: object) -> tuple[LabelsT, bool]:
        """The labels with that schema, and whether it is the one that they had."""
        raise UserError(f"--schema: it is for extraction, and this model's task is {self.job.task}")

    def weights_to_export(self, weights: dict[str, Tensor], labels: LabelsT) -> dict[str, Tensor]:
        """From a checkpoint's, for both the export and an adapter."""
        return weights

    def card(self, labels: LabelsT) -> Card | None:
        """What the model card says of using the export."""
        return None


class Task(
    Preparation[RowT, LabelsT],
    StartingModel[RowT, LabelsT],
    WholeSplits[RowT, LabelsT],
    Thresholds[RowT, LabelsT],
    Prediction[RowT, LabelsT],
):
    """The class to subclass, as `Task`, `Task[Row]` or `Task[Row, Labels]`."""
