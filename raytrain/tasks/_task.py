"""The contract between a task and the loop. A task knows no ranks, and the loop no tasks."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from random import Random
from typing import Any, Generic, Self, TypeVar

import torch
from torch import Tensor, nn

from raytrain._errors import UserError
from raytrain._files import cached
from raytrain._storage import RemotePath, locate
from raytrain.data._passes import Measure
from raytrain.job import Job

RowT = TypeVar("RowT")
Counts = Counter[tuple[str, ...]]
"""What metrics are computed from. The counts of any two sets of rows add up to those of their union."""


@dataclass(frozen=True)
class Batch:
    """One micro-batch. It may have no rows, and must still run every module, with a loss of zero."""

    inputs: Any
    """The model's argument: named tuples, with tensors at any depth."""
    rows: int
    loss_units: int
    tokens: int
    padding: int
    references: Sequence[Any] = ()
    """For evaluation: what decoding and scoring need of each row."""

    def to(self, device: torch.device) -> "Batch":
        return replace(self, inputs=move(self.inputs, device))


def move(inputs: Any, device: torch.device) -> Any:
    return map_tensors(inputs, lambda tensor: tensor.to(device, non_blocking=True))


def map_tensors(inputs: Any, change: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(inputs, Tensor):
        return change(inputs)
    if hasattr(inputs, "_make"):
        return inputs._make(map_tensors(member, change) for member in inputs)
    return inputs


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

    def heads(self) -> dict[str, nn.Module]:
        return {
            name: child
            for name, child in self.named_children()
            if child is not self.encoder and list(child.parameters())
        }

    def layers(self) -> nn.ModuleList:
        """The encoder's stack, bottom first: the units of sharding, checkpointing, compiling and rate decay."""
        stacks = [module for module in self.encoder.modules() if isinstance(module, nn.ModuleList)]
        return max(stacks, key=lambda stack: len(list(stack.parameters())), default=nn.ModuleList())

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


class Task(ABC, Generic[RowT]):
    def __init__(self, job: Job) -> None:
        self.job = job
        place = locate(job.model.name, job.storage_options)
        self.model_folder = place.absolute() if isinstance(place, RemotePath) or place.is_dir() else None
        """Where every node finds the starting model, unless it is on the hub."""

    @cached_property
    def model_name(self) -> str:
        """The starting model, as `from_pretrained` takes it on this node."""
        if self.model_folder and not self.model_folder.is_dir():
            raise UserError(f"model.name: there is no folder {self.model_folder}")
        return str(cached(self.model_folder)) if self.model_folder else self.job.model.name

    def for_job(self, job: Job) -> Self:
        """The task of a job with the same signature, sharing what this one has loaded."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), job=job)
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        """A task travels as its job, and loads its tokenizer again where it lands."""
        return type(self), (self.job,), {"model_folder": self.model_folder}

    @property
    @abstractmethod
    def pads(self) -> bool:
        """Whether the model pads the rows of a micro-batch to one length."""

    @abstractmethod
    def signature(self) -> Any:
        """JSON that changes whenever parsing or measuring would. Raises `UserError` for a bad model."""

    @abstractmethod
    def parse(self, record: dict[str, Any]) -> RowT:
        """Raises `RowError` for a bad record."""

    def check_row(self, row: RowT, split: str) -> None:
        """Raises `RowError` for a row that would do in another split, such as one without a label."""

    @abstractmethod
    def gather_labels(self, rows: Iterable[RowT]) -> Any:
        """A JSON summary of the rows' labels."""

    @abstractmethod
    def merge_labels(self, parts: Iterable[Any]) -> Any:
        """For any split but the training one, the first part is that one's merged summary."""

    @abstractmethod
    def collator(self, labels: Any, *, training: bool) -> Collator[RowT]: ...

    @abstractmethod
    def build_model(self, labels: Any, export: Path | None = None) -> TaskModel:
        """The model that training starts from, or the one in `export`."""

    @abstractmethod
    def evaluate(self, model: nn.Module, batch: Batch) -> tuple[Tensor, list[dict[str, Any]], Counts]:
        """The summed loss, each row with its prediction as JSON, and the counts for `metrics`."""

    @abstractmethod
    def metric_names(self, labels: Any) -> list[str]:
        """The scores that `metrics` gives for such labels, the main one first. Higher is better."""

    @abstractmethod
    def metrics(self, counts: Counts, labels: Any) -> dict[str, Any]: ...

    @abstractmethod
    def export(self, weights: Mapping[str, Tensor], labels: Any, folder: Path) -> None:
        """Write a model that loads without raytrain."""
