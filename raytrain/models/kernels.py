"""Dropout, linear layers and attention within packed rows, each by the fastest way on its device.

On a CPU, torch spends longer on dropout's masks than on the products they thin. It multiplies fp32 matrices with MKL,
which leaves an AMD's AVX-512 unused, and so half its speed; oneDNN uses it.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, lru_cache, wraps
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from raytrain.models.packing import Packed, round_up
from raytrain.models.torch_compat import cpu_capabilities, flash_attention, onednn_product

_HALF = torch.bfloat16, torch.float16
_LEVELS, _MASK_STARTS = 2**16, 2**20
_LEAST_ROWS, _LEAST_WEIGHTS = 64, 2**16
_SIZES_PER_DOUBLING, _HALF_SIZES_PER_DOUBLING, _LEAST_STEP = 16, 4, 32
_LONGEST_AT_ONCE, _QUERIES_IN_A_BLOCK = 1024, 256
_SCORES_PER_ITERATION = 32_768
"""A CPU computes about so many attention scores in the time that Python takes for one iteration of a loop."""
_mask_streams: dict[tuple[int, torch.dtype], Tensor] = {}
_reuses_masks = ContextVar("reuses_masks", default=True)


def runs_eagerly_on_cpu(values: Tensor) -> bool:
    """The CPU's own kernels need this: `torch.compile` can trace neither their masks nor their loops."""
    return values.device.type == "cpu" and not torch.compiler.is_compiling()


def dropout(values: Tensor, rate: float) -> Tensor:
    dropped = min(round(rate * _LEVELS), _LEVELS - 1)
    if not dropped:
        return values
    if not runs_eagerly_on_cpu(values):
        return functional.dropout(values, rate)
    # Either way torch draws, so that `manual_seed` and gradient checkpointing replay the mask.
    size = values.numel()
    if _reuses_masks.get():
        start = int(torch.randint(_MASK_STARTS, ()))
        mask = _mask_stream(dropped, values.dtype, _MASK_STARTS + size)[start : start + size]
    else:
        mask = _drawn_mask(int(torch.randint(2**62, ())), dropped, values.dtype, size)
    return values * mask.view(values.shape)


@contextmanager
def reusing_masks(enabled: bool) -> Iterator[None]:
    token = _reuses_masks.set(enabled)
    try:
        yield
    finally:
        _reuses_masks.reset(token)


