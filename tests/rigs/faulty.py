"""Tasks that really go wrong, and one that tells where each of its steps ran."""

import json
import os
import signal
import socket
import sys
import time
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import torch

from raytrain.storage.files import write_text
from raytrain.storage.paths import files_below, locate
from raytrain.tasks.causal_lm.causal_lm_task import CausalLmTask
from raytrain.tasks.extraction.extraction_task import ExtractionTask
from raytrain.tasks.sequence.classification import ClassificationTask


class _Faulty(ExtractionTask):
    """Its micro-batches carry their texts to `misbehave`, which may change the loss."""

    def collator(self, labels, *, training):
        collator = super().collator(labels, training=training)
        collate = collator.collate

        def with_texts(rows, randoms=()):
            batch = collate(rows, randoms)
            return replace(batch, inputs=_Inputs(batch.inputs, [row.text for row in rows]))

        collator.collate = with_texts
        return collator

    def build_model(self, labels, export=None):
        model = super().build_model(labels, export)
        forward = model.forward

        def misbehaving(inputs, **options):
            return self.misbehave(inputs.texts, forward(inputs.own, **options), model)

        model.forward = misbehaving
        return model


class _Inputs(NamedTuple):
    own: object
    texts: list


class Greedy(_Faulty):
    """Asks for more memory than there is: on a row that says HUGE, or on more than one row with one that says big."""

    def misbehave(self, texts, loss, model):
        if any("HUGE" in text for text in texts) or (len(texts) > 1 and any("big" in text for text in texts)):
            torch.empty(2**50, device=next(model.parameters()).device)
        return loss


class Swelling(_Faulty):
    """Is killed, as by the kernel, on a micro-batch of more than two rows."""

    def misbehave(self, texts, loss, model):
        if model.training and len(texts) > 2:
            os.kill(os.getpid(), signal.SIGKILL)
        return loss


class Stuck(_Faulty):
    def misbehave(self, texts, loss, model):
        if any("stuck" in text for text in texts):
            time.sleep(600)
        return loss


class NaNGradient(_Faulty):
    def misbehave(self, texts, loss, model):
        return loss + (loss * 0).sqrt() if any("odd" in text for text in texts) else loss


class Crashing(ExtractionTask):
    def build_model(self, labels, export=None):
        raise ValueError("not again")


class Idle(ExtractionTask):
    """Its model has a layer that is never run."""

    def build_model(self, labels, export=None):
        model = super().build_model(labels, export)
        model.idle = torch.nn.Linear(8, 8)
        return model


class Counting(ExtractionTask):
    """It has a metric with the name under which seq2seq shows its outputs."""

    def metrics(self, counts, labels):
        return super().metrics(counts, labels) | {"samples": 12}


class DyingCollator(ExtractionTask):
    def collator(self, labels, *, training):
        collator = super().collator(labels, training=training)
        if not torch.distributed.is_initialized():  # Not the worker, which collates its own first steps.
            collator.collate = self.fail
        return collator

    def fail(self, *_):
        os._exit(1)


class FailingCollator(DyingCollator):
    def fail(self, *_):
        raise ZeroDivisionError


class PacedTask(ExtractionTask):
    """Collates slowly. Otherwise the collators would be done, and gone, before one could be killed."""

    seconds = 0.1
    seconds_in_a_worker = 0.1
    quick_batches = 0
    """So many of a worker's own batches still take `seconds`."""

    def collator(self, labels: Any, *, training: bool) -> Any:
        collator = super().collator(labels, training=training)
        collate, made, in_a_worker = collator.collate, count(), torch.distributed.is_initialized()

        def paced(*arguments: Any) -> Any:
            is_slowed = in_a_worker and next(made) >= self.quick_batches
            time.sleep(training * (self.seconds_in_a_worker if is_slowed else self.seconds))
            return collate(*arguments)

        collator.collate = paced
        return collator


class AwaitingItsPool(PacedTask):
    """Even on a busy machine, the collators are up long before the last step, and have work left when one is killed."""

    seconds, seconds_in_a_worker = 0.4, 4


class Starving(PacedTask):
    seconds, seconds_in_a_worker = 0.5, 4


class Gathering(ExtractionTask):
    """A trial goes on only once trials have begun on three hosts."""

    def build_model(self, labels, export=None):
        model, folder = super().build_model(labels, export), locate(self.job.storage) / "gathered"

        def wait_for_the_others(step, steps):
            write_text(folder / socket.gethostname(), "")
            while len(files_below(folder)) < 3:
                time.sleep(1)

        model.begin_step = wait_for_the_others
        return model


