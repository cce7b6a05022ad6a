"""A classifier of transformers that gives logits for each text, run on packed tokens."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.modeling_outputs import BaseModelOutputWithPooling

from raytrain.models.encoder import needs_padding, padded_inputs
from raytrain.models.packing import Grid, Packed
from raytrain.tasks.base_models import HeadModel
from raytrain.tasks.sequence.mean_pooling import MeanPooling


class Inputs(NamedTuple):
    packed: Packed
    rows: Grid
    """The sequences of each row."""
    targets: Tensor
    scored: Tensor
    """[rows]: false for a row without a target, whose entry in `targets` is a stand-in."""


Loss = Callable[[Tensor, Inputs], Tensor]
"""A loss turns the logits of each sequence into the loss of each row."""


def pools_by_mean(config: PreTrainedConfig) -> bool:
    return bool(getattr(config, "classifier_pooling", None) == "mean")


class SequenceModel(HeadModel):
    def __init__(self, original: Any, loss: Loss, *, takes_choices: bool, adds_pooling: bool = False) -> None:
        super().__init__(original)
        self.pooling = MeanPooling(self.encoder.config) if adds_pooling else None
        if (pooler := getattr(self.encoder, "pooler", None)) is not None:
            pooler.requires_grad_(True)
            self.grown = [f"{original.base_model_prefix}.pooler"]  # A pretrained encoder may come without one.
        if not needs_padding(self.encoder.config):
            setattr(original, original.base_model_prefix, _Encoded(pooler))
        self._loss = loss
        self._takes_choices = takes_choices

    def forward(self, inputs: Inputs, *, predict: bool = False, pooled: bool = False) -> Tensor | tuple[Tensor, Tensor]:
        if pooled:
            return self.pooled(inputs.packed)
        if self.onnx:
            return self._outputs(self.onnx(inputs.packed), inputs, predict=predict)
        arguments = self._arguments(inputs.packed)
        if self._takes_choices:  # Each as a question of its own, since rows may differ in their number of choices.
            arguments = {name: tensor[:, None] for name, tensor in arguments.items()}
        logits = self.original(**arguments, return_dict=True).logits.float()
        return self._outputs(logits, inputs, predict=predict)

    def _outputs(self, logits: Tensor, inputs: Inputs, *, predict: bool) -> Tensor | tuple[Tensor, Tensor]:
        loss = torch.where(inputs.scored, self._loss(logits, inputs), 0).sum()
        return (loss, logits) if predict else loss

    def _arguments(self, packed: Packed) -> dict[str, Tensor]:
        """The head of a packed encoder is shown only the one state that it would have picked, or averaged."""
        config, grid = self.encoder.config, packed.grid
        if needs_padding(config):
            return padded_inputs(config, packed)
        return {"inputs_embeds": self.pooled(packed)[:, None], "attention_mask": grid.filled[:, :1].long()}

    def pooled(self, packed: Packed) -> Tensor:
        """A batch that was collated for a model with `pooling` also serves its export, which reads the first token."""
        if not (self.pooling or pools_by_mean(self.encoder.config)):
            first: Tensor = self.encode(packed._replace(outputs=packed.bounds[:-1].long()))
            return first
        states, filled = packed.grid.pad(self.encode(packed)), packed.grid.filled[..., None]
        mean = (states * filled).sum(1) / filled.sum(1)
        return self.pooling.pool(states[:, 0], mean) if self.pooling else mean


class _Encoded(nn.Module):
    """Stands in for the encoder, and hands on the states that it is given."""

    def __init__(self, pooler: nn.Module | None) -> None:
        super().__init__()
        self.pooler = pooler

    def forward(self, *_: object, inputs_embeds: torch.FloatTensor, **__: object) -> BaseModelOutputWithPooling:
        return BaseModelOutputWithPooling(inputs_embeds, self.pooler(inputs_embeds) if self.pooler else None)
