"""Predictions as Arrow columns, whose types follow from the model and so are the same in every block."""

import json
from typing import Any

import pyarrow as pa

from raytrain.data.inputs import Line, as_lines, in_chunks, rows_of_table
from raytrain.inference.predictor import Predictor, Trained


def with_predictions(table: pa.Table, trained: Trained, predict: Predictor) -> pa.Table:
    """The input's columns stay as they are. An answer without a fixed type is JSON text."""
    lines = (Line("the row", line) for line in as_lines(rows_of_table(table), "the Dataset"))
    rows = [row for chunk in in_chunks(lines) for row in predict(chunk)]
    for name, kind in _types(trained).items():
        moved = name
        while moved in table.column_names:
            moved = f"input_{moved}"
        table = table.rename_columns([moved if each == name else each for each in table.column_names])
        values = [row.get(name) if name == "error" or "error" not in row else None for row in rows]
        if kind is None:
            values = [None if value is None else json.dumps(value, ensure_ascii=False) for value in values]
        table = table.append_column(name, pa.array(values, kind or pa.string()))
    return table


def _types(trained: Trained) -> dict[str, pa.DataType | None]:
    labels: Any = trained.labels
    label: pa.DataType | None
    types: dict[str, pa.DataType | None]
    match None if trained.task.overrides("evaluate", "predict") else trained.task.job.spec.answer:
        case "class":
            label = pa.string()
            scores = pa.struct(dict.fromkeys(labels["classes"], pa.float64()))
            types = {"prediction": pa.list_(label) if labels["multi_label"] else label, "scores": scores}
        case "choice":
            label = pa.int64()
            types = {"prediction": label, "scores": pa.list_(pa.float64())}
        case "vector":
            label, types = None, {"prediction": pa.list_(pa.float32()), "similarities": pa.list_(pa.float64())}
        case "relevance":
            label, types = None, {"prediction": pa.float64(), "scores": pa.list_(pa.float64())}
        case None:
            label, types = None, {"prediction": None, "scores": None}
        case answer:
            label, types = None, {"prediction": {"spans": None, "number": pa.float64()}.get(answer, pa.string())}
    if trained.top_k:
        del types["scores"]
        types["top"] = label and pa.list_(pa.struct({"label": label, "confidence": pa.float64()}))
    return types | {"truncated": pa.bool_(), "error": pa.string()}