class Witness(ExtractionTask):
    """Notes each step that a process begins, and each training batch that one collates, for `witnessed`."""

    def build_model(self, labels, export=None):
        model = super().build_model(labels, export)
        begin_step = model.begin_step

        def noting(step, steps):
            workers = torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1
            self._note("steps", step=step, workers=workers, deepspeed="deepspeed" in sys.modules)
            self.before(step)
            begin_step(step, steps)

        model.begin_step = noting
        return model

    def collator(self, labels, *, training):
        collator = super().collator(labels, training=training)
        collate = collator.collate
        if training:
            collator.collate = lambda *arguments: (self._note("batches"), collate(*arguments))[1]
        return collator

    def before(self, step):
        pass

    def _note(self, what, **fields):
        with Path(self.job.storage, f"{self.job.name}.{what}").open("a") as file:
            file.write(json.dumps({"pid": os.getpid(), **fields}) + "\n")


def witnessed(job, what, field):
    """A field of each note that a `Witness` took of the job's `steps` or `batches`, in order."""
    return [json.loads(line)[field] for line in Path(job.storage, f"{job.name}.{what}").read_text().splitlines()]


class Dying(Witness):
    """Ends its process the first time that it begins each of the `fatal` steps."""

    fatal = (3, 4)

    def before(self, step):
        if step in self.fatal and witnessed(self.job, "steps", "step").count(step) == 1:
            due = step - 1 - (step - 1) % self.job.train.save_every
            saved, deadline = f"{self.job.name}/**/checkpoints/step-{due:08d}/state.json", time.monotonic() + 60
            while not any(Path(self.job.storage).glob(saved)) and time.monotonic() < deadline:
                time.sleep(0.05)  # Checkpoints are written in the background.
            os._exit(1)


class DyingThrice(Dying):
    fatal = (3, 5, 6)


class Filling(Witness):
    """While the storage has a file `full`, a sweep's second trial finds no room for its metrics from step 4 on."""

    def before(self, step):
        metrics = Path(self.job.storage, self.job.name, "trials/002/metrics.jsonl")
        if step == 4 and metrics.exists() and Path(self.job.storage, "full").exists():
            metrics.rename(Path(self.job.storage, "metrics.jsonl"))
            metrics.symlink_to("/dev/full")


class Lexical(ClassificationTask):
    """It cannot do without the file `task_options.words`, nor without `task_options.mark`."""

    def __init__(self, job):
        super().__init__(job)
        self.words = Path(job.task_options["words"]).read_text() + job.task_options["mark"]

    def predict(self, model, batch, rows):
        return [each | {"words": self.words} for each in super().predict(model, batch, rows)]


class Interrupting(Witness):
    """While the storage has a file `driver`, sends Ctrl-C to the process that it names, from a sweep's second trial."""

    def before(self, step):
        driver = Path(self.job.storage, "driver")
        if driver.exists() and len(witnessed(self.job, "steps", "step")) > self.job.train.max_steps:
            time.sleep(0.5)  # So that the trial is still running when the wish to stop arrives.
            if step == 3:
                os.kill(int(driver.read_text()), signal.SIGINT)


class Touchy(ClassificationTask):
    """In `task_options.folder` it notes each batch's size. The texts `hold`, `crash` and `die` do as they say."""

    def predict(self, model, batch, rows):
        folder, texts = Path(self.job.task_options["folder"]), [row.shown for row in rows]
        with (folder / "batches").open("a") as file:
            print(len(rows), file=file)
        if "hold" in texts:
            (folder / "hold").touch()
            while (folder / "hold").exists():
                time.sleep(0.05)
        if "crash" in texts:
            raise ValueError("it crashed")
        if "die" in texts and not (folder / "died").exists():
            (folder / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return super().predict(model, batch, rows)


class Rambling(CausalLmTask):
    """A batch of two rows runs the network again and again, until `task_options.folder`/rambling is deleted."""

    def predict(self, model, batch, rows):
        if len(rows) == 2:
            (mark := Path(self.job.task_options["folder"], "rambling")).touch()
            while mark.exists():
                model.network(torch.zeros(1, 1, dtype=torch.long))
        return super().predict(model, batch, rows)
