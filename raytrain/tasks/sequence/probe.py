"""A classifier's head as logistic regression on the frozen encoder's states."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from transformers import PreTrainedConfig

from raytrain.models.encoder import needs_padding
from raytrain.tasks.sequence.mean_pooling import NAME, takes_a_layer

_SPREAD = 0.5
"""Of what the head's hidden layer hands to its activation, which is then nearly linear."""
_PENALTY = 1.0
"""Strong enough to leave the head unsure of its own rows. Training then still has a reason to move them apart."""
_ITERATIONS = 50


class _Head(NamedTuple):
    """The two layers of a family's head, and what lies between them."""

    hidden: str
    output: str = "classifier"
    activation: Callable[[Tensor], Tensor] = torch.tanh
    shift: float = 0.0
    """Keeps most values above the activation's bend."""


_HEADS = {
    "bert": _Head("bert.pooler.dense"),
    "ernie": _Head("ernie.pooler.dense"),
    **dict.fromkeys(["roberta", "xlm-roberta", "camembert"], _Head("classifier.dense", "classifier.out_proj")),
    "distilbert": _Head("pre_classifier", activation=torch.relu, shift=_SPREAD),
    "deberta-v2": _Head("pooler.dense", activation=functional.gelu, shift=2 * _SPREAD),
    "modernbert": _Head("head.dense", activation=lambda x: functional.layer_norm(functional.gelu(x), x.shape[-1:])),
}


def can_probe(config: PreTrainedConfig) -> bool:
    is_square = getattr(config, "pooler_hidden_size", None) in (None, getattr(config, "hidden_size", None))
    return config.model_type in _HEADS and is_square and not needs_padding(config)


def fit_probe(config: PreTrainedConfig, states: Tensor, targets: Tensor, weights: Tensor) -> dict[str, Tensor]:
    """The head's parameters. `weights` has one for each class."""
    head, states, size = _HEADS[config.model_type], states.double(), states.shape[1]
    mean, variances = states.mean(0), states.var(0, correction=0)
    scales = _SPREAD / ((variances + variances.mean()) / 2 + 1e-8).sqrt()  # Halfway to one scale for each dimension.
    if takes_a_layer(config):
        found = {f"{NAME}.weight": scales, f"{NAME}.bias": -scales * mean, f"{head.hidden}.weight": torch.eye(size)}
        found[f"{head.hidden}.bias"] = torch.full([size], head.shift)
        hidden = (states - mean) * scales + head.shift
    else:  # Its layer has no bias, so it drops the direction that all texts share.
        shared = functional.normalize(mean, dim=0)
        found = {f"{head.hidden}.weight": scales[:, None] * (torch.eye(size) - shared.outer(shared))}
        hidden = states @ found[f"{head.hidden}.weight"].T
        found["head.norm.weight"] = torch.ones(size)
    found[f"{head.output}.weight"], found[f"{head.output}.bias"] = _regress(head.activation(hidden), targets, weights)
    return {name: each.float().contiguous() for name, each in found.items()}


def _regress(features: Tensor, targets: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """It has one optimum, so rounding in the states, as on another number of workers, hardly moves the result."""
    centre = features.mean(0)
    length = (features - centre).norm(dim=1).mean() + 1e-8
    inputs = functional.pad((features - centre) / length, (0, 1), value=1)
    solution = inputs.new_zeros(len(weights), inputs.shape[1], requires_grad=True)
    optimizer = torch.optim.LBFGS([solution], max_iter=_ITERATIONS, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        misfit = functional.cross_entropy(inputs @ solution.T, targets, weights.double(), reduction="sum")
        total = (misfit + _PENALTY / 2 * solution.square().sum()) / len(inputs)
        total.backward()
        return total

    optimizer.step(loss)
    slopes, biases = solution.detach()[:, :-1] / length, solution.detach()[:, -1]
    return slopes, biases - slopes @ centre
