"""One label for a text or a pair of texts, or any number of labels."""

import heapq
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from itertools import product
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from raytrain.errors import RowError, UserError, did_you_mean
from raytrain.models.loading import output_layer
from raytrain.results import Start
from raytrain.tasks.contract import Batch, Card
from raytrain.tasks.encoder_task import HeadSettings, head_for
from raytrain.tasks.fields import Record, brief, check_label_count, composed, listed
from raytrain.tasks.outcome import Counts, Mistake, Outcome, Table, count_outcomes, per_label, precision_recall_f1
from raytrain.tasks.sequence.calibration import calibration_scores, count_confidence, count_losses
from raytrain.tasks.sequence.clue import PRESETS
from raytrain.tasks.sequence.probabilities import answer_of, class_numbers, label_in, read_probabilities
from raytrain.tasks.sequence.probe_first import ClassLabels, ClassSummary, ProbedTask
from raytrain.tasks.sequence.sequence_model import Inputs, Loss
from raytrain.tasks.sequence.sequence_task import Row

_MOST_SCORED, _LIKELIEST = 100, 20
UNSURE = "unsure"
_TEMPERATURE = "classification.temperature"


class ClassificationTask(ProbedTask):
    """A row's label is a name, or a list of names."""

    remedies = ProbedTask.remedies | {"unseen in training": "add training rows with the label, or mend its spelling"}

    def parse(self, record: Record) -> Row:
        preset, given = self.job.data.preset, label_in(record, self.job.data.fields.label)
        texts = PRESETS[preset](record) if preset else self.read_texts(record)
        if isinstance(given, dict):
            probabilities = read_probabilities(given, self._name)
            return self.row_of(texts, answer_of(probabilities))._replace(probabilities=probabilities)
        if isinstance(given, list):
            check_label_count(len(given))
            return self.row_of(texts, list(dict.fromkeys(map(self._name, given))))
        return self.row_of(texts, None if given is None else self._name(given))

    def _name(self, label: object) -> str:
        if isinstance(label, float) and label.is_integer():
            label = int(label)
        if not isinstance(label, str | int) or label == "":
            advice = "; data.no_label lists the values that mean none" * (label == "" or label != label)
            raise RowError(f"a label should be a name or a whole number, not {brief(label)}{advice}")
        name = str(label).lower() if isinstance(label, bool) else composed(str(label))
        if (allowed := self.job.classification.labels) and name not in allowed:
            raise RowError(f"the label '{name}' is not in classification.labels; {did_you_mean(name, allowed)}")
        return name

    def gather_labels(self, rows: Iterable[Row]) -> ClassSummary:
        rows = list(rows)
        counts = Counter(name for row in rows for name in _names(row.label))
        counts.update({name: 0 for row in rows for name in row.probabilities or ()})
        multi_label = any(isinstance(row.label, list) and (len(row.label) != 1 or row.probabilities) for row in rows)
        return {"counts": counts, "rows": len(rows), "multi_label": multi_label}

    def merge_labels(self, parts: Iterable[ClassSummary], training: ClassLabels | None = None) -> ClassLabels:
        if training:  # No other split adds to the labels.
            return training
        parts, counts = list(parts), Counter[str]()
        for part in parts:
            counts.update(part["counts"])  # Unlike a sum, this keeps a class that a teacher never ranks first.
        asked = self.job.classification.multi_label
        multi_label = any(part["multi_label"] for part in parts) if asked == "auto" else asked
        classes = self.job.classification.labels or self.job.data.label_names or self._ordered(counts)
        if len(classes) < (1 if multi_label else 2):
            raise UserError(f"data.train: there is nothing to tell apart, as the labels are only {classes}")
        rows = sum(part["rows"] for part in parts)
        return {"classes": classes, "counts": counts, "rows": rows, "multi_label": multi_label}

    def _ordered(self, names: Iterable[str]) -> list[str]:
        """Keeps the starting model's order if it has these very labels, so that its head keeps its meaning."""
        if set(known := self.stored_labels) == set(names):
            return known
        return sorted(names, key=lambda name: (len(name) if name.isdigit() else math.inf, name))

    def describe_task(self, labels: ClassLabels) -> str:
        kind = "multi-label, with any number" if labels["multi_label"] else "single-label, with one"
        return f"classification, {kind} of {len(labels['classes']):,} labels for each row: {listed(labels['classes'])}"

    def carry_head(self, original: nn.Module, start: Start, labels: ClassLabels) -> Start:
        start = self.carry_labels(original, start, labels["classes"], in_order=bool(self.job.classification.labels))
        layer = output_layer(original)
        if labels["multi_label"] and not start.get("kept") and layer and layer[1].bias is not None:
            # From 0.5 for every label, training would spend the encoder on learning that most labels are rare.
            layer[1].bias.data.copy_(self._log_odds(labels))
        return start

    def _log_odds(self, labels: ClassLabels) -> Tensor:
        """Returns the logits with the least loss for a model that does not read the text."""
        counts = torch.tensor([labels["counts"].get(name, 0) for name in labels["classes"]])
        shares = (counts + 0.5) / (labels["rows"] + 1)  # Finite, also for a label that no row or every row has.
        logits = _smoothed(shares, self.job.classification.label_smoothing).logit()
        weights = self.class_weights(labels)
        return logits if weights is None else logits + weights.log()

    def label_names(self, row: Row) -> Sequence[str]:
        return _names(row.label)

    def remarks(self, row: Row, *, training: bool) -> list[str]:
        own = ["labelled with probabilities, so that the scores measure agreement with their source"]
        return super().remarks(row, training=training) + own * bool(row.probabilities and not training)

    def lost_labels(self, row: Row, labels: ClassLabels) -> list[tuple[str, str]]:
        if isinstance(row.label, list) and len(row.label) != 1 and not labels["multi_label"]:
            raise RowError(f"the row has {len(row.label)} labels, but should have one; see classification.multi_label")
        return [("unseen in training", name) for name in _names(row.label) if name not in labels["classes"]]

    def head_settings(self, labels: ClassLabels) -> HeadSettings:
        kind = "multi" if labels["multi_label"] else "single"
        return head_for(labels["classes"], problem_type=f"{kind}_label_classification")

    def targets(self, rows: Sequence[Row], labels: ClassLabels) -> tuple[Tensor, list[bool]]:
        places = {name: index for index, name in enumerate(labels["classes"])}
        found = [[places[name] for name in _names(row.label) if name in places] for row in rows]
        if not (labels["multi_label"] or any(row.probabilities for row in rows)):
            return torch.tensor([own[0] if own else 0 for own in found]), list(map(bool, found))
        targets = torch.zeros(len(rows), len(places))
        for target, row, own in zip(targets, rows, found, strict=True):
            target[own] = 1
            if row.probabilities:
                target[:] = torch.tensor([row.probabilities.get(name, 0.0) for name in places])
        if labels["multi_label"]:
            return targets, [row.label is not None for row in rows]
        return functional.normalize(targets, p=1), list(map(bool, found))

    def loss(self, labels: ClassLabels) -> Loss:
        smoothing = self.job.classification.label_smoothing
        return partial(_loss, labels["multi_label"], self.class_weights(labels), smoothing)

    def class_weights(self, labels: ClassLabels) -> Tensor | None:
        given, classes, rows = self.job.classification.class_weights, labels["classes"], labels["rows"]
        if given is None:
            return None
        if given == "balanced":
            counts = torch.tensor([labels["counts"].get(name, 0) for name in classes]).clamp(min=1)
            return (rows - counts).clamp(min=1) / counts if labels["multi_label"] else rows / (len(classes) * counts)
        for name in given.keys() - set(classes):
            raise UserError(f"classification.class_weights: no label is '{name}'; {did_you_mean(name, classes)}")
        return torch.tensor([given.get(name, 1.0) for name in classes])

    def outcome(self, row: Row, logits: Tensor, head: HeadSettings) -> Outcome:
        multi_label = head["problem_type"].startswith("multi")
        probabilities = logits[0].sigmoid() if multi_label else logits[0].softmax(-1)
        scores = dict(zip(head["id2label"].values(), probabilities.tolist(), strict=True))
        found = _above(scores, self.job.model.threshold) if multi_label else [max(scores, key=scores.__getitem__)]
        mistake = None if row.label is None else _mistake(_names(row.label), found, scores)
        counts = _count(row, found)
        if multi_label:
            return Outcome(row.shown, found, counts, scores, mistake)
        answers = not self.job.model.unsure or scores[found[0]] >= self.job.model.threshold
        if row.label is not None:
            count_confidence(counts, scores[found[0]], is_right=not mistake)
            counts.update([("answered", "wrong" if mistake else "right")] * answers)
        return Outcome(row.shown, found[0] if answers else UNSURE, counts, scores, mistake)

    def evaluate(self, model: nn.Module, batch: Batch) -> tuple[Tensor, list[Outcome]]:
        loss, logits = model(batch.inputs, predict=True)
        logits, targets, scored = logits.cpu(), batch.inputs.targets.cpu(), batch.inputs.scored.cpu()
        outcomes = self.outcomes(logits, batch)
        if batch.references[1]["problem_type"].startswith("single") and scored.any():
            # One row carries them for all, since only their sum is read.
            carrier = outcomes[int(scored.nonzero()[0])]
            count_losses(carrier.counts, logits[scored], class_numbers(targets)[scored])
        return loss, [each._replace(scores=_likeliest(each.scores)) for each in outcomes]

    def parse_input(self, record: Record, labels: ClassLabels) -> Row:
        return super().parse_input({name: value for name, value in record.items() if name != "prediction"}, labels)

    def predict(self, model: nn.Module, batch: Batch, rows: Sequence[Row]) -> list[dict[str, Any]]:
        return [outcome.fields() for outcome in super().evaluate(model, batch)[1]]

    def chosen_values(self) -> Mapping[str, object]:
        return {**super().chosen_values(), "model.unsure": "model.threshold" not in self.stated.auto_keys()}

    def fitted_values(self, scores: Mapping[str, Any]) -> Mapping[str, object]:
        fits = "confidence" in scores and _TEMPERATURE in self.stated.auto_keys() and not self.has_own_model
        fits = fits and bool(output_layer(self.meta_network(self.config_with({}))))
        return {_TEMPERATURE: scores["confidence"]["best_temperature"]} if fits else {}

    def weights_to_export(self, weights: dict[str, Tensor], labels: ClassLabels) -> dict[str, Tensor]:
        temperature = self.job.classification.temperature
        if temperature == 1 or labels["multi_label"]:
            return weights
        if not (layer := output_layer(self.meta_network(self.head_config(labels)))):
            raise UserError(f"{_TEMPERATURE}: this model's output layer is not a linear one; set it to 1")
        return weights | {name: each / temperature for name, each in weights.items() if name.startswith(f"{layer[0]}.")}

    def may_use_threshold(self, labels: ClassLabels) -> bool:
        return True

    def card(self, labels: ClassLabels) -> Card:
        card = super().card(labels)
        if labels["multi_label"] or not self.job.model.unsure:
            return card
        unsure = f'if prediction[0]["score"] < {self.job.model.threshold}:\n    prediction[0]["label"] = "{UNSURE}"\n'
        return card._replace(code=card.code + unsure)

    def graph_answer(self, labels: ClassLabels) -> tuple[str, str]:
        threshold, code = (
            self.job.model.threshold,
            'names = {int(place): name for place, name in config["id2label"].items()}\n',
        )
        if labels["multi_label"]:
            code += "scores = 1 / (1 + np.exp(-outputs[0]))\n"
            code += f"prediction = [[names[place] for place in np.flatnonzero(row > {threshold})] for row in scores]"
        else:
            unsure = f' if row.max() >= {threshold} else "{UNSURE}"' * bool(self.job.model.unsure)
            code += "scores = np.exp(outputs[0] - np.logaddexp.reduce(outputs[0], 1, keepdims=True))\n"
            code += f"prediction = [names[row.argmax()]{unsure} for row in scores]"
        return code, super().graph_answer(labels)[1]

    def has_threshold(self, labels: ClassLabels) -> bool:
        return bool(labels["multi_label"])

    def loss_and_counts_at(
        self, model: nn.Module, batch: Batch, thresholds: Sequence[float]
    ) -> tuple[Tensor, list[Counts]]:
        loss, outcomes = super().evaluate(model, batch)
        totals = [Counts() for _ in thresholds]
        for row, outcome in zip(batch.references[0], outcomes, strict=True):
            for counts, least in zip(totals, thresholds, strict=True):
                counts.update(_count(row, _above(outcome.scores, least)))
        return loss, totals

    def labels_of_model(self) -> ClassLabels:
        multi_label = self.config.problem_type == "multi_label_classification"
        return {"classes": self.stored_labels, "counts": {}, "rows": 0, "multi_label": multi_label}

    def record_of(self, text: str) -> Record:
        return {"sentence": text} if self.job.data.preset else super().record_of(text)

    def metric_names(self, labels: ClassLabels) -> list[str]:
        return ["macro_f1", "micro_f1", "accuracy"] if labels["multi_label"] else ["accuracy", "macro_f1", "mcc"]

    def metrics(self, counts: Counts, labels: ClassLabels) -> dict[str, object]:
        right, wrong = counts["accuracy", "right"], counts["accuracy", "wrong"]
        if not right + wrong:
            return {}
        table = per_label(counts, "label")
        means = precision_recall_f1(table, "")
        scores = {"accuracy": right / (right + wrong), "macro_f1": means["macro_f1"], "micro_f1": means["f1"]}
        scores["mcc"] = 0.0 if labels["multi_label"] else _matthews(table)
        found = {name: scores[name] for name in self.metric_names(labels)}
        if self.job.model.unsure and not labels["multi_label"]:
            answered = counts["answered", "right"] + counts["answered", "wrong"]
            found["answered"] = answered / (right + wrong)
            found |= {"answered_accuracy": counts["answered", "right"] / answered} if answered else {}
        return {**found, **calibration_scores(counts), "per_label": table}


