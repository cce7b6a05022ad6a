"""Naming real JavaScript functions, beside always giving the most common name.

    npm install --prefix FOLDER --ignore-scripts --legacy-peer-deps eslint webpack jest jsdom mongoose sequelize \\
        three d3 express postcss svgo mocha knex pino cheerio
    python -m benchmarks.code_to_name FOLDER/node_modules

The functions come from the packages installed below the folder. No package is in two splits, and no function twice.
"""

import argparse
import json
import tempfile
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from random import Random
from typing import Any

import tree_sitter_javascript
from tree_sitter import Language, Parser

import raytrain
from raytrain.job import CodeAugment
from raytrain.tasks.outcome import total
from raytrain.tasks.seq2seq.source_code import Function, read_function, vary
from raytrain.tasks.seq2seq.text_scores import Scorer

SPLITS = ["test", "validation"] + ["train"] * 8
MOST_PER_PACKAGE = 300
AUGMENT = {"sample_lines": 0.2, "insert_variable": 0.2, "rename_variables": 0.2}


def functions(file: Path) -> Iterator[dict[str, Any]]:
    pending = [Parser(Language(tree_sitter_javascript.language())).parse(file.read_bytes()).root_node]
    while pending:
        node = pending.pop()
        pending += node.named_children
        if node.type in ("function_declaration", "method_definition") and 60 < len(node.text or b"") < 1000:
            name = node.child_by_field_name("name").text.decode()
            code = node.text.decode(errors="replace")
            if len(name) > 2 and name.isidentifier() and name != "constructor" and "\n" in code:  # Not minified.
                yield {"code": code, "func_name": name, "language": "javascript"}


def gather(root: Path) -> dict[str, list[dict[str, Any]]]:
    packages: dict[str, list[dict[str, Any]]] = defaultdict(list)
    seen = set()
    for file in sorted(root.resolve().rglob("*.js")):
        package = str(file).rpartition("node_modules/")[2].partition("/")[0]  # A scope counts as one package.
        for row in functions(file) if file.is_file() else ():
            body = "".join(read_function(row, wants_name=True)[0].split())
            if body not in seen and len(packages[package]) < MOST_PER_PACKAGE:
                seen.add(body)
                packages[package].append(row)
    splits = defaultdict(list)
    for package, rows in packages.items():
        splits[SPLITS[zlib.crc32(package.encode()) % len(SPLITS)]] += rows
    return splits


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("node_modules", type=Path)
    splits = gather(parser.parse_args().node_modules)

    rates = CodeAugment(insert_variable=1, rename_variables=1)
    parsed = [row["code"] for row in splits["train"] if Function.parse(row["code"])]
    still = sum(bool(Function.parse(vary(code, None, rates, Random(seed)))) for seed, code in enumerate(parsed))
    [(common, _)] = Counter(row["func_name"] for row in splits["train"]).most_common(1)
    scorer = Scorer("none")
    baseline = scorer.metrics(total(scorer.judge([("", row["func_name"], common) for row in splits["test"]])))

    with tempfile.TemporaryDirectory() as folder:
        for split, rows in splits.items():
            Path(folder, f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        job = raytrain.Job.model_validate(
            {
                "task": "seq2seq",
                "storage": folder,
                "model": {"name": "transformer", "max_length": 128},
                "data": {"preset": "code_to_name"} | {split: f"{folder}/{split}.jsonl" for split in splits},
                "seq2seq": {"width": 128, "encoder_layers": 2, "decoder_layers": 1, "augment": AUGMENT},
                "train": {"epochs": 5, "batch_size": 32, "encoder_lr": 1e-3, "head_lr": 2e-3},
            }
        ).replace({"seq2seq.tokenizer.size": 2000})
        scores = raytrain.train(job)["test"]
    figures = {
        "rows": {split: len(rows) for split, rows in splits.items()},
        "parse": len(parsed),
        "parse_when_augmented": still,
        "most_common_name": common,
        "baseline_subtoken_f1": baseline["subtoken_f1"],
        "subtoken_f1": scores["subtoken_f1"],
    }
    print(json.dumps(figures, indent=2))


if __name__ == "__main__":
    main()
