"""Opening a trained model, and turning lines of input into rows of output on one device."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from huggingface_hub import hf_hub_download, snapshot_download
from huggingface_hub.errors import EntryNotFoundError

from raytrain.data.formats.jsonl import decode_line
from raytrain.data.formats.text import Fault
from raytrain.data.inputs import Line
from raytrain.errors import DamagedFile, RowError, UserError
from raytrain.inference.locating import ExportRecord, find_model, names_checkpoint, starting_model
from raytrain.job import Job, migrate
from raytrain.job.core import has_trait
from raytrain.job.keys import AUTO, Trait, Values, assign
from raytrain.models.pretrained import ModelError, read_config
from raytrain.models.transformers_compat import optional_file
from raytrain.results import OutputRows
from raytrain.storage.cache import cached
from raytrain.storage.origin import places_of_data, with_model_found
from raytrain.storage.paths import AnyPath, locate, location
from raytrain.storage.run_folder import EXPORT_RECORD, RunFolder, read_record
from raytrain.tasks.contract import NO_THRESHOLD, Task, TaskModel
from raytrain.tasks.embedding.layout import MODULES
from raytrain.tasks.graph_task import GraphTask
from raytrain.tasks.registry import create_task
from raytrain.training.batches import sampler_for
from raytrain.training.scoring_model import load_for_scoring
from raytrain.training.world import World

_SHOWN_OF_A_BAD_ROW = 2**20


@dataclass
class Trained:
    task: Task
    labels: object
    export: AnyPath | None
    """None for a model on the hub."""
    run: RunFolder | None
    is_off_schema: bool
    """Whether it has seen only one prompt, and is now given another."""
    record: ExportRecord | None = None
    top_k: int | None = None
    """How many of a row's best labels are given, in place of all its scores."""
    in_columns: bool = False
    """Whether each label and each confidence gets a field of its own, for a table."""

    @property
    def is_onnx(self) -> bool:
        return bool(self.record and self.record.is_onnx)

    @property
    def generates(self) -> bool:
        return self.task.job.spec.answer in ("text", "continuation", "preference")

    @property
    def search_keys(self) -> Values:
        """Where a task with queries looks for passages. The run knows the paths that its export leaves out."""
        if not (self.run and self.task.job.spec.reader.has_queries):
            return {"data.corpus": None}
        job = self.run.read_job()
        corpus = job.data.corpus and places_of_data(self.run, job.data.corpus)[0]
        return {"data.corpus": corpus, "mining.model": job.mining.model}

    def starting_task(self) -> Task:
        """Returns the task with the model that this one was trained from."""
        job, run = self.task.job, self.run or (self.export and RunFolder(self.export.parent))
        if named := self.task.started_from(self.labels):
            return create_task(job.replace({f"model.{key}": value for key, value in named.items()}))
        if not (run and run.is_run):
            raise UserError(
                f"{job.model.name}: its scores compare it with the model that it started from, which only its run "
                "knows; name the run's folder"
            )
        winner = run.read_result().get("best") if run.result.exists() else None
        began = with_model_found(run, run.read_job().replace(winner["values"] if winner else {}))
        task = create_task(job.replace({"model.name": began.model.name}))
        task.model_folder = starting_model(began, task.model_folder)
        return task

    def load(self, device: torch.device) -> TaskModel:
        local = cached(self.export) if self.export else None
        if not self.is_onnx:
            return load_for_scoring(self.task, self.labels, local, World(device))
        from raytrain.inference.onnx.running import GRAPH, Graph  # An extra.

        assert local and isinstance(self.task, GraphTask)
        model = self.task.model_around_graph(self.labels).requires_grad_(False).eval()
        model.onnx = Graph(local / GRAPH, model.encoder.config.pad_token_id)
        return model


