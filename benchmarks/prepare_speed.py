"""The CPU time of preparing each data set, against another checkout of raytrain, and whether the rows are the same.

    git worktree add ../before COMMIT
    python -m benchmarks.prepare_speed DATA ../before

Both checkouts stay loaded and take turns, so that a busy machine slows them alike.
"""

import csv
import json
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from benchmarks._common import MINILM, command_line, spread

_CLASSIFICATION = {"task": "classification"}
SETS: dict[str, dict[str, object]] = {
    **{name: {} for name in ("conll04", "crossner_ai", "mit_restaurant", "snips", "wikigold_docs", "wnut17")},
    "banking77": _CLASSIFICATION,
    "goemotions": _CLASSIFICATION,
    "tnews": _CLASSIFICATION | {"data.preset": "tnews"},
    "stsb": {"task": "regression"},
    "codah": {"task": "multiple_choice"},
    "multi30k_en_de": {"task": "seq2seq", "model.name": "google-t5/t5-small"},
}
_WORKER = """
import json, sys, tempfile, time
from pathlib import Path
from raytrain import Job
from raytrain.data.prepare import prepare
from raytrain.tasks.registry import create_task

for line in sys.stdin:
    with tempfile.TemporaryDirectory() as cache:
        task = create_task(job := Job.build({"storage": cache}, json.loads(line)))
        task.signature()
        began = time.process_time()
        corpus = prepare(job, task, Path(cache))
        seconds = time.process_time() - began
    kept = "rows", "rejected", "lengths", "labels", "lost_labels", "remarks"
    rows = [(split.digest, split.findings.model_dump(include=set(kept))) for split in corpus.splits.values()]
    doubts = [each for split in corpus.summary().values() for each in split.get("doubts", ())]
    print(json.dumps([seconds, rows, doubts]), flush=True)
"""


def jobs(data: Path, scratch: Path) -> dict[str, dict[str, object]]:
    files = {
        name: values
        | {f"data.{split}": str(data / name / f"{split}.jsonl") for split in ("train", "validation", "test")}
        for name, values in SETS.items()
    }
    with (scratch / "train.csv").open("w", newline="", encoding="utf-8") as file:
        table = csv.DictWriter(file, ["text", "label"])
        table.writeheader()
        table.writerows(map(json.loads, (data / "banking77" / "train.jsonl").read_bytes().splitlines()))
    return files | {
        "banking77, as CSV": _CLASSIFICATION | {"data.train": str(scratch / "train.csv")},
        "banking77, with a share": files["banking77"] | {"data.validation": 0.1},
    }


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("other", type=Path, help="the checkout to compare with")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="", help="the sets whose name has this")
    arguments = parser.parse_args()
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "cwd": scratch}
        workers = [
            stack.enter_context(
                subprocess.Popen([sys.executable, "-c", _WORKER], env=os.environ | {"PYTHONPATH": str(tree)}, **pipes)
            )
            for tree in (Path(__file__).parents[1], arguments.other.absolute())
        ]
        print("| Data | CPU time, over the other's | Same rows | Doubts |\n|---|---|---|---|")
        for name, values in jobs(arguments.data, scratch).items():
            if arguments.only not in name:
                continue
            ratios = []
            for _ in range(arguments.rounds):
                answers = []
                for worker in workers:
                    print(json.dumps({"model.name": MINILM} | values), file=worker.stdin, flush=True)
                    answers.append(json.loads(worker.stdout.readline()))
                (seconds, rows, doubts), (others, other_rows, _) = answers
                ratios.append(seconds / others)
            print(
                f"| {name} | {spread(ratios)} | {'yes' if rows == other_rows else 'no'} | {doubts or 0} |", flush=True
            )


if __name__ == "__main__":
    main()
