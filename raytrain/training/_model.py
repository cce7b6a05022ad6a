"""A task's model as the job wants it trained: adapted, frozen, checkpointed and compiled."""

import copy
from collections.abc import Sequence
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from raytrain._errors import UserError, did_you_mean
from raytrain.job import Job, Train
from raytrain.tasks._task import Task, TaskModel
from raytrain.training._lora import add_adapters

_MOST_GRAPHS = 64
"""A layer has a graph for each of: training or not, last or not, first or not, and sizes of 0 or 1."""


class StartingPoints:
    """Keeps the model that a task last built, so that the next trial copies it and does not load it."""

    def __init__(self) -> None:
        self._recipe: Any = None

    def build(self, task: Task[Any], labels: Any) -> TaskModel:
        job = task.job
        recipe = job.model_dump(exclude={"train"}), job.train.seed, labels
        if recipe != self._recipe:
            self._model = task.build_model(labels)
            self._recipe, self._random_state = recipe, torch.get_rng_state()
        torch.set_rng_state(self._random_state)  # Adapters draw their weights next.
        return copy.deepcopy(self._model)


def build_model(task: Task[Any], labels: Any, kept: StartingPoints | None = None) -> TaskModel:
    """With the weights of step 0, which are the same on every rank."""
    torch.manual_seed(task.job.train.seed)
    return adapt(kept.build(task, labels) if kept else task.build_model(labels), task.job)


def adapt(model: TaskModel, job: Job) -> TaskModel:
    """With the job's adapters, and frozen where it asks."""
    train = job.train
    if train.lora.rank:
        add_adapters(model, job)
    _freeze(model, train.freeze or ())
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise UserError("train.freeze: nothing that this data would train is left unfrozen")
    return model.train()


def _freeze(model: TaskModel, patterns: Sequence[str]) -> None:
    parameters = dict(model.named_parameters())
    for pattern in patterns:
        if pattern == "all_but_classifier":
            matched = set(parameters.values()) - set(model.classifier.parameters())
        elif pattern == "encoder":  # Whatever name its weights have.
            matched = set(model.encoder.parameters())
        else:
            matched = {each for name, each in parameters.items() if fnmatchcase(f"{name}.", f"{pattern}.*")}
        if not matched:
            names = ["all_but_classifier", *(name for name, _ in model.named_modules())]
            raise UserError(f"train.freeze: no parameter matches '{pattern}'; {did_you_mean(pattern, names)}")
        for parameter in matched:
            parameter.requires_grad_(False)


def tune_layers(model: TaskModel, train: Train) -> None:
    """Changes how the layers run, and leaves their names and weights as they are."""
    for layer in model.blocks():
        if train.compile:
            layer.forward = torch.compile(layer.forward, dynamic=True)
        if train.gradient_checkpointing:
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
    if train.compile:
        torch._dynamo.config.recompile_limit = _MOST_GRAPHS
        # Or two sizes that happen to be equal in the first batch are taken to be equal in all.
        torch.fx.experimental._config.use_duck_shape = False