def open_trained(name: str, values: Values, schema: object = None) -> Trained:
    """`schema` takes the place of the one that an extraction model was trained on."""
    where = {key: values[key] for key in values if "storage_options" in key or key == "model.revision"}
    options = Job.build({}, {"data.train": "-"} | where).resolved()
    export, run = _find(name, options.storage_options)
    record = _read_record(export, name, options.model.revision)
    if record and record.is_onnx:
        if values.get("scaling.device") == "gpu":
            raise UserError(f"scaling.device: {name} is an ONNX export, which runs on CPUs; for a GPU, name its run")
        export = export or Path(snapshot_download(name, revision=options.model.revision))
        values = {**values, "scaling.device": "cpu"}
    settings = migrate.exported_job(record.job) if record else {}
    if not record:
        local = str(cached(export)) if export else name
        settings["task"] = _guess_task(name, local, options.model.revision, values.get("task"))
    if ":" not in (task_name := str(settings.get("task"))):  # A user's own may load its tokenizer from `model.name`.
        assign(settings, "model.name", location(export) if export else name)
        assign(settings, "seq2seq.tokenizer", {})
    elif not (export or "task" in values):
        raise UserError(f"{name} names the Python class {task_name}; to import it, say task={task_name}")
    # Only the user may allow a model's own code to run, whatever its files say.
    unsure = {"model.unsure": True} if values.get("model.threshold", AUTO) != AUTO else {}
    job = Job.build(settings, {"data.train": "-", "model.trust_remote_code": False, **unsure, **values})
    if unread := [key for key in values if not has_trait(key, Trait.INFERENCE)]:
        raise UserError(f"{unread[0]}: this key has no effect on a trained model")
    task = create_task(job)
    if "model.max_length" in job.auto_keys():  # A model from elsewhere may take less than the usual length.
        task = task.with_values(
            {key: value for key, value in task.chosen_values().items() if key == "model.max_length"}
        )
    task.signature()
    labels = record.labels if record else task.labels_of_model()
    asked, is_its_own = (labels, True) if schema is None else task.with_schema(labels, schema)
    # An extraction model may yet be given a schema with each request.
    if "model.threshold" in values and not (task.takes_schema or task.may_use_threshold(asked)):
        raise UserError(NO_THRESHOLD)
    return Trained(task, asked, export, run, bool(record and record.fixed_schema and not is_its_own), record)


def _find(name: str, options: Mapping[str, str]) -> tuple[AnyPath | None, RunFolder | None]:
    place = locate(name, options)
    if not (place.is_dir() or names_checkpoint(place)):
        if isinstance(place, Path) and name.count("/") < 2 and not (place.exists() or name.startswith((".", "/"))):
            return None, None
        raise UserError(f"{name}: there is no such folder; name a run, its model/ folder, a checkpoint or a hub model")
    return find_model(place)


def _read_record(export: AnyPath | None, name: str, revision: str | None) -> ExportRecord | None:
    try:
        path = export / EXPORT_RECORD if export else Path(hf_hub_download(name, EXPORT_RECORD, revision=revision))
    except EntryNotFoundError:
        return None
    except (OSError, ValueError) as error:
        raise UserError(f"{name}: it is neither a folder nor a hub model: {str(error).splitlines()[0]}") from None
    if not path.exists():
        return None
    try:
        return read_record(path, ExportRecord)
    except DamagedFile as error:
        raise UserError(f"{error}. Without the file, the model's config decides") from None


def _guess_task(name: str, local_name: str, revision: str | None, given: object) -> str:
    try:
        config = read_config(local_name, revision)
    except ModelError as error:
        lack = "it is no run and no model" if Path(local_name).is_dir() else "there is no such folder, nor a hub model"
        raise UserError(f"{name}: {lack}. {error.cause}") from None
    kind = "".join(config.get("architectures") or ())
    if config.get("model_type") == "extractor":
        return "extraction"
    if kind.endswith("ForSequenceClassification"):
        has_one_output = len(config.get("id2label", "01")) == 1 and "label" not in (config.get("problem_type") or "")
        return "regression" if has_one_output else "classification"
    if kind.endswith("ForTokenClassification"):
        return "token_classification"
    if kind.endswith("ForMultipleChoice"):
        return "multiple_choice"
    if config.get("is_encoder_decoder", "decoder_start_token_id" in config):
        return "seq2seq"
    if kind.endswith(("ForCausalLM", "LMHeadModel")):
        return "causal_lm"
    if given == "embedding" or optional_file(local_name, MODULES, revision):
        return "embedding"
    raise UserError(f"{name}: {kind or 'the model'} has no head for a task that raytrain knows; train it first")


