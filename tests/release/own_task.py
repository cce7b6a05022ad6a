"""A task as a user wrote it against the first release. Stored runs name it, so it must not be edited or moved."""

import json
from collections import Counter
from typing import ClassVar, NamedTuple

import torch
from safetensors.torch import load_file, save_file
from torch import nn

from raytrain import UserError
from raytrain.tasks import Batch, Card, Collator, Counts, Mark, Measure, Mistake, Outcome, RowError, Task, TaskModel


class Row(NamedTuple):
    text: str
    label: str | None


class ByteCollator(Collator[Row]):
    def __init__(self, names, buckets, most, training):
        self.names, self.buckets, self.most, self.training = names, buckets, most, training

    def measure(self, row):
        size, labels = len(row.text.encode()), [row.label] if row.label else []
        lost = [("new label", label) for label in labels if label not in self.names]
        return Measure(min(size, self.most), size > self.most, lost, labels, ["shouts"] * ("!" in row.text))

    def collate(self, rows, randoms=()):
        texts = [list(row.text.encode()[: self.most]) for row in rows]
        if self.training:
            texts = [random.sample(text, len(text) - 2) for text, random in zip(texts, randoms, strict=True)]
        counts = torch.zeros(len(rows), self.buckets)
        for index, text in enumerate(texts):
            counts[index] = torch.bincount(torch.tensor(text) % self.buckets, minlength=self.buckets)
        targets = [self.names.index(row.label) if row.label in self.names else -100 for row in rows]
        inputs = {"counts": counts, "targets": torch.tensor(targets, dtype=torch.long)}
        return Batch(inputs, len(rows), len(rows), int(counts.sum()), padding=0, references=rows)


class ByteModel(TaskModel):
    def __init__(self, buckets, classes):
        super().__init__()
        self.encoder = nn.ModuleList([nn.Linear(buckets, 8), nn.Linear(8, 8)])
        self.classifier = nn.Linear(8, classes)
        self.smoothing = 0.0

    def layers(self):
        return self.encoder

    def begin_step(self, step, steps):
        self.smoothing = 0.2 * step / steps

    def forward(self, inputs, predict=False):
        states = inputs["counts"]
        for layer in self.encoder:
            states = layer(states).tanh()
        logits, smoothing = self.classifier(states).float(), self.smoothing * self.training
        loss = nn.functional.cross_entropy(logits, inputs["targets"], reduction="sum", label_smoothing=smoothing)
        return (loss, logits.softmax(1)) if predict else loss


class Topics(Task[Row]):
    remedies: ClassVar = Task.remedies | {"new label": "add it to the training rows"}

    def __init__(self, job):
        super().__init__(job)
        self.buckets = job.task_options["buckets"]

    @property
    def pads(self):
        return False

    @property
    def has_fixed_schema(self):
        return True

    def signature(self):
        if self.model_folder or self.warm_start_file:
            raise UserError("this task starts from nothing")
        return [super().signature(), self.model_name, "version 2"]

    def parse(self, record):
        if not isinstance(record.get("body"), str):
            raise RowError("the row has no body")
        return Row(record["body"], record.get(self.job.data.fields.label))

    def check_row(self, row, split):
        if row.label is None and split != "test":
            raise RowError("the row has no label")

    def input_of(self, row):
        return row.text

    def gather_labels(self, rows):
        return Counter(row.label for row in rows if row.label)

    def merge_labels(self, parts, training=None):
        seen = sum(map(Counter, parts), Counter())
        return {"names": training["names"] if training else sorted(seen), "seen": dict(seen)}

    def identity(self, labels):
        return {"names": ",".join(labels["names"])}

    def collator(self, labels, *, training):
        return ByteCollator(labels["names"], self.buckets, self.job.model.max_length, training)

    def build_model(self, labels, export=None):
        model = ByteModel(self.buckets, len(labels["names"]))
        if export:
            model.load_weights(load_file(export / "model.safetensors"))
        return model

    def outline_model(self, labels):
        with torch.device("meta"):
            return self.build_model(labels)

    def evaluate(self, model, batch):
        loss, chances = model(batch.inputs, predict=True)
        names = self.job.task_options["shown_as"]
        return loss, [
            self.outcome(row, target, own, names)
            for row, target, own in zip(
                batch.references, batch.inputs["targets"].tolist(), chances.tolist(), strict=True
            )
        ]

    def outcome(self, row, target, chances, names):
        best = chances.index(max(chances))
        found = names[best] if chances[best] >= self.job.model.threshold else None
        right = found is not None and best == target
        counts = Counts([("right" if right else "wrong",)] if row.label else [])
        marks = [Mark(0, 4, str(row.label), "missed")]
        mistake = Mistake(1 - chances[best], [str(row.label)], [str(found)], [(row.label, found)], marks)
        scores = dict(zip(names, chances, strict=True))
        return Outcome(row.text, found, counts, scores, None if right or not row.label else mistake)

    def has_threshold(self, labels):
        return True

    def counts_at(self, model, batch, thresholds):
        return [counts + Counts([("batches",)]) for counts in super().counts_at(model, batch, thresholds)]

    def metric_names(self, labels):
        return ["accuracy"]

    def metrics(self, counts, labels):
        return {"accuracy": counts["right",] / max(counts["right",] + counts["wrong",], 1)}

    def export(self, weights, labels, folder):
        folder.mkdir()
        save_file(dict(weights), folder / "model.safetensors")
        (folder / "names.json").write_text(json.dumps(labels["names"]))

    def card(self, labels):
        return Card("safetensors", "text-classification", "prediction = None\n", remark="It counts bytes.")

    def record_of(self, text):
        return {"body": text}

    def parse_input(self, record, labels):
        return self.parse(record)._replace(label=None)

    def predict(self, model, batch, rows):
        answers = super().predict(model, batch, rows)
        return [answer | {"characters": len(row.text)} for answer, row in zip(answers, rows, strict=True)]
