"""A language model's output layer that computes the loss itself, a few tokens at a time.

A chunk's logits are turned into their own gradient in place, and multiplied out at once. So the vocabulary costs the
memory of one chunk, and no product is computed twice.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from raytrain.models.kernels import linear

# By whether the device is a GPU.
LOGITS_IN_A_CHUNK = {False: 2**23, True: 2**27}
_LEAST_TOKENS = 128
"""With fewer tokens in a chunk, reading the weight takes longer than multiplying by it."""


class Squash(NamedTuple):
    """Some families scale their logits, and then holds them within `cap` by a tanh."""

    scale: float = 1.0
    cap: float | None = None


class OutputLayer(nn.Linear):
    """The loss is computed in the layer's own call, since only then does ZeRO 3 gather its weight."""

    def forward(
        self, input: Tensor, targets: Tensor | None = None, squash: Squash | None = None, *, summed: bool = True
    ) -> Any:
        """Returns the logits, or the loss of `targets`. Without gradients, it gives each loss and best token."""
        if targets is None:
            return linear(input, self.weight, self.bias)
        device = input.device.type
        autocasts = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
        states = input.to(torch.get_autocast_dtype(device) if autocasts else self.weight.dtype)
        arguments = states, self.weight, self.bias, targets, squash or Squash()
        if torch.is_grad_enabled():
            return (_SummedLoss if summed else _Losses).apply(*arguments)  # type: ignore[no-untyped-call]
        return _sweep(*arguments)[:2]


class _SummedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, states: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, squash: Squash
    ) -> Tensor:
        context.squash, context.gradients = squash, None
        if states.dtype == torch.float16:  # Its gradients fit only under the loss scale, which comes with `backward`.
            context.save_for_backward(states, weight, bias, targets)
            return _sweep(states, weight, bias, targets, squash)[0].sum()
        losses, _, context.gradients = _sweep(states, weight, bias, targets, squash, context.needs_input_grad[:3])
        return losses.sum()

    @staticmethod
    def backward(context: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        gradients, context.gradients = context.gradients, None
        if gradients is None:
            states, weight, bias, targets = context.saved_tensors
            wanted = context.needs_input_grad[:3]
            return *_sweep(states, weight, bias, targets, context.squash, wanted, outer[0])[2], None, None
        return *(None if each is None else each.mul_(outer[0]) for each in gradients), None, None


class _Losses(torch.autograd.Function):
    """Each token's weight comes only with `backward`, so its logits are computed again there."""

    @staticmethod
    def forward(
        context: Any, states: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, squash: Squash
    ) -> Tensor:
        context.squash = squash
        context.save_for_backward(states, weight, bias, targets)
        return _sweep(states, weight, bias, targets, squash)[0]

    @staticmethod
    def backward(context: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        states, weight, bias, targets = context.saved_tensors
        wanted = context.needs_input_grad[:3]
        return *_sweep(states, weight, bias, targets, context.squash, wanted, outer[0])[2], None, None


def _sweep(
    states: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    squash: Squash,
    wanted: Sequence[bool] = (False, False, False),
    factor: Tensor | float = 1.0,
) -> tuple[Tensor, Tensor, list[Tensor | None]]:
    """Returns each token's loss and best guess, and `factor` times the `wanted` gradients of the first arguments."""
    losses, best = torch.empty_like(targets, dtype=torch.float32), torch.empty_like(targets)
    to_states, to_weight, to_bias = gradients = [
        torch.zeros_like(each) if each is not None and is_wanted else None
        for each, is_wanted in zip((states, weight, bias), wanted, strict=True)
    ]
    weight, bias = weight.to(states.dtype), None if bias is None else bias.to(states.dtype)
    size = max(LOGITS_IN_A_CHUNK[states.is_cuda] // len(weight), _LEAST_TOKENS)
    for start in range(0, len(targets), size):
        chunk = slice(start, start + size)
        logits, gold = linear(states[chunk], weight, bias).float(), targets[chunk, None]
        slope = _squash(logits, squash)
        if not any(wanted):
            best[chunk] = logits.argmax(1)
        of_gold = logits.sub_(logits.amax(1, keepdim=True)).gather(1, gold)
        total = logits.exp_().sum(1, keepdim=True)
        losses[chunk] = (total.log() - of_gold)[:, 0]
        if not any(wanted):
            continue
        own = factor[chunk, None] if isinstance(factor, Tensor) and factor.ndim else factor
        logits.scatter_add_(1, gold, -total).mul_(own * squash.scale / total)
        gradient = (logits if slope is None else logits.mul_(slope)).to(states.dtype)
        if to_states is not None:
            to_states[chunk] = linear(gradient, weight.T)
        if to_weight is not None and to_weight.dtype == gradient.dtype:
            to_weight.addmm_(gradient.T, states[chunk])
        elif to_weight is not None:
            to_weight += gradient.T @ states[chunk]
        if to_bias is not None:
            to_bias += gradient.sum(0)
    return losses, best, gradients


def _squash(logits: Tensor, squash: Squash) -> Tensor | None:
    """Changes the logits in place. Returns the slope of the tanh, if there is one."""
    if squash.scale != 1:
        logits.mul_(squash.scale)
    if not squash.cap:
        return None
    slope = logits.div_(squash.cap).tanh_().square().neg_().add_(1)
    logits.mul_(squash.cap)
    return slope
