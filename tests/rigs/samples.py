"""Rows of every kind in GLiNER2's format, and helpers that put them in files and jobs."""

import json
from pathlib import Path

import pytest
from typer.testing import CliRunner

from raytrain import Job
from raytrain.cli import _app
from raytrain.init.job_text import guess_job

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "jobs" / "example"


def row(text, **output):
    return {"input": text, "output": output}


def span(text, start):
    return {"text": text, "start": start, "end": start + len(text)}


def mood(label, **more):
    return {"task": "mood", "labels": ["calm", "angry", "very glad"], "true_label": label, **more}


def size(value):
    return {"value": value, "choices": ["small", "Extra Large", "tall"]}


KINDS = {
    "entities": [
        row("Mira met Nils in Oslo, and Nils left", entities={"person": ["Mira", "Nils"], "city": ["oslo"]}),
        row("Nothing here!", entities={"person": [], "city": []}),
        row(
            "The parcel that Greta Holm sent from Cape Town on Monday reached our office in Lyon far too late.",
            entities={"person": "Greta Holm", "city": ["Cape Town", "Lyon"], "day of week": ["Monday"]},
            entity_descriptions={"person": "a human being", "city": "a large town"},
        ),
        row(
            "one two three four five six seven eight nine ten",
            entities={"run": ["one two three four five six seven eight nine"]},
        ),
    ],
    "offsets": [
        row("July met us in July", entities={"person": [span("July", 0)], "month": [span("July", 15)]}),
        row(
            "Vera Silva and Vera flew to Lima.",
            entities={"person": [span("Vera Silva", 0)], "city": ["Lima"]},
        ),
    ],
    "classifications": [
        row("What a fine kettle.", classifications=[mood("very glad")]),
        row(
            "The drill broke, but never mind, it was old anyway.",
            classifications=[
                mood(["calm", "angry"], multi_label=True, prompt="How does the writer feel?"),
                {
                    "task": "topic",
                    "labels": ["tools", "food"],
                    "true_label": ["tools"],
                    "label_descriptions": {"tools": "things to work with"},
                    "examples": [["The ladder fell.", "tools"], ["Nice soup.", "food"]],
                },
            ],
        ),
    ],
    "structures": [
        row(
            "Two lamps in red and blue for 40 euros, and a safe in grey.",
            json_structures=[
                {"item": {"name": "lamps", "colours": ["red", "blue"], "price": "40 euros"}},
                {"item": {"name": "safe", "colours": ["grey"], "price": ""}},
            ],
            json_descriptions={"item": {"name": "what is bought"}},
        ),
        row(
            "A huge tea, not a small one.",
            json_structures=[{"drink": {"kind": "tea", "size": size("Extra Large")}}],
        ),
        row(
            "One tall coffee and one small juice for Wen.",
            json_structures=[
                {"drink": {"kind": "coffee", "size": size("tall")}},
                {"drink": {"kind": "juice", "size": size("small")}},
                {"guest": {"name": "Wen"}},
            ],
        ),
        row("No order today.", json_structures=[{"item": {"name": "", "price": ""}}]),
    ],
    "relations": [
        row(
            "Ravi and Noor work for Foxmere, which is in Leeds.",
            relations=[
                {"works_for": {"head": "Ravi", "tail": "Foxmere"}},
                {"works_for": {"head": "Noor", "tail": "Foxmere"}},
                {"based_in": {"head": span("Foxmere", 23), "tail": "Leeds"}},
            ],
        ),
        row("Jill left Thornby.", relations=[{"left": {"head": "Jill", "tail": "Thornby"}}]),
    ],
    "together": [
        row(
            "Kofi of Quillon is glad of his small kettle.",
            entities={"person": ["Kofi"], "company": ["Quillon"]},
            relations=[{"works_for": {"head": "Kofi", "tail": "Quillon"}}],
            relation_descriptions={"works_for": "is employed by"},
            json_structures=[{"drink": {"kind": "kettle", "size": size("small")}}],
            classifications=[mood("very glad")],
        )
    ],
}
MIXED = [sample for samples in KINDS.values() for sample in samples]
SHORT = {"train.batch_size": 4, "train.max_steps": 9, "train.log_every": 1}
SPAN_HEADS = {"extraction.architecture": "span"}
"""Their size follows the encoder's, while boundary heads would be most of a test's model, and of its time."""


def example_rows(split, count=None):
    return read_jsonl(EXAMPLE / f"{split}.jsonl")[:count]


def read_jsonl(path):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]


def write_jsonl(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(each, ensure_ascii=False) + "\n" for each in rows), encoding="utf-8")
    return str(path)


def make_job(folder, model, values=None, **splits):
    """A job whose data and storage lie in `folder`. New heads are `SPAN_HEADS`, unless `values` say otherwise."""
    data = {split: write_jsonl(folder / f"{split}.jsonl", rows) for split, rows in splits.items()}
    values = ({"data.corpus": data.pop("corpus")} if "corpus" in data else {}) | (values or {})
    job = Job(storage=folder / "runs", model={"name": model}, data=data or {"train": "unused"})
    config = Path(model, "config.json")
    gets_heads = config.exists() and '"extractor"' not in config.read_text()
    would_be_boundary = gets_heads and any(
        kind in str(splits.get("train")) for kind in ("relations", "json_structures")
    )
    return job.replace((SPAN_HEADS if would_be_boundary else {}) | values)


def approximately(prediction):
    if isinstance(prediction, dict):
        return {key: approximately(value) for key, value in prediction.items()}
    if isinstance(prediction, list):
        return [approximately(value) for value in prediction]
    return pytest.approx(prediction, abs=1e-4) if isinstance(prediction, float) else prediction


def command(*arguments):
    """In this process."""
    return CliRunner().invoke(_app, list(map(str, arguments)))


def guessed(folder, rows, given=None):
    """The job that `init` writes for the rows."""
    (folder / "job.yaml").write_text(guess_job(write_jsonl(folder / "a.jsonl", rows), given or {}))
    return Job.load(folder / "job.yaml")
