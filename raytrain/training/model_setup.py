"""A task's model as the job wants it trained: adapted, frozen, checkpointed and compiled."""

import copy
from collections.abc import Sequence
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from raytrain.errors import UserError, did_you_mean
from raytrain.job import Job, Train
from raytrain.tasks.contract import Task, TaskModel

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


def add_adapters(model: TaskModel, job: Job) -> None:
    import peft  # It takes a second or two, which a run without LoRA should not pay.

    learning = [each for head in model.heads().values() for each in head.parameters() if each.requires_grad]
    peft.inject_adapter_in_model(_config(model, job), model)
    for parameter in learning:  # peft freezes all but the adapters.
        parameter.requires_grad_(True)


def merge_adapters(model: TaskModel, job: Job, weights: dict[str, Tensor], folder: Path | None) -> dict[str, Tensor]:
    """`weights` with the adapters folded in. `model` is one without adapters, and is used up.

    With a `folder`, the adapters and all else that `model.name` lacks are also saved there.
    """
    import peft

    # A head is not an adapter's own until peft has copied it, so it is loaded first.
    model.load_state_dict({name.replace(".base_layer.", "."): each for name, each in weights.items()}, strict=False)
    config = _config(model, job, modules_to_save=[*model.heads(), *model.grown])
    adapted: Any = peft.get_peft_model(model, config)
    model.load_state_dict({name: each for name, each in weights.items() if ".lora_" in name}, strict=False)
    if folder:
        config.base_model_name_or_path = job.model.name
        adapted.save_pretrained(str(folder), save_embedding_layers=False)
    return dict(adapted.merge_and_unload().state_dict())


def _config(model: TaskModel, job: Job, **more: Any) -> Any:
    import peft

    lora = job.train.lora
    assert lora.rank
    in_layers = {module for block in model.blocks() for module in block.modules()}
    linear = [name for name, each in model.named_modules() if each in in_layers and isinstance(each, nn.Linear)]
    targets = []
    for ending in lora.targets or ():
        if not (matched := [name for name in linear if name.endswith(f".{ending}")]):
            hint = did_you_mean(ending, (name.rpartition(".")[2] for name in linear))
            raise UserError(f"train.lora.targets: no linear layer's name ends in '{ending}'; {hint}")
        targets += matched
    return peft.LoraConfig(
        r=lora.rank,
        lora_alpha=lora.alpha or 2 * lora.rank,  # type: ignore[arg-type]
        lora_dropout=lora.dropout if job.model.dropout is None else job.model.dropout,
        target_modules=targets or linear,
        **more,
    )
