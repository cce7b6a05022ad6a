"""A classifier that reads the mean of the encoder's states, and still loads as one of transformers' own.

A frozen encoder's mean says far more of a text than its first token does, but most of transformers' classifiers read
only that token. So the export gets one more layer, which attends to all tokens alike and hands their mean to the first.
Training computes the same directly.
"""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedConfig

_GAIN = 16
"""A layer adds the first token's own state, which the mean must outweigh. More could overflow in fp16."""
NAME = "pooling"
"""The module's name in a checkpoint."""


class _Layer(NamedTuple):
    """Where a family keeps its layers, and the parts of one."""

    stack: str = "encoder.layer"
    value: str = "attention.self.value"
    output: str = "attention.output.dense"
    first_norm: str = "attention.output.LayerNorm"
    last_norm: str = "output.LayerNorm"


_LAYERS = {
    **dict.fromkeys(["bert", "ernie", "roberta", "xlm-roberta", "camembert"], _Layer()),
    "deberta-v2": _Layer(value="attention.self.value_proj"),
    "distilbert": _Layer(
        "transformer.layer", "attention.v_lin", "attention.out_lin", "sa_layer_norm", "output_layer_norm"
    ),
}


def takes_a_layer(config: PreTrainedConfig) -> bool:
    return config.model_type in _LAYERS


class MeanPooling(nn.LayerNorm):
    """Its weights are those of the added layer's last norm."""

    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__(config.hidden_size, getattr(config, "layer_norm_eps", 1e-12))

    def pool(self, first: Tensor, mean: Tensor) -> Tensor:
        return self(functional.layer_norm(first + _GAIN * mean, self.normalized_shape, eps=self.eps))  # type: ignore[no-any-return]


def with_pooling_layer(weights: Mapping[str, Tensor], config: PreTrainedConfig, prefix: str) -> dict[str, Tensor]:
    """The export's weights. `config` already counts the added layer, and `prefix` names the encoder."""
    names, last = _LAYERS[config.model_type], config.num_hidden_layers - 1
    below, added = (f"{prefix}.{names.stack}.{number}." for number in (last - 1, last))
    layer = {
        name.removeprefix(below): torch.zeros_like(each) for name, each in weights.items() if name.startswith(below)
    }
    layer[f"{names.value}.weight"].fill_diagonal_(1)
    layer[f"{names.output}.weight"].fill_diagonal_(_GAIN)
    layer[f"{names.first_norm}.weight"].fill_(1)
    layer |= {f"{names.last_norm}.{kind}": weights[f"{NAME}.{kind}"] for kind in ("weight", "bias")}
    kept = {name: each for name, each in weights.items() if not name.startswith(f"{NAME}.")}
    return kept | {added + name: each for name, each in layer.items()}
