"""Every use of torch's private names, and of those that differ between its releases."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.distributed import distributed_c10d
from torch.nn.parallel import DistributedDataParallel


def flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bounds: Tensor,
    longest: int,
    dropout_rate: float,
    reach: int | None,
    *,
    causal: bool = False,
    scale: float | None = None,
) -> Tensor:
    """Attends within packed rows. torch's public `varlen_attn` has no dropout."""
    rows = bounds, bounds, longest, longest
    window = {"window_size_left": reach, "window_size_right": 0 if causal and reach is not None else reach}
    kernel: Callable[..., Sequence[Tensor]] = torch.ops.aten._flash_attention_forward
    return kernel(query, key, value, *rows, dropout_rate, causal, False, scale=scale, **window)[0]


def cpu_capabilities() -> Mapping[str, Any]:
    return torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}


def onednn_product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """Computes `left @ right.T + bias`. With a gap between the rows of `right`, oneDNN would be very slow."""
    right = right if right.T.is_contiguous() else right.contiguous()
    product: Tensor = torch.ops.mkldnn._linear_pointwise(left, right, bias, "none", [], "")
    return product


def unflatten_like(flat: Tensor, tensors: list[Tensor]) -> list[Tensor]:
    return list(torch._utils._unflatten_dense_tensors(flat, tensors))


def share_members(wrapper: nn.Module, original: nn.Module, *kinds: Literal["modules", "parameters", "buffers"]) -> None:
    """The two then keep one list of each kind, so the weights have the same names in both."""
    vars(wrapper).update({f"_{kind}": vars(original)[f"_{kind}"] for kind in kinds})


def will_get_gradient(parameter: Tensor) -> bool:
    """Says whether the backward pass that is running will reach the parameter."""
    return bool(torch._C._will_engine_execute_node(torch.autograd.graph.get_gradient_edge(parameter).node))


def reduce_unused_parameters(sharded: Any) -> None:
    """FSDP then sends zeros for a parameter that has no gradient. torch 2.11 has no switch for that."""
    if hasattr(sharded, "set_reduce_scatter_unused_params"):
        sharded.set_reduce_scatter_unused_params(True)
        return

    def with_zeros(group: Any, post_backward: Callable[..., None], *arguments: object) -> None:
        for each in (each.unsharded_param for each in group.fsdp_params if hasattr(each, "_unsharded_param")):
            if each.requires_grad and each.grad is None:
                each.grad = torch.zeros_like(each)
        post_backward(*arguments)

    for module in sharded.modules():
        if group := hasattr(module, "_get_fsdp_state") and module._get_fsdp_state()._fsdp_param_group:
            group.post_backward = partial(with_zeros, group, group.post_backward)


def without_buffer_sync() -> dict[str, Any]:
    """Returns the option for DDP, whose name for this has changed since torch 2.11."""
    is_renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
    return {"forward_sync_buffers" if is_renamed else "broadcast_buffers": False}


def is_out_of_memory(error: Exception) -> bool:
    """On a CPU, torch raises a plain `RuntimeError`, so only its wording tells."""
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "DefaultCPUAllocator" in str(error)


def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    torch._foreach_copy_(list(targets), list(sources))


def update_loss_scale(scale: Tensor, growth_tracker: Tensor, found_inf: Tensor, growth_interval: int) -> None:
    """Halves the scale after an overflow, and doubles it after so many steps without one, in place on the device."""
    torch._amp_update_scale_(scale, growth_tracker, found_inf, 2.0, 0.5, growth_interval)


def allow_recompiles(limit: int) -> None:
    torch._dynamo.config.recompile_limit = limit
    # Or two sizes that happen to be equal in the first batch are taken to be equal in all.
    torch.fx.experimental._config.use_duck_shape = False


def default_store() -> distributed_c10d.Store:
    return distributed_c10d._get_default_store()


def set_timeout_of_all_groups(timeout: timedelta) -> None:
    for group in list(distributed_c10d._world.pg_map):
        distributed_c10d._set_pg_timeout(timeout, group)


def collectives_entered() -> int:
    """Counts the collectives that this rank has entered, in all its process groups."""
    groups: list[Any] = list(distributed_c10d._world.pg_map)
    return sum(group._get_sequence_number_for_group() for group in groups)
