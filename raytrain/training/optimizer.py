"""The optimizer, and which parameters share a learning rate and a weight decay."""

import re
from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from raytrain.job import Train
from raytrain.tasks.contract import TaskModel

MOMENTS = ("exp_avg", "exp_avg_sq")
# Biases and norms are vectors, except where a layer of experts stacks its biases, as `b1` and `b2`.
_STACKED_BIAS = re.compile(r"\.b\d$")


def create_optimizer(model: TaskModel, train: Train, masters: Mapping[str, Tensor] | None = None) -> torch.optim.Adam:
    """It updates `masters`, by name, in place of the model's own parameters if they are given."""
    depths = _depths_in_encoder(model)  # By module, since a head may well have "encoder" in its name.
    members: dict[tuple[str, float, bool], list[Tensor]] = defaultdict(list)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            part = "encoder" if parameter in depths else "head"
            decays = train.decay_biases_and_norms or (parameter.ndim > 1 and not _STACKED_BIAS.search(name))
            factor = train.layer_decay ** depths.get(parameter, 0)
            members[part, factor, decays].append(masters[name] if masters else parameter)
    groups = [
        {"params": parameters, "part": part, "lr_factor": factor, "weight_decay": train.weight_decay * decays}
        for (part, factor, decays), parameters in members.items()
    ]
    kind = torch.optim.AdamW if train.optimizer == "adamw" else torch.optim.Adam
    return kind(groups, betas=(train.betas[0], train.betas[1]), eps=train.epsilon, fused=True)


def _depths_in_encoder(model: TaskModel) -> dict[Tensor, int]:
    """How many layers lie above each parameter. Embeddings are at the bottom, wherever they are declared."""
    layers = model.layers()
    above = {layer: len(layers) - 1 - index for index, layer in enumerate(layers)}
    depths: dict[Tensor, int] = {}
    depth = len(layers)
    for module in model.encoder.modules():
        depth = above.get(module, depth)
        own = len(layers) if isinstance(module, nn.Embedding) else depth
        depths |= dict.fromkeys(module.parameters(recurse=False), own)
    return depths


def set_rates(optimizer: torch.optim.Optimizer, rates: Mapping[str, float]) -> None:
    for group in optimizer.param_groups:
        group["lr"] = rates[group["part"]] * group["lr_factor"]


def allocate_moments(optimizer: torch.optim.Optimizer, tensors: list[Tensor]) -> None:
    """Adam would wait for its first update, but a checkpoint is loaded into these."""
    for tensor in tensors:
        moments = {moment: torch.zeros_like(tensor) for moment in MOMENTS}
        optimizer.state[tensor] = {"step": torch.zeros((), device=tensor.device), **moments}
