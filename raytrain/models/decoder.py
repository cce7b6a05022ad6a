"""One way to call any of transformers' causal language models: for the loss of some tokens, and to generate.

The families in `PACKED_FAMILIES` run on packed tokens, and their loss is computed in chunks. Any other runs its own
forward pass on padded rows, and makes its own logits.
"""

from collections.abc import Sequence
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed, nn
from torch.nn import functional
from transformers import Conv1D, PreTrainedConfig

from raytrain.models import causal_attention
from raytrain.models.causal_attention import Shared
from raytrain.models.kernels import linear, use_fast_linear
from raytrain.models.output_layer import OutputLayer, Squash
from raytrain.models.packing import Packed
from raytrain.models.transformers_compat import NewGELUActivation, is_recurrent

PACKED_FAMILIES = (
    *("gpt2", "gpt_bigcode", "gpt_neox", "llama", "mistral", "ministral", "mixtral", "smollm3", "starcoder2"),
    *("qwen2", "qwen3", "qwen3_moe", "gemma", "gemma3_text", "phi", "phi3"),
    *("olmo", "olmo2", "olmo3", "olmoe", "granite", "cohere", "cohere2", "glm4"),
)
"""Their tokens meet only in plain attention. The tests hold each one to its own forward pass."""


def can_pack(config: PreTrainedConfig) -> bool:
    is_built_in = type(config).__module__.startswith("transformers.")
    # The routers' loss is a mean over all tokens, so it needs the shared ones as often as they occur.
    obstacles = ("output_router_logits", "use_bidirectional_attention", "add_cross_attention")
    return (
        is_built_in and config.model_type in PACKED_FAMILIES and not any(getattr(config, each, 0) for each in obstacles)
    )


class _Conv1D(Conv1D):
    def forward(self, x: Tensor) -> Any:
        return linear(x, self.weight.T, self.bias)


def adapt(network: Any) -> None:
    """Changes how its modules run, and touches no weight."""
    use_fast_linear(network)
    for module in list(network.modules()):
        if type(module) is Conv1D:
            module.__class__ = _Conv1D
        for name, child in module.named_children():
            if type(child) is NewGELUActivation:  # The same function, in one operator and not in eight.
                setattr(module, name, nn.GELU("tanh"))
    if can_pack(network.config):
        network.set_attn_implementation(causal_attention.IMPLEMENTATION)
        network.get_output_embeddings().__class__ = OutputLayer
    elif getattr(network.config.get_text_config(), "attn_logit_softcapping", None):
        network.set_attn_implementation("eager")  # transformers 5.17 takes `sdpa`, which leaves out the cap.


class TokenLosses(NamedTuple):
    loss: Tensor
    """The loss is summed over the targets."""
    losses: Tensor | None = None
    """Each target has a loss here, where gradients are off or `summed` is false."""
    best: Tensor | None = None
    """This is given only where gradients are off."""


def token_losses(network: Any, rows: Shared | Packed, targets: Tensor, *, summed: bool = True) -> TokenLosses:
    """`targets` are the tokens that should follow those in the rows' `outputs`."""
    if isinstance(rows, Shared):
        return _packed_losses(network, rows, targets, summed)
    return _padded_losses(network, rows, targets)


def _packed_losses(network: Any, shared: Shared, targets: Tensor, summed: bool) -> TokenLosses:
    rows = shared.rows
    token_ids, positions = (each.index_select(0, shared.kept)[None] for each in (rows.token_ids, rows.positions))
    ready_mask = rows.grid.filled.new_empty(1, 1, 0, 0)  # With four dimensions, so that transformers builds none.
    states = network.base_model(
        input_ids=token_ids, position_ids=positions, attention_mask=ready_mask, use_cache=False, shared_rows=shared
    ).last_hidden_state[0]
    wanted = states.index_select(0, shared.sources.index_select(0, rows.outputs))
    found = network.get_output_embeddings()(wanted, targets, _squash_of(network.config), summed=summed)
    if not torch.is_grad_enabled():
        return TokenLosses(found[0].sum(), *found)
    return TokenLosses(found) if summed else TokenLosses(found.sum(), found)


def _squash_of(config: PreTrainedConfig) -> Squash:
    if config.model_type == "granite":
        return Squash(1 / config.logits_scaling)
    if config.model_type.startswith("cohere"):
        return Squash(config.logit_scale)
    return Squash(cap=config.final_logit_softcapping if config.model_type == "gemma3_text" else None)


def _padded_losses(network: Any, rows: Packed, targets: Tensor) -> TokenLosses:
    grid = rows.grid
    cells = grid.cells.index_select(0, rows.outputs)
    selected = False

    def only_wanted(_: nn.Module, arguments: tuple[Tensor, ...]) -> Tensor | None:
        nonlocal selected
        selected = arguments[0].shape[:-1] == grid.items.shape
        return arguments[0].flatten(0, 1).index_select(0, cells)[None] if selected else None

    with (network.get_output_embeddings() or nn.Identity()).register_forward_pre_hook(only_wanted):
        output = network(input_ids=grid.pad(rows.token_ids), attention_mask=grid.filled.long(), use_cache=False)
    logits = (output.logits[0] if selected else output.logits.flatten(0, 1).index_select(0, cells)).float()
    losses = functional.cross_entropy(logits, targets, reduction="none")
    if not torch.is_grad_enabled():
        return TokenLosses(losses.sum(), losses, logits.argmax(1))
    if isinstance(balance := getattr(output, "aux_loss", None), Tensor):
        weight = getattr(network.config.get_text_config(), "router_aux_loss_coef", 0)
        return TokenLosses(losses.sum() + len(targets) * float(weight) * balance, losses)
    return TokenLosses(losses.sum(), losses)


def generate(network: Any, prompts: Sequence[Sequence[int]], device: torch.device, *, sharded: bool) -> list[list[int]]:
    """Returns what follows each prompt, up to a token that stops it. An empty prompt is passed over."""
    settings = network.generation_config
    asked = sorted((place for place, prompt in enumerate(prompts) if prompt), key=lambda place: len(prompts[place]))
    pads = _takes_padding_in_front(network)
    groups = [list(group) for _, group in groupby(asked, lambda place: pads or len(prompts[place]))]
    if sharded:  # Every rank must call the model equally often.
        distributed.all_reduce(most := torch.tensor(len(groups), device=device), distributed.ReduceOp.MAX)
        groups += [[]] * (int(most) - len(groups))
    answers: list[list[int]] = [[] for _ in prompts]
    for group in groups:
        own = [prompts[place] for place in group] or [[settings.pad_token_id]]
        width = len(own[-1])
        token_ids = torch.tensor([[settings.pad_token_id] * (width - len(each)) + [*each] for each in own])
        mask = torch.arange(width, 0, -1) <= torch.tensor([[len(each)] for each in own])
        generated = network.generate(
            input_ids=token_ids.to(device), attention_mask=mask.long().to(device), synced_gpus=sharded
        )
        for place, tokens in zip(group, generated[:, width:].tolist(), strict=False):
            ends = (index for index, token in enumerate(tokens) if token in settings.eos_token_id)
            answers[place] = tokens[: next(ends, None)]
    return answers


def _takes_padding_in_front(network: Any) -> bool:
    """Padding would shift absolute positions, or enter a recurrent state. Then only prompts of one length meet."""
    is_rotary = getattr(network.config.get_text_config(), "rope_parameters", None)
    return can_pack(network.config) or bool(is_rotary and not is_recurrent(network))