def _names(label: str | list[str] | None) -> list[str]:
    return [label] if isinstance(label, str) else label or []


def _likeliest(scores: dict[str, float]) -> dict[str, float]:
    """Evaluation keeps and stores each row's scores, which with thousands of classes would take gigabytes."""
    if len(scores) <= _MOST_SCORED:
        return scores
    return dict(heapq.nlargest(_LIKELIEST, scores.items(), key=itemgetter(1)))


def _above(scores: dict[str, float], threshold: float) -> list[str]:
    return [name for name, score in scores.items() if score > threshold]


def _count(row: Row, found: list[str]) -> Counts:
    counts = Counts()
    if row.label is not None:
        gold = set(_names(row.label))
        counts["accuracy", "right" if gold == set(found) else "wrong"] += 1
        count_outcomes(counts, "label", {(name,) for name in gold}, {(name,) for name in found})
    return counts


def _mistake(gold: list[str], found: list[str], scores: dict[str, float]) -> Mistake | None:
    """The surer the model was, the worse."""
    missed, spurious = [name for name in gold if name not in found], [name for name in found if name not in gold]
    if not (missed or spurious):
        return None
    severity = sum(1 - scores.get(name, 0) for name in missed) + sum(scores[name] for name in spurious)
    shown = [[f"{name} ({scores.get(name, 0):.2f})" for name in names] for names in (gold, found)]
    sure = max([scores[name] for name in spurious] or [1 - scores.get(name, 0) for name in missed])
    return Mistake(severity, shown[0], shown[1], list(product(missed or [None], spurious or [None])), confidence=sure)  # type: ignore[list-item]


def _loss(multi_label: bool, weights: Tensor | None, smoothing: float, logits: Tensor, inputs: Inputs) -> Tensor:
    weights = None if weights is None else weights.to(logits.device, non_blocking=True)
    if not multi_label:
        return functional.cross_entropy(logits, inputs.targets, weights, reduction="none", label_smoothing=smoothing)
    targets = _smoothed(inputs.targets, smoothing)
    return functional.binary_cross_entropy_with_logits(logits, targets, reduction="none", pos_weight=weights).mean(1)


def _smoothed(targets: Tensor, smoothing: float) -> Tensor:
    return targets * (1 - smoothing) + smoothing / 2


def _matthews(table: Table) -> float:
    gold = [row["correct"] + row["missed"] for row in table.values()]
    found = [row["correct"] + row["spurious"] for row in table.values()]
    rows, correct = sum(gold), sum(row["correct"] for row in table.values())
    spread = math.prod(rows**2 - sum(count**2 for count in side) for side in (gold, found))
    by_chance = sum(a * b for a, b in zip(gold, found, strict=True))
    return (correct * rows - by_chance) / math.sqrt(spread) if spread else 0.0
