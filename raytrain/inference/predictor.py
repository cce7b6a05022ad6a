"""From lines of input to rows of output, on one device."""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch

from raytrain.data.formats.jsonl import decode_line
from raytrain.data.formats.text import Fault
from raytrain.data.inputs import Line
from raytrain.errors import RowError
from raytrain.inference.trained import Trained
from raytrain.training.run import dealer_for

_SHOWN_OF_A_BAD_ROW = 2**20


class _Read(NamedTuple):
    place: int
    row: Any
    tokens: int
    truncated: bool


class Predictor:
    def __init__(self, trained: Trained, device: torch.device) -> None:
        self._task = trained.task
        self._labels = trained.labels
        self._device = device
        self._collator = trained.task.collator(trained.labels, training=False)
        self._dealer = dealer_for(trained.task, workers=1, on_gpu=device.type == "cuda")
        self._model = trained.load(device)

    @torch.no_grad()
    def __call__(self, lines: Sequence[Line]) -> list[dict[str, Any]]:
        """One row for each line, in their order."""
        outputs: list[dict[str, Any]] = []
        good = []
        for index, line in enumerate(lines):
            fields = None
            try:
                record, fields = self._decode(line.row)
                row = self._task.parse_input(record, self._labels)
                self._task.check_row(row, "test")
                measured = self._collator.measure(row)
                good.append(_Read(index, row, measured.tokens, measured.truncated))
                outputs.append(fields)
            except RowError as error:
                cause = f"{line.place}: {error}".encode(errors="backslashreplace").decode()
                outputs.append(_joined({"row": _shown(line.row)} if fields is None else fields, {"error": cause}))
        [micro_batches] = self._dealer.deal(np.arange(len(good)), np.array([each.tokens for each in good], np.int64))
        for ids in micro_batches:
            own = [good[each] for each in ids]
            rows = [each.row for each in own]
            predicted = self._task.predict(self._model, self._collator.collate(rows).to(self._device), rows)
            for each, added in zip(own, predicted, strict=True):
                outputs[each.place] = _joined(
                    outputs[each.place], added | ({"truncated": True} if each.truncated else {})
                )
        return outputs

    def _decode(self, given: bytes | str | Fault) -> tuple[dict[str, Any], dict[str, Any]]:
        """The row as a task reads it, and as it is handed on."""
        if isinstance(given, Fault):
            raise RowError(given.reason)
        if isinstance(given, str):
            given = json.dumps(self._task.record_of(given)).encode()
        record, _ = decode_line(given)
        with suppress(ValueError):  # Again, since the first reading turns long integers into text.
            return record, json.loads(given)
        return record, record


def _joined(fields: dict[str, Any], added: dict[str, Any]) -> dict[str, Any]:
    """A field of the input makes way for one of the output, and is kept under another name."""
    for name in fields.keys() & {*added, "prediction", "error", "truncated"}:
        moved = name
        while moved in fields:
            moved = f"input_{moved}"
        fields = {moved if key == name else key: value for key, value in fields.items()}
    return fields | added


def _shown(row: bytes | str | Fault) -> str:
    text = row.text if isinstance(row, Fault) else row
    content = text.encode(errors="backslashreplace") if isinstance(text, str) else text
    return content[:_SHOWN_OF_A_BAD_ROW].decode(errors="backslashreplace")