class _Read(NamedTuple):
    place: int
    row: object
    tokens: int
    truncated: bool


class Predictor:
    def __init__(self, trained: Trained, device: torch.device) -> None:
        self._task = trained.task
        self._labels = trained.labels
        self._device = device
        self._trained = trained
        self._collator = trained.task.collator(trained.labels, training=False)
        self._sampler = sampler_for(trained.task, World(device))
        self.model = trained.load(device)

    @torch.no_grad()
    def __call__(self, lines: Sequence[Line]) -> OutputRows:
        """One row for each line, in their order."""
        outputs: OutputRows = []
        good = []
        for index, line in enumerate(lines):
            fields = None
            try:
                record, fields = self._decode(line.row)
                row = self._task.parse_input(record, self._labels)
                self._task.check_row(row, "test")
                measured = self._collator.measure(row)
                good.append(_Read(index, row, measured.tokens, measured.truncated))
                outputs.append(fields)
            except RowError as error:
                cause = f"{line.place}: {error}".encode(errors="backslashreplace").decode()
                outputs.append(_joined({"row": _shown(line.row)} if fields is None else fields, {"error": cause}))
        [micro_batches] = self._sampler.split(np.arange(len(good)), np.array([each.tokens for each in good], np.int64))
        for ids in micro_batches:
            own = [good[each] for each in ids]
            rows = [each.row for each in own]
            predicted = self._task.predict(self.model, self._collator.collate(rows).to(self._device), rows)
            for each, added in zip(own, predicted, strict=True):
                added = _ranked(added, self._trained) | ({"truncated": True} if each.truncated else {})
                outputs[each.place] = _joined(outputs[each.place], added)
        return outputs

    def _decode(self, given: bytes | str | Fault) -> tuple[dict[str, object], dict[str, object]]:
        """The row as a task reads it, and as it is handed on."""
        if isinstance(given, Fault):
            raise RowError(given.reason)
        if isinstance(given, str):
            given = json.dumps(self._task.record_of(given)).encode()
        record, _ = decode_line(given)
        with suppress(ValueError):  # Again, since the first reading turns long integers into text.
            return record, json.loads(given)
        return record, record


def _ranked(added: dict[str, Any], trained: Trained) -> dict[str, object]:
    """With the scores as the user asked for them."""
    if not (trained.top_k or trained.in_columns) or not isinstance(given := added.get("scores"), dict | list):
        return added
    scores = given if isinstance(given, dict) else dict(enumerate(given))
    if not all(isinstance(score, int | float) for score in scores.values()):  # A user's task may mean something else.
        return added
    best = sorted(scores.items(), key=lambda each: -each[1])[: trained.top_k or 0]
    shown = {name: value for name, value in added.items() if name != "scores"}
    if not trained.in_columns:
        return shown | {"top": [{"label": label, "confidence": score} for label, score in best]}
    found = added.get("prediction")
    own = [
        scores.get(each) if isinstance(each, str | int) else None
        for each in (found if isinstance(found, list) else [found])
    ]
    shown["confidence"] = own if isinstance(found, list) else own[0]
    for rank, (label, score) in enumerate(best, 1):
        shown |= {f"label_{rank}": label, f"confidence_{rank}": score}
    return shown


def _joined(fields: dict[str, object], added: dict[str, object]) -> dict[str, object]:
    """A field of the input makes way for one of the output, and is kept under another name."""
    for name in fields.keys() & {*added, "prediction", "error", "truncated"}:
        moved = name
        while moved in fields:
            moved = f"input_{moved}"
        fields = {moved if key == name else key: value for key, value in fields.items()}
    return fields | added


def _shown(row: bytes | str | Fault) -> str:
    text = row.text if isinstance(row, Fault) else row
    content = text.encode(errors="backslashreplace") if isinstance(text, str) else text
    return content[:_SHOWN_OF_A_BAD_ROW].decode(errors="backslashreplace")
