"""A whole command beside gliner2's trainer: from its start, with no corpus cached, to the answers on the test split.

    python -m benchmarks.whole_command DATA

Both put fresh heads on the same encoder, with equal epochs, batch and rates, and otherwise their own defaults. The peer
gets the architecture that raytrain has chosen for the data.
"""

import argparse
import tempfile

from benchmarks._common import MINILM, command_line, run_peer, run_raytrain
from raytrain import Job
from raytrain.storage.files import read_json
from raytrain.storage.run_folder import RunFolder

EPOCHS = {"conll04": 3, "wnut17": 1}


def main(options: argparse.Namespace) -> None:
    for name in options.sets:
        with tempfile.TemporaryDirectory() as storage:
            job = Job(
                storage=storage,
                model={"name": MINILM},
                data={split: options.data / name / f"{split}.jsonl" for split in ("train", "test")},
                train={"epochs": EPOCHS[name], "batch_size": 16, "encoder_lr": 1e-4, "head_lr": 5e-4},
            )
            ours, architecture = run_raytrain(job), RunFolder.of(job).read_job().extraction.architecture
            theirs = run_peer(job.replace({"name": "peer", "extraction.architecture": architecture}))
            timeline = read_json(RunFolder.of(job).result)["timeline"]
        print(f"{name}, {architecture}: gliner2 {theirs:.0f} s, raytrain {ours:.0f} s, {theirs / ours:.2f}x")
        print(" ", ", ".join(f"{phase} {seconds:.1f}" for phase, seconds in timeline.items()), flush=True)


if __name__ == "__main__":
    parser = command_line(__doc__)
    parser.add_argument("--sets", nargs="+", choices=EPOCHS, default=list(EPOCHS))
    main(parser.parse_args())
