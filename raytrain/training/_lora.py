"""LoRA through peft: adding adapters to the encoder, and exporting them merged or by themselves."""

from pathlib import Path
from typing import Any

from torch import Tensor, nn

from raytrain._errors import UserError, did_you_mean
from raytrain.job import Job
from raytrain.tasks._task import TaskModel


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