def _drawn_mask(seed: int, dropped: int, dtype: torch.dtype, size: int) -> Tensor:
    draws = np.random.SFC64(seed).random_raw(-(-size // 4)).view(np.int16)[:size]
    kept = torch.from_numpy((draws >= dropped - _LEVELS // 2).view(np.uint8))
    return kept.to(dtype).mul_(_LEVELS / (_LEVELS - dropped))


def _mask_stream(dropped: int, dtype: torch.dtype, length: int) -> Tensor:
    """Returns at least so many factors of one fixed random sequence.

    A mask is a stretch of it from a random start, so it needs one draw, and the backward pass keeps only a view.
    """
    stream = _mask_streams.get((dropped, dtype))
    if stream is None or len(stream) < length:
        with torch.inference_mode(False):
            stream = _mask_streams[dropped, dtype] = _drawn_mask(0, dropped, dtype, round_up(length, 1))
    return stream


class Dropout(nn.Dropout):
    def forward(self, input: Tensor) -> Tensor:
        return dropout(input, self.p if self.training else 0.0)


def configure_dropout(model: nn.Module, rate: float | None) -> None:
    """Put the cheap dropout in place of torch's, and set every rate to `rate` if one is given."""
    for module in list(model.modules()):
        for name, child in module.named_children():
            if type(child) is nn.Dropout:
                setattr(module, name, Dropout(child.p if rate is None else rate))
        for name, value in list(vars(module).items()):
            # Attention modules tend to keep their rate as a plain number.
            if rate is not None and "dropout" in name and isinstance(value, float):
                setattr(module, name, rate)


@cache
def onednn_is_faster() -> bool:
    """The CPU's make decides this and not a timing, so that every run on a machine rounds alike."""
    cpu = cpu_capabilities()
    return torch.backends.mkldnn.is_available() and "AMD" in cpu.get("cpu_name", "") and bool(cpu.get("avx512_f"))


def cpu_has_bf16() -> bool:
    """In hardware, which all CPUs with AMX have too. Others emulate it, several times slower than fp32."""
    return torch.backends.mkldnn.is_available() and bool(cpu_capabilities().get("avx512_bf16"))


def linear(values: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    if (
        runs_eagerly_on_cpu(values)
        and weight.numel() >= _LEAST_WEIGHTS
        and values.numel() >= _LEAST_ROWS * values.shape[-1]
        and torch.backends.mkldnn.enabled
    ):
        if weight.dtype in _HALF or torch.is_autocast_enabled("cpu"):
            # In half precision torch itself calls oneDNN, where a new size costs several times the product.
            return _cut(functional.linear(_filled_up(values, _HALF_SIZES_PER_DOUBLING), weight, bias), values)
        if values.dtype == weight.dtype == torch.float32 and onednn_is_faster():
            return _OneDnnLinear.apply(values, weight, bias)  # type: ignore[no-untyped-call]
    return functional.linear(values, weight, bias)


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Any:
        return linear(input, self.weight, self.bias)


def use_fast_linear(model: nn.Module) -> None:
    for module in model.modules():
        if type(module) is nn.Linear:
            module.__class__ = Linear


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(values, weight)
        # Detached, since the output may not be changed in place if it is a view.
        return _cut(onednn_product(_filled_up(values), weight, bias), values).detach()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        values, weight = context.saved_tensors
        gradient, (to_values, to_weight, to_bias) = _filled_up(gradients[0]), context.needs_input_grad
        return (
            _cut(onednn_product(gradient, weight.T), values) if to_values else None,
            onednn_product(gradient.T, _filled_up(values).T) if to_weight else None,
            gradient.sum(0) if to_bias else None,
        )


def _filled_up(values: Tensor, sizes_per_doubling: int = _SIZES_PER_DOUBLING) -> Tensor:
    """Makes a matrix, with rows of zeros up to one of a few sizes, since oneDNN compiles a kernel for each."""
    matrix = values.flatten(0, -2)
    missing = round_up(len(matrix), _LEAST_STEP, sizes_per_doubling) - len(matrix)
    return torch.cat([matrix, matrix.new_zeros(missing, matrix.shape[1])]) if missing else matrix.contiguous()


def _cut(matrix: Tensor, like: Tensor) -> Tensor:
    return matrix[: like.shape[:-1].numel()].view(*like.shape[:-1], -1)


def attend(
    query: Tensor, key: Tensor, value: Tensor, packed: Packed, dropout_rate: float, reach: int | None = None
) -> Tensor:
    """All tensors are [tokens, heads, head size]. `reach` is how far to each side a token may look."""
    if has_flash(query):
        return flash_attention(query, key, value, packed.bounds, packed.grid.items.shape[1], dropout_rate, reach)
    kernel = attend_row_by_row if runs_eagerly_on_cpu(query) else attend_on_grid
    return kernel(query, key, value, packed, dropout_rate, reach)


def in_fp32(kernel: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Runs a CPU's small products of ever new sizes in fp32, since in half precision oneDNN compiles each anew."""

    def widened(argument: object) -> object:
        if type(argument) is tuple:
            return tuple(map(widened, argument))
        return argument.float() if isinstance(argument, Tensor) and argument.dtype in _HALF else argument

    @wraps(kernel)
    def run(query: Tensor, *arguments: object) -> Tensor:
        with torch.autocast("cpu", enabled=False):
            return kernel(*map(widened, (query, *arguments))).to(query.dtype)

    return run


def has_flash(query: Tensor) -> bool:
    fits = query.dtype != torch.float32 and query.shape[-1] % 8 == 0 and query.shape[-1] <= 128
    return fits and query.is_cuda and _is_ampere_or_newer(query.device)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_ampere_or_newer(device: torch.device) -> bool:
    return _capability(device) >= (8, 0) and torch.backends.cuda.is_flash_attention_available()


_capability = cache(torch.cuda.get_device_capability)


def attend_on_grid(
    query: Tensor, key: Tensor, value: Tensor, packed: Packed, dropout_rate: float, reach: int | None
) -> Tensor:
    """Makes one fused call for all rows, padded to one length."""
    grid = packed.grid
    visible = grid.filled[:, None, None, :]
    if reach is not None:
        # Padding looks everywhere, since a cell with nothing in sight may yield NaN.
        visible = visible & (_near(visible.shape[-1], reach, query) | ~grid.filled[:, None, :, None])
    query, key, value = (grid.pad(states).transpose(1, 2) for states in (query, key, value))
    mixed = functional.scaled_dot_product_attention(query, key, value, visible, dropout_rate)
    return grid.unpad(mixed.transpose(1, 2))


@in_fp32
def attend_row_by_row(
    query: Tensor, key: Tensor, value: Tensor, packed: Packed, dropout_rate: float, reach: int | None
) -> Tensor:
    """Needs no padding, and keeps the scores in the CPU's cache. Short rows go together, masked from each other."""
    scaled, groups = query * query.shape[-1] ** -0.5, _grouped(packed.lengths, query.shape[1])
    sizes, mixed = list(map(sum, groups)), []
    by_group = (states.transpose(0, 1).split(sizes, 1) for states in (scaled, key, value))
    for lengths, own_query, own_key, own_value in zip(groups, *by_group, strict=True):
        if lengths[0] > _LONGEST_AT_ONCE:
            mixed.append(_attend_in_blocks(own_query, own_key, own_value, dropout_rate, reach))
            continue
        if len(lengths) > 1:
            scores = torch.baddbmm(_between_rows(tuple(lengths), query.dtype), own_query, own_key.mT)
        else:
            scores = torch.bmm(own_query, own_key.mT)
        if reach is not None and max(lengths) > reach + 1:
            scores = scores.masked_fill(~_near(scores.shape[-1], reach, scores), -torch.inf)
        mixed.append(torch.bmm(dropout(scores.softmax(-1), dropout_rate), own_value))
    return torch.cat([each.transpose(0, 1) for each in mixed])


@lru_cache(256)  # Every layer has the same groups.
def _between_rows(lengths: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Returns the bias that hides a group's rows from each other."""
    rows = np.repeat(np.arange(len(lengths)), lengths)
    with torch.inference_mode(False):
        return torch.from_numpy(np.where(rows[:, None] == rows, 0, -np.inf)).to(dtype)


def _attend_in_blocks(query: Tensor, key: Tensor, value: Tensor, dropout_rate: float, reach: int | None) -> Tensor:
    """Takes a long row as [heads, tokens, head size]. All its scores would take gigabytes, so none are kept."""

    def attend_block(own: slice, seen: slice, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        scores = torch.bmm(query[:, own], key[:, seen].mT)
        if reach is not None:
            scores = scores.masked_fill((places[own, None] - places[seen]).abs() > reach, -torch.inf)
        return torch.bmm(dropout(scores.softmax(-1), dropout_rate), value[:, seen])

    places, blocks = torch.arange(query.shape[1]), []
    for start in range(0, len(places), _QUERIES_IN_A_BLOCK):
        own = slice(start, start + _QUERIES_IN_A_BLOCK)
        seen = slice(None) if reach is None else slice(max(start - reach, 0), own.stop + reach)
        blocks.append(checkpoint(attend_block, own, seen, query, key, value, use_reentrant=False))
    return torch.cat(blocks, dim=1)


def _grouped(lengths: list[int], heads: int) -> list[list[int]]:
    groups, most_tokens = [lengths[:1]], math.isqrt(_SCORES_PER_ITERATION // heads)
    for length in lengths[1:]:
        if sum(groups[-1]) + length > most_tokens:
            groups.append([])
        groups[-1].append(length)
    return groups


def _near(length: int, reach: int, like: Tensor) -> Tensor:
    positions = torch.arange(length, device=like.device)
    return (positions[:, None] - positions).abs() <= reach
