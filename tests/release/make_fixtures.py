"""Makes `format1/` with the code of the first release. From the root of the repository:

    release=$(mktemp -d)
    git archive 9cf5915 | tar -x -C "$release"
    cp -r tests/release "$release/tests/"
    PYTHONPATH="$release" .venv/bin/python "$release/tests/release/make_fixtures.py" tests/release/format1

Run it only to pin more: if a test of these files fails, the fault is in the code. The private names that it imports
are the release's, and do not follow later renamings.

`stored.tar.xz` holds `data/`, the starting `models/`, the storages `finished/` and `unfinished/`, and the prepared
`corpora/`. `expected.json` holds what the release gave for them, and `surface.json` its public surface.
"""

import io
import json
import re
import shutil
import socket
import sys
import tarfile
import tempfile
from contextlib import chdir, suppress
from pathlib import Path
from unittest.mock import patch

import torch
from raytrain.cluster._session import connected
from raytrain.tasks._registry import create_task
from raytrain.training._loop import Trainer
from raytrain.training.search._sweep import Sweep
from transformers import AutoConfig, AutoModel, AutoModelForSeq2SeqLM

import raytrain
from raytrain.cluster import _train
from tests import models
from tests.ranks import fit_and_finish
from tests.release import stored, surface
from tests.samples import MIXED, write_jsonl
from tests.test_sequence import ROWS, TEXTS

STOP_STEP = 5
STOP_TRIAL = 3
DATA = ROWS | {
    "extraction": MIXED,
    "seq2seq": [{"source": text, "target": " ".join(text.lower().split()[:2])} for text in TEXTS],
    "own": [*({"body": text, "label": "abc"[index % 3]} for index, text in enumerate(TEXTS)), {"label": "a"}],
}
SHORT = {
    "train.batch_size": 4,
    "train.max_steps": 10,
    "train.log_every": 1,
    "train.keep_last": 1,
    "train.encoder_lr": 1e-3,
    "train.head_lr": 5e-3,
    "scaling": {"device": "cpu", "workers": 1},
}
# Long enough that the predictions are not all empty, or all alike.
LONG = {"train.max_steps": 150, "train.eval_every": 150, "train.save_every": 150, "train.log_every": 50}
LONG |= {"train.encoder_lr": 1e-2, "train.head_lr": 2e-2, "model.dropout": 0.0}
SCRATCH = LONG | {"task": "seq2seq", "seq2seq": {"width": 16, "encoder_layers": 1, "decoder_layers": 1}}
SCRATCH |= {"seq2seq.tokenizer.size": 150}
CLASSIFY = {"task": "classification"}
ZERO = {"scaling.workers": 2, "scaling.strategy": "zero2", "model.dropout": 0.0}
OWN = {
    "task": "tests.release.own_task:Topics",
    "task_options": {"buckets": 32, "shown_as": ["A", "B", "C"]},
    "model.max_length": 64,
    "model.threshold": 0.35,
    "train.layer_decay": 0.5,
    "data.on_error": "skip",
}
SPACE = {"train.head_lr": {"grid": [1e-6, 1e-2, 1e-5]}, "train.weight_decay": {"log_uniform": [1e-3, 1e-1]}}
SWEEP = {"train.max_steps": 20, "train.head_lr": 1e-3, "train.metric": "loss", "model.dropout": 0.0}
SWEEP |= {"tune": {"trials": 4, "concurrency": 1, "space": SPACE}}
# Each is its data, its starting model and its job keys.
RESUMED = {
    "ddp": ("extraction", "models/gliner2", {"scaling.workers": 2}),
    "zero": ("single", "models/bert", CLASSIFY | ZERO),
    "own": ("own", "bytes", OWN),
}
EXPORTED = {
    "extraction": ("extraction", "models/bert", LONG),
    "boundary": ("extraction", "models/boundary", LONG | {"extraction.augment.enabled": False}),
    "classification": ("single", "models/bert", LONG | CLASSIFY),
    "multi_label": ("multi", "models/bert", LONG | CLASSIFY),
    "lora": ("single", "models/bert", LONG | CLASSIFY | {"train.lora": {"rank": 2, "export": "adapter"}}),
    "regression": ("regression", "models/bert", LONG | {"task": "regression"}),
    "multiple_choice": ("multiple_choice", "models/bert", LONG | {"task": "multiple_choice"}),
    "t5": ("seq2seq", "models/t5", LONG | {"task": "seq2seq", "seq2seq.beams": 2}),
    "transformer": ("seq2seq", "transformer", SCRATCH),
    "lstm": ("seq2seq", "lstm", SCRATCH | {"seq2seq.tokenizer.kind": "wordpiece"}),
}
BOUNDARY = dict.fromkeys(("boundary_dim", "pair_dim", "content_dim", "record_dim"), 16)
# These are large, or name the machine.
LEFT_OUT = ("report.html", "train.log", "tensorboard", ".ray", ".lock", ".prepared")


