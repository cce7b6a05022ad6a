"""Runs an ONNX graph on packed tokens. The graph pads, so rows of about one length go through it together."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidProtobuf, NoSuchFile
from torch import Tensor

from raytrain.data.plan import Sampler
from raytrain.errors import DamagedFile
from raytrain.models.packing import Packed

GRAPH = "model.onnx"
_PASSES = Sampler(workers=1, max_tokens=256, padding_worth_a_pass=24)
"""So few tokens keep a layer's states in the CPU's cache."""
_SLOWER_FUSIONS = ["SkipLayerNormFusion"]
"""On a CPU its kernel takes several times as long as the sum and the norm that it replaces."""


def _open(file: Path, threads: int) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.force_spinning_stop", "1")  # torch needs the cores between calls.
    try:
        return onnxruntime.InferenceSession(
            file, options, ["CPUExecutionProvider"], disabled_optimizers=_SLOWER_FUSIONS
        )
    except (Fail, InvalidProtobuf, NoSuchFile) as error:
        raise DamagedFile(str(file), str(error).splitlines()[0]) from None


class Graph:
    """All cores share a lone pass. Several passes get a core each, since a third of a pass cannot be shared."""

    def __init__(self, file: Path, padding_id: int | None) -> None:
        self._threads = torch.get_num_threads()
        self._session = _open(file, self._threads)
        self._on_one_core = _open(file, 1) if self._threads > 1 else self._session
        self._inputs = [each.name for each in self._session.get_inputs()]
        self._output = self._session.get_outputs()[0].name
        self._padding_id = padding_id or 0

    def __call__(self, packed: Packed) -> Tensor:
        """Gives the first output: for each row, or for each token in `packed.outputs`."""
        items, filled = packed.grid.items.numpy(), packed.grid.filled.numpy()
        padded = {
            "input_ids": np.where(filled, packed.token_ids.numpy()[items], self._padding_id),
            "attention_mask": filled.astype(np.int64),
            "token_type_ids": packed.token_types.numpy()[items] * filled,
        }
        lengths, found = np.array(packed.lengths), dict[int, np.ndarray]()
        [passes] = _PASSES.split(np.arange(len(lengths)), lengths)
        inputs = [{name: padded[name][rows, : lengths[rows].max()] for name in self._inputs} for rows in passes]
        for rows, outputs in zip(passes, self._run(inputs), strict=True):
            found.update(zip(rows.tolist(), outputs[0], strict=True))
        if found[0].ndim == 1:
            return torch.from_numpy(np.stack([found[row] for row in range(len(lengths))]))
        tokens = np.concatenate([found[row][:length] for row, length in enumerate(lengths)])
        return torch.from_numpy(tokens[packed.outputs.numpy()])

    def _run(self, inputs: list[dict[str, np.ndarray]]) -> list[list[np.ndarray]]:
        if len(inputs) == 1:
            return [self._session.run([self._output], inputs[0])]
        with ThreadPoolExecutor(self._threads) as pool:
            return list(pool.map(partial(self._on_one_core.run, [self._output]), inputs))
