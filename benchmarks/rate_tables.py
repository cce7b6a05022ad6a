"""Train a 5x5 grid of the two rates around the best, and store the score curves that `search_replay` reads.

    python -m benchmarks.rate_tables DATA [TABLE ...] [--seeds 0 1 2]

It runs on one thread without Ray, and skips what `benchmarks/tables/` already has.
"""

import copy
import json
import math
import tempfile
import time
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModel, AutoTokenizer, BertTokenizer

from benchmarks._common import command_line, prepared
from benchmarks._steps import backward
from raytrain import Job
from raytrain.job.rates import rate_at
from raytrain.search.rungs import COOL_DOWNS, step_at
from raytrain.training.batches import SplitCollator
from raytrain.training.evaluation import Validator
from raytrain.training.loop import create_strategy
from raytrain.training.model_setup import StartingPoints, build_model
from raytrain.training.schedule import cool_down, learning_rates
from raytrain.training.strategies.strategy import Strategy
from raytrain.training.world import lone_world
from tests.rigs.rate_tables import FOLDER, SCRATCH, SETTINGS, Cell, Table

PLAIN = (0.15, 0.405, 1.0)
"""The shares of a run at which it is scored as it is: ASHA's rungs, and the end."""
_CONTENDS = 0.85
"""On further seeds, only cells with this share of the first seed's best score are trained unasked."""