def make_models():
    tokenizer = models.build_tokenizer()
    size = {"hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 16, "initializer_range": 0.1}
    for family in ("bert", "deberta-v2"):
        torch.manual_seed(0)
        config = AutoConfig.for_model(
            family, vocab_size=len(tokenizer), pad_token_id=1, **models.FAMILIES[family] | size
        )
        AutoModel.from_config(config).save_pretrained(f"models/{family}")
        tokenizer.save_pretrained(f"models/{family}")
    models.save_checkpoint("models/gliner2", "models/deberta-v2")
    models.save_checkpoint("models/boundary", "models/bert", architecture="boundary", boundary_head=BOUNDARY)
    shutil.rmtree("models/deberta-v2")
    models.save_t5("models/t5")
    config = AutoConfig.from_pretrained("models/t5", d_model=8, d_kv=4, d_ff=16)
    AutoModelForSeq2SeqLM.from_config(config).save_pretrained("models/t5")


def job_of(name, data, model, values, storage="finished"):
    files = {"train": f"data/{data}.jsonl", "validation": f"data/{data}-few.jsonl", "test": f"data/{data}-few.jsonl"}
    job = raytrain.Job(name=name, storage=storage, model={"name": model}, data=files)
    return job.replace(json.loads(json.dumps(SHORT | values)))


def train_in_process(job):
    """The loop and the files are those of any run, without the wait for Ray's workers."""
    with patch.object(_train, "_train", lambda run, *_: fit_and_finish(run)):
        return raytrain.train(job)


def train_halfway(job):
    """As Ctrl-C leaves a run, but at a known step."""

    def work(run, placement, channel, world):
        trainer = Trainer(run, world, channel.report, lambda: trainer.progress.step == STOP_STEP - 1)
        trainer.fit(_train.feed_from_pool(run, world.rank, placement))

    with (
        patch.object(_train, "_work", work),
        patch.object(_train, "_record_restart", side_effect=KeyboardInterrupt),
        suppress(KeyboardInterrupt),
    ):
        raytrain.train(job)


def tune_with_snapshot(job):
    """The snapshot is what a kill leaves just after a trial's first rung, while that trial waits."""
    reached, copy = Sweep.reached, Path("unfinished", job.name)

    def reached_and_copied(sweep, number, *more):
        reached(sweep, number, *more)
        if number == STOP_TRIAL and not copy.exists():
            shutil.copytree(Path(job.storage, job.name), copy, ignore=shutil.ignore_patterns(*LEFT_OUT))
            (copy / "job.yaml").write_text(job.replace({"storage": "unfinished"}).to_yaml())

    with patch.object(Sweep, "reached", reached_and_copied):
        result = raytrain.tune(job)
    assert result["trials"][STOP_TRIAL - 1]["status"] == "finished", result["trials"]
    return result


def keep_corpus(job):
    settings = job.data.model_dump(include={"limit", "on_error", "max_rejected", "fields", "parallel", "weights"})
    corpus = {
        "folder": f"corpora/{job.name}",
        "files": {split: getattr(job.data, split)[0] for split in ("train", "validation", "test")},
        "settings": [settings, 0.0, create_task(job).signature()],
    }
    shutil.copytree(Path(job.storage, ".prepared", stored.corpus_key(corpus)), corpus["folder"])
    return corpus


def record(job, result):
    folder, [rows] = Path(job.storage, job.name), job.data.test
    trials = sorted(folder.glob("trials/*"))
    return {
        "result": without(result, "model", "start_seconds"),
        "steps": {str(each.relative_to(folder)): stored.steps_of(each) for each in trials or [folder]},
        "corpus": keep_corpus(job),
        "predictions": raytrain.predict(folder, rows),
        "evaluation": without(raytrain.evaluate(folder, rows), "model"),
    }


def without(value, *keys):
    if isinstance(value, dict):
        return {key: without(each, *keys) for key, each in value.items() if key not in keys}
    return [without(each, *keys) for each in value] if isinstance(value, list) else value


def make_runs():
    expected = {}
    job = job_of("sweep", "extraction", "models/gliner2", SWEEP)
    expected["sweep"] = record(job, tune_with_snapshot(job))
    for name, setting in RESUMED.items():
        job = job_of(name, *setting)
        expected[name] = record(job, raytrain.train(job))
        train_halfway(job_of(name, *setting, storage="unfinished"))
    for name, setting in EXPORTED.items():
        job = job_of(name, *setting)
        expected[name] = record(job, train_in_process(job))
        shutil.rmtree(f"finished/{name}/checkpoints")
    return expected


def pack(root, target):
    private = [str(each).encode() for each in (root, Path.home(), sys.prefix, Path(__file__).parents[2])]
    with tarfile.open(target, "w:xz", preset=9) as archive:
        for path in sorted(Path().rglob("*")):
            if path.is_dir() or set(path.parts) & set(LEFT_OUT):
                continue
            content = path.read_bytes()
            if path.suffix in (".json", ".jsonl", ".yaml", ".md"):
                content = content.replace(bytes(root), stored.ROOT_MARK)
                assert not re.search(rf"\b{re.escape(socket.gethostname())}\b", content.decode()), path
            else:
                assert stored.ROOT_MARK not in content, path
            assert not any(each in content for each in private), path
            member = tarfile.TarInfo(str(path))
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))


def describe_surface():
    results = {"run": "ddp", "sweep": "sweep"}
    return {
        "modules": {name: surface.describe_module(name, surface.public_names(name)) for name in surface.MODULES},
        "job": surface.job_keys(),
        "commands": surface.commands(),
        "exit_status": {line: surface.exit_status(line) for line in surface.ENDINGS},
        "result_keys": {
            kind: surface.result_keys(json.loads(Path("finished", name, "result.json").read_bytes()))
            for kind, name in results.items()
        },
    }


def main(target):
    assert Path(raytrain.__file__).parents[1] == Path(__file__).parents[2], "put the release first on PYTHONPATH"
    target.mkdir(exist_ok=True)
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as root, chdir(root):
        for name, rows in DATA.items():
            write_jsonl(Path(f"data/{name}.jsonl"), rows)
            write_jsonl(Path(f"data/{name}-few.jsonl"), rows[:15:2])
        make_models()
        with connected():
            expected = make_runs()
        pack(Path.cwd(), target / "stored.tar.xz")
        lines = (f"{json.dumps(name)}: {json.dumps(each)}" for name, each in expected.items())
        (target / "expected.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
        (target / "surface.json").write_text(json.dumps(describe_surface(), indent=1) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
