"""An ONNX export in words: its figures beside the original's, and its `README.md`."""

from collections.abc import Iterator

from raytrain.errors import counted
from raytrain.job import yaml_file
from raytrain.reporting.terminal import tabulate
from raytrain.results import ExportResult

_EXAMPLE = """import json
import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import numpy as np
import onnxruntime
from tokenizers import Tokenizer

folder = "."  # The folder that holds this file.
{texts}

with open(f"{{folder}}/config.json", encoding="utf-8") as file:
    config = json.load(file)
tokenizer = Tokenizer.from_file(f"{{folder}}/tokenizer.json")
tokenizer.enable_truncation({max_length})
tokenizer.enable_padding(pad_id=config.get("pad_token_id") or 0)
encodings = tokenizer.encode_batch(texts)
inputs = {{
{inputs}}}
outputs = onnxruntime.InferenceSession(f"{{folder}}/model.onnx").run(None, inputs)
{answer}
print(prediction)
"""
_TOKENIZERS = "tokenizers>=0.22,<1"
"""Version 1 has another interface, and gives no token's word or place in the text."""
_FIELDS = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}


def example(texts: str, inputs: list[str], max_length: int, answer: str) -> str:
    lines = (f'    "{name}": np.array([each.{_FIELDS[name]} for each in encodings], np.int64),\n' for name in inputs)
    return _EXAMPLE.format(texts=texts, max_length=max_length, inputs="".join(lines), answer=answer)


def _table(result: ExportResult) -> list[list[str]]:
    sides = {"Original": result["original"], f"ONNX in {result['weights']}": result["exported"]}
    return [
        ["", result["metric"], "Size", "One row"],
        *(
            [title, f"{each['score']:.4f}", f"{each['bytes'] / 1e6:,.1f} MB", f"{each['seconds'] * 1e3:,.1f} ms"]
            for title, each in sides.items()
        ),
    ]


def _method(result: ExportResult) -> str:
    rows, threads = counted(result["rows"], "validation row"), counted(result["threads"], "CPU thread")
    return f"Scored on {rows}. The time is a median, on {threads}."


def describe_export(result: ExportResult) -> Iterator[str]:
    yield from tabulate(_table(result))
    yield f"{_method(result)}\nThe model is in {result['folder']}"


def card_lines(task: str, code_block: str, remark: str, result: ExportResult) -> Iterator[str]:
    yield f"---\n{yaml_file.dump({'library_name': 'onnx', 'tags': ['raytrain', 'onnx']})}---\n"
    yield f"# A model for `{task}`, as ONNX in {result['weights']}\n"
    yield f"## Use\n\nAfter `pip install onnxruntime '{_TOKENIZERS}'`:\n\n{code_block}\n\n{remark}\n"
    yield "## Beside the original\n"
    header, *rows = _table(result)
    yield from (f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *rows))
    yield f"\n{_method(result)}"
