"""The score curves that `benchmarks/rate_tables.py` has stored for each pair of rates, and sweeps replayed on them."""

import json
import math
import tempfile
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from transformers import BertConfig

from raytrain import Job
from raytrain.job.keys import RATES
from raytrain.job.rates import Rates, place_of, rate_at
from raytrain.results import Progress
from raytrain.search.rate_search import Rule
from raytrain.search.rungs import cooling_steps, judge, step_at
from raytrain.search.state import Trial
from raytrain.search.sweep import Sweep
from raytrain.storage.run_folder import RunFolder
from raytrain.tasks.registry import create_task

FOLDER = Path(__file__).parents[2] / "benchmarks/tables"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TINY = "google/bert_uncased_L-2_H-128_A-2"
Cell = tuple[int, int]
"""The places of the encoder's and the heads' rate on the ladder."""


class Setting(NamedTuple):
    data: str
    task: str
    model: str
    rows: int
    steps: int
    validation_rows: int

    @property
    def default(self) -> Cell:
        """The rates that raytrain chooses. They follow from a config, so no model need be downloaded."""
        return _default_cell(self)


_SIZES: dict[str, dict[str, Any]] = {
    TINY: {"hidden_size": 128, "num_hidden_layers": 2},
    MINILM: {"hidden_size": 384, "num_hidden_layers": 6},
}
SCRATCH = {"width": 64, "encoder_layers": 1, "decoder_layers": 1, "max_new_tokens": 24, "tokenizer": {"size": 800}}
SETTINGS = {
    "banking77-tiny": Setting("banking77", "classification", TINY, 3200, 200, 1003),
    "banking77-tiny-long": Setting("banking77", "classification", TINY, 3200, 600, 1003),
    "stsb-tiny": Setting("stsb", "regression", TINY, 2400, 150, 500),
    "restaurant-tiny": Setting("mit_restaurant", "extraction", TINY, 2400, 150, 250),
    "multi30k-scratch": Setting("multi30k_en_de", "seq2seq", "transformer", 4000, 250, 150),
    "banking77-minilm": Setting("banking77", "classification", MINILM, 1120, 70, 400),
}


@cache
def _default_cell(setting: Setting) -> Cell:
    with tempfile.TemporaryDirectory() as folder:
        values: dict[str, object] = {"task": setting.task, "model.name": setting.model, "seq2seq": SCRATCH}
        if setting.model in _SIZES:
            BertConfig(**_SIZES[setting.model]).save_pretrained(folder)
            values = {"task": setting.task, "model.name": folder}
        encoder, head = create_task(Job(data={"train": "-"}).replace(values)).default_rates(setting.steps)
    return place_of(encoder), place_of(head)


class Table:
    """The stored curves of one setting and seed."""

    def __init__(self, name: str, seed: int) -> None:
        self.name, self.seed, self.setting = name, seed, SETTINGS[name]
        self.file = FOLDER / f"{name}-{seed}.jsonl"
        lines = map(json.loads, self.file.read_text().splitlines() if self.file.exists() else [])
        self.lines = {
            (line["cell"][0], line["cell"][1]): line for line in sorted(lines, key=lambda line: line["until"])
        }

    @property
    def finals(self) -> dict[Cell, float]:
        return {cell: line["plain"]["1.0"][0] for cell, line in self.lines.items() if "1.0" in line["plain"]}

    @property
    def grid(self) -> list[Cell]:
        """The 5x5 cells around the best so far, the nearest first."""
        best = max(self.finals, key=self.finals.__getitem__, default=self.setting.default)
        return sorted(product(*(range(place - 2, place + 3) for place in best)), key=lambda cell: math.dist(cell, best))

    def has(self, cell: Cell, until: float = 1.0) -> bool:
        return cell in self.lines and self.lines[cell]["until"] >= until

    def curve(self, cell: Cell, until: float = 1.0) -> dict[str, Any]:
        if not self.has(cell, until):
            raise LookupError(f"{self.file} lacks the cell {cell} up to {until}; give the data to train it")
        return self.lines[cell]


class Outcome(NamedTuple):
    table: Table
    cell: Cell
    cost: float

    @property
    def regret(self) -> float:
        """In points: of BLEU, or hundredths of the other metrics."""
        finals = self.table.finals
        return (max(finals.values()) - finals.get(self.cell, 0)) * (1 if self.table.setting.task == "seq2seq" else 100)


def _cell_of(trial: Trial) -> Cell:
    encoder, head = (place_of(float(str(trial.values[key]))) for key in RATES)
    return encoder, head


def replay(table: Table, tune: dict[str, Any], start: Cell, default: Cell, rule: Rule | None = None) -> Outcome:
    steps, rates = table.setting.steps, dict(zip(RATES, map(rate_at, start), strict=True))
    job = Job(data={"train": "-", "validation": "-"}, tune=tune).replace(rates | {"train.seed": table.seed})
    with tempfile.TemporaryDirectory() as folder:
        sweep = Sweep(job, RunFolder(Path(folder)), steps, print, Rates(*map(rate_at, default)), rule)
        while trial := sweep.next_trial():
            error = None
            for share in [*sweep.rungs_ahead(trial), 1.0]:
                cooling = cooling_steps(job, steps, share) if share < 1 else 0
                curve = table.curve(_cell_of(trial), round(share, 3))["cooled" if cooling else "plain"]
                if not (scores := curve.get(str(round(share, 3)))):
                    error = "diverged"
                    break
                point = judge(job, {"metric": scores[0], "loss": scores[1]}, "metric", step_at(share, steps), share)
                progress = Progress(step=steps) if share == 1 else None
                if not sweep.reached(trial.number, point.model_copy(update={"cooling": cooling}), progress):
                    break
            sweep.ended(trial.number, error=error)
        return Outcome(table, _cell_of(sweep.winner()), sweep.cost_in_runs())
