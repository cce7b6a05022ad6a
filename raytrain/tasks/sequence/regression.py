"""A number for a text or a pair of texts.

A head's weights move by about the learning rate in a step, so it could never reach prices or years. It is trained on
standardised targets, and the export's last layer takes in their mean and scale.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, SupportsFloat, TypedDict

import numpy as np
import torch
from torch import Tensor, nn

from raytrain.errors import RowError
from raytrain.models.loading import output_layer
from raytrain.results import Start
from raytrain.tasks.correlation import correlations
from raytrain.tasks.encoder_task import HeadSettings, head_for
from raytrain.tasks.fields import Record, brief, unwrapped
from raytrain.tasks.outcome import Counts, Mistake, Outcome
from raytrain.tasks.sequence.sequence_model import Inputs, Loss, SequenceModel
from raytrain.tasks.sequence.sequence_task import Row, SequenceTask

_USUAL_NORMS = 0.05, 20.0
"""The least and the most that a trained head's weights measure, for targets with a deviation of 1."""
_NEW_NORM = 0.4
_LARGEST = 1e18
"""The square of a larger target is infinite in fp32."""


class RegressionLabels(TypedDict):
    """These describe the training targets."""

    mean: float
    deviation: float


class Units(NamedTuple):
    """A head's output `x` stands for `x * scale + mean`."""

    mean: float = 0.0
    scale: float = 1.0


class _RegressionModel(SequenceModel):
    units = Units()

    def exact_modules(self) -> list[nn.Module]:
        """bf16 would round a year to a multiple of 8, and fp16 has no number above 65,504."""
        head = output_layer(self.original)
        return [head[1]] if head else []

    def _outputs(self, logits: Tensor, inputs: Inputs, *, predict: bool) -> Tensor | tuple[Tensor, Tensor]:
        """The loss reads in the user's units, and its gradient is that of the standardised one."""
        mean, scale = self.units
        found = logits.double() * scale + mean
        loss = torch.where(inputs.scored, self._loss(found, inputs), 0).sum()
        if predict:
            return loss, found
        standardised = loss / scale**2
        return (loss.detach() + (standardised - standardised.detach())).float()


class RegressionTask(SequenceTask[RegressionLabels]):
    @property
    def export_dtype(self) -> torch.dtype:
        return torch.float32  # For the sake of the head, which answers in the user's units.

    def parse(self, record: Record) -> Row:
        field = self.job.data.fields.label
        texts, given = self.read_texts(record), unwrapped(record.get(field))
        label = None if given is None else _number(given)
        if label is not None and not abs(label) < _LARGEST:
            raise RowError(f"'{field}' should be a finite number, not {brief(given)}")
        return self.row_of(texts, label)

    def gather_labels(self, rows: Iterable[Row]) -> list[float]:
        """Returns the targets' number, mean and variance."""
        targets = np.array([row.label for row in rows if row.label is not None])
        return [len(targets), float(targets.mean()), float(targets.var())] if len(targets) else [0, 0, 0]

    def merge_labels(self, parts: Iterable[list[float]], training: RegressionLabels | None = None) -> RegressionLabels:
        if training:
            return training
        sizes, means, variances = np.array(list(parts), np.float64).T
        shares = sizes / max(sizes.sum(), 1)
        mean = float(shares @ means)
        return {"mean": mean, "deviation": math.sqrt(shares @ (variances + (means - mean) ** 2))}

    def _units(self, labels: RegressionLabels, layer: nn.Linear) -> Units:
        if not (self.job.regression.standardize and labels):  # A model from elsewhere has none.
            return Units()
        if layer.bias is None:  # As on a decoder. Nothing could take in the mean.
            return Units(0.0, math.hypot(labels["mean"], labels["deviation"]) or 1.0)
        return Units(labels["mean"], labels["deviation"] or 1.0)

    @torch.no_grad()
    def carry_head(self, original: nn.Module, start: Start, labels: RegressionLabels) -> Start:
        """A head that was trained for such targets answers as it did. One for other units keeps only its direction."""
        head = output_layer(original) if self.job.regression.standardize and labels else None
        if not head or head[0] in start["fresh"]:
            return start
        layer = head[1]
        mean, scale = self._units(labels, layer)
        weight = layer.weight.double() / scale
        bias = weight.new_zeros(1) if layer.bias is None else (layer.bias.double() - mean) / scale
        if not (_USUAL_NORMS[0] < weight.norm() < _USUAL_NORMS[1] and bias.abs() < 1 + weight.abs().sum()):
            weight, bias = nn.functional.normalize(layer.weight.double()) * _NEW_NORM, torch.zeros_like(bias)
        for parameter, values in zip(layer.parameters(), (weight, bias), strict=False):
            parameter.data = values.float()  # Not in place, as it may be mapped from its file.
        return start

    def wrap(self, original: Any, labels: RegressionLabels, *, is_export: bool) -> SequenceModel:
        model = _RegressionModel(original, self.loss(labels), takes_choices=False)
        if not is_export and (head := output_layer(original)):
            model.units = self._units(labels, head[1])
        return model

    def weights_to_export(self, weights: dict[str, Tensor], labels: RegressionLabels) -> dict[str, Tensor]:
        if not (head := output_layer(self.meta_network(self.head_config(labels)))):
            return weights
        name, (mean, scale) = head[0], self._units(labels, head[1])
        shifts = {f"{name}.{part}": mean * (part == "bias") for part, _ in head[1].named_parameters()}
        return weights | {key: (weights[key].double() * scale + shift).float() for key, shift in shifts.items()}

    def describe_task(self, labels: RegressionLabels) -> str:
        return "regression, with one number for each row"

    def head_settings(self, labels: RegressionLabels) -> HeadSettings:
        return head_for(["score"], problem_type="regression")

    def targets(self, rows: Sequence[Row], labels: RegressionLabels) -> tuple[Tensor, list[bool]]:
        targets = torch.tensor([row.label or 0.0 for row in rows], dtype=torch.float64)
        return targets, [row.label is not None for row in rows]

    def loss(self, labels: RegressionLabels) -> Loss:
        return _squared_error

    def outcome(self, row: Row, logits: Tensor, head: HeadSettings) -> Outcome:
        found = logits.item()
        if row.label is None:
            return Outcome(row.shown, found, Counts())
        counts = Counts([(repr(row.label), repr(found))])  # Ranks need every pair.
        mistake = Mistake(abs(found - row.label), [f"{row.label:.7g}"], [f"{found:.7g}"])
        return Outcome(row.shown, found, counts, mistake=mistake)

    def metric_names(self, labels: RegressionLabels) -> list[str]:
        """A correlation is blind to an offset, so it would pick checkpoints that are far off in the user's units."""
        return ["r2", "pearson", "spearman"] if self.job.regression.standardize else ["pearson", "spearman", "r2"]

    def metrics(self, counts: Counts, labels: RegressionLabels) -> dict[str, object]:
        if not counts:
            return {}
        gold, found = np.array(sorted(counts.elements()), np.float64).T
        squared = float(np.square(found - gold).mean())
        return {
            **correlations(gold, found),
            "rmse": math.sqrt(squared),
            "mae": float(np.abs(found - gold).mean()),
            "r2": 1 - squared / float(gold.var()) if np.ptp(gold) else 0.0,
        }


def _number(given: object) -> float:
    """Returns NaN for what is not a number."""
    try:
        return float(given) if isinstance(given, str | SupportsFloat) else np.nan
    except ValueError:
        return np.nan


def _squared_error(logits: Tensor, inputs: Inputs) -> Tensor:
    return (logits[:, 0] - inputs.targets).square()