def job_of(name: str, data: Path, storage: Path, seed: int) -> Job:
    setting, files = SETTINGS[name], {}
    for split, rows in (("train", setting.rows), ("validation", setting.validation_rows)):
        lines = (data / setting.data / f"{split}.jsonl").read_bytes().splitlines(keepends=True)
        files[split] = storage / f"{name}-{split}.jsonl"
        files[split].write_bytes(b"".join(lines[row * len(lines) // rows] for row in range(rows)))
    train = {"max_steps": setting.steps, "batch_size": 16, "seed": seed, "eval_every": setting.steps}
    job = Job(name=name, storage=storage, task=setting.task, model={"name": setting.model}, data=files, train=train)
    plain_heads = {"extraction.guided": False, "classification.probe_first": False}
    return job.replace({"seq2seq": SCRATCH} if setting.task == "seq2seq" else plain_heads)


def _with_used_tokens_only(job: Job) -> Job:
    """The other embeddings get no gradient and are never read, yet updating them is half of a small model's step."""
    tokenizer, model = AutoTokenizer.from_pretrained(job.model.name), AutoModel.from_pretrained(job.model.name)
    files = Path(job.storage).glob(f"{job.name}-*.jsonl")
    rows = [json.dumps(json.loads(line), ensure_ascii=False) for file in files for line in file.open()]
    used = {token for row in tokenizer([*rows, "( ) | . ,"])["input_ids"] for token in row}
    kept = sorted(used | {*tokenizer.all_special_ids})
    model.set_input_embeddings(torch.nn.Embedding.from_pretrained(model.get_input_embeddings().weight[kept].detach()))
    model.config.vocab_size = len(kept)
    model.save_pretrained(folder := Path(job.storage, f"{job.name}-model"))
    vocabulary = {token: index for index, token in enumerate(tokenizer.convert_ids_to_tokens(kept))}
    BertTokenizer(vocab=vocabulary).save_pretrained(folder)
    return job.replace({"model.name": str(folder)})


class CellTrainer:
    """Trains the cells of one table, on batches that it collates once."""

    def __init__(self, name: str, data: Path, seed: int) -> None:
        self._storage = tempfile.TemporaryDirectory()
        job = job_of(name, data, Path(self._storage.name), seed)
        self._run = prepared(job if job.task == "seq2seq" else _with_used_tokens_only(job))
        self._world = lone_world(on_gpu=False, threads=1)
        self._validator = Validator(self._run, self._world)
        self._starting_points = StartingPoints()

    @cached_property
    def _batches(self) -> dict[int, Any]:
        collator = SplitCollator(self._run, "train", self._world)
        return {step: collator.collate_step(step) for step in range(1, self._run.steps + 1)}

    def train(self, cell: Cell, until: float) -> dict[str, Any]:
        """The curve ends early where the loss is no longer finite."""
        run = self._run
        train = run.job.train.model_copy(update={"encoder_lr": rate_at(cell[0]), "head_lr": rate_at(cell[1])})
        strategy = create_strategy(build_model(run.task, run.labels, self._starting_points), run.job, self._world)
        line: dict[str, Any] = {"cell": cell, "until": until, "plain": {}, "cooled": {}}
        plain, cooled = (
            {self._steps(share): share for share in each if share <= until} for each in (PLAIN, COOL_DOWNS)
        )
        for step in range(1, self._steps(until) + 1):
            rates = learning_rates(train, step, run.steps, run.plan.steps_per_epoch)
            if not math.isfinite(self._step(strategy, step, rates)):
                break
            if step in plain:
                line["plain"][str(plain[step])] = self._score(strategy)
            if step in cooled:
                line["cooled"][str(cooled[step])] = self._cooled_score(strategy, step, rates, COOL_DOWNS[cooled[step]])
        return line

    def _steps(self, share: float) -> int:
        return step_at(share, self._run.steps)

    def _cooled_score(self, strategy: Strategy, start: int, rates: dict[str, float], share: float) -> list[float]:
        weights, moments = copy.deepcopy((strategy.model.state_dict(), strategy.optimizer.state_dict()))
        for step, falling in enumerate(cool_down(rates, self._steps(share)), start + 1):
            self._step(strategy, step, falling)
        score = self._score(strategy)
        strategy.model.load_state_dict(weights)
        strategy.optimizer.load_state_dict(moments)
        return score

    def _step(self, strategy: Strategy, step: int, rates: dict[str, float]) -> float:
        batches = self._batches[step]
        torch.default_generator.manual_seed(self._run.job.train.seed * 10**6 + step)
        strategy.model.begin_step(step, self._run.steps)
        loss = float(backward(strategy, batches, self._world.device))
        strategy.step(rates)
        return loss

    def _score(self, strategy: Strategy) -> list[float]:
        """The task's main metric, and the loss."""
        scores = self._validator.score(strategy.runner)["validation"]
        strategy.runner.train()
        return [round(scores[self._run.selection_metric()], 4), float(f"{scores['loss']:.5g}")]


class GrowingTable(Table):
    """Given the data, it trains and stores a cell that it lacks."""

    def __init__(self, name: str, seed: int, data: Path | None) -> None:
        super().__init__(name, seed)
        self._data = data

    @cached_property
    def _trainer(self) -> CellTrainer:
        assert self._data
        return CellTrainer(self.name, self._data, self.seed)

    def curve(self, cell: Cell, until: float = 1.0) -> dict[str, Any]:
        if self._data and not self.has(cell, until):
            self.lines[cell] = self._trainer.train(cell, until)
            with self.file.open("a") as file:
                print(json.dumps(self.lines[cell], separators=(",", ":")), file=file)
        return super().curve(cell, until)


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("tables", nargs="*", help=f"by default all of {', '.join(SETTINGS)}")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    options = parser.parse_args()
    FOLDER.mkdir(exist_ok=True)
    for seed, name in product(options.seeds, options.tables or SETTINGS):
        table, first = GrowingTable(name, seed, options.data), Table(name, 0).finals
        contenders = [cell for cell, score in first.items() if score >= _CONTENDS * max(first.values())]
        while cell := next((each for each in (contenders if seed else table.grid) if not table.has(each)), None):
            began = time.process_time()
            scores = table.curve(cell)["plain"].get("1.0")
            print(f"{name} {seed} {cell}: {scores}, {time.process_time() - began:.1f} s", flush=True)


if __name__ == "__main__":
    main()
