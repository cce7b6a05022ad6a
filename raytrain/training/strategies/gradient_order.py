"""Handing a backward pass's gradients on in one order, the same on every rank.

DeepSpeed fills its buckets in the order in which gradients become ready, and sums the ranks' buckets place by place.
That order follows each rank's own graph, and so its rows: a kernel that is picked by their number is enough to add one
rank's bias to another's weight, with no error. Here a gradient waits for those before it. The order is that of a
backward pass through the blocks, so no more waits than one block's gradients and those of the heads.
"""

from collections import deque
from collections.abc import Callable

from torch import Tensor

from raytrain.errors import TrainingError
from raytrain.models.torch_compat import will_get_gradient
from raytrain.tasks.contract import TaskModel


class GradientOrder:
    def __init__(self, model: TaskModel, hand_on: Callable[[Tensor], None]) -> None:
        """`hand_on` is given each trained parameter once in a pass, also one that took no part in it."""
        in_blocks = dict.fromkeys(each for block in model.blocks() for each in block.parameters())
        ordered = dict.fromkeys([*reversed(in_blocks), *model.parameters()])
        self._order = [each for each in ordered if each.requires_grad]
        self._hand_on = hand_on
        self._waiting = deque(self._order)
        self._ready: set[Tensor] = set()

    def arrive(self, parameter: Tensor, *_: object) -> None:
        """From within the backward pass, when the parameter's gradient is complete."""
        self._ready.add(parameter)
        while self._waiting and (self._waiting[0] in self._ready or not will_get_gradient(self._waiting[0])):
            self._hand_on_next()

    def finish(self) -> None:
        while self._waiting:
            self._hand_on_next()
        if self._ready:
            raise TrainingError(
                "a gradient came after its turn, as under reentrant checkpointing; "
                "use train.gradient_checkpointing, or checkpoint with use_reentrant=False"
            )
        self._waiting.extend(self._order)

    def _hand_on_next(self) -> None:
        self._ready.discard(parameter := self._waiting.popleft())
        self._hand_on(parameter)
