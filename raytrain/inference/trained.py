"""Opening a run, an export or a hub model, as a task with the labels that it was trained on."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import orjson
import torch
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError

from raytrain.errors import RowError, UserError
from raytrain.job import Job
from raytrain.keys import assign, is_within
from raytrain.models.pretrained import read_config
from raytrain.storage.files import cached, read_json
from raytrain.storage.paths import AnyPath, locate
from raytrain.storage.run_folder import EXPORT_RECORD, RunFolder, check_format
from raytrain.tasks.contract import Task, TaskModel
from raytrain.tasks.registry import create_task

_READ_KEYS = (
    *("task", "task_options", "storage_options", "extraction", "seq2seq", "classification.multi_label"),
    *("model.max_length", "model.threshold", "model.trust_remote_code", "train.max_tokens", "train.metric"),
    *("data.fields", "data.preset", "data.parallel", "data.on_error", "data.max_rejected"),
    *(f"scaling.{name}" for name in ("device", "workers", "resources", "accelerator_type", "timeout", "retries")),
)


@dataclass
class Trained:
    task: Task[Any]
    labels: Any
    export: AnyPath | None
    """None for a model on the hub."""
    run: RunFolder | None
    is_off_schema: bool
    """Whether it has seen only one prompt, and is now given another."""

    def load(self, device: torch.device) -> TaskModel:
        return self.task.build_model(self.labels, cached(self.export) if self.export else None).to(device).eval()


def open_trained(name: str, values: Mapping[str, Any], schema: Any = None) -> Trained:
    """`values` are dotted job keys. `schema` takes the place of the one that an extraction model was trained on."""
    options = Job._build({}, {"data.train": "-"} | {key: values[key] for key in values if "storage_options" in key})
    export, run = _find(name, options.storage_options)
    source = str(export) + _query(export) if export else name
    record = _read_record(export, name)
    settings = record["job"] if record else {"task": _guess_task(name, str(cached(export)) if export else name)}
    if ":" in settings["task"] and not (export or "task" in values):
        raise UserError(f"{name} names the Python class {settings['task']}; to import it, say task={settings['task']}")
    if ":" not in settings["task"]:  # A user's own task may load its tokenizer from the starting model.
        assign(settings, "model.name", source)
        assign(settings, "seq2seq.tokenizer", {})
    # Only the user may allow a model's own code to run, whatever its files say.
    job = Job._build(settings, {"data.train": "-", "model.trust_remote_code": False, **values})
    if unread := [key for key in values if not is_within(key, _READ_KEYS)]:
        raise UserError(f"{unread[0]}: this key has no effect on a trained model")
    task = create_task(job)
    task.signature()
    labels = record["labels"] if record else task.labels_of_model()
    if schema is None:
        return Trained(task, labels, export, run, is_off_schema=False)
    asked, is_its_own = _with_schema(task, labels, schema)
    return Trained(task, asked, export, run, is_off_schema=bool(record) and record["fixed_schema"] and not is_its_own)


def _find(name: str, options: Mapping[str, str]) -> tuple[AnyPath | None, RunFolder | None]:
    place = locate(name, options)
    if not place.is_dir():
        if isinstance(place, Path) and name.count("/") < 2 and not (place.exists() or name.startswith((".", "/"))):
            return None, None
        raise UserError(f"{name}: there is no such folder; name a run, its model/ folder, or a hub model")
    run = RunFolder(place.absolute())
    if not run.is_run:
        return run.path, None
    if not (run.model / EXPORT_RECORD).exists():
        raise UserError(f"{name}: the run has no model yet; its own command finishes it")
    return run.model, run


def _query(place: AnyPath) -> str:
    return "" if isinstance(place, Path) or not place.query else f"?{place.query}"


def _read_record(export: AnyPath | None, name: str) -> Any:
    try:
        path = export / EXPORT_RECORD if export else Path(hf_hub_download(name, EXPORT_RECORD))
    except EntryNotFoundError:
        return None
    except (OSError, ValueError) as error:
        raise UserError(f"{name}: it is neither a folder nor a hub model: {str(error).splitlines()[0]}") from None
    if not path.exists():
        return None
    try:
        record = read_json(path)
        check_format(record, path)
        job = record["job"] | {"task": str(record["job"]["task"])}
        return {"job": job, "labels": record["labels"], "fixed_schema": bool(record.get("fixed_schema"))}
    except (orjson.JSONDecodeError, KeyError, TypeError):
        raise UserError(f"{path}: the file is damaged; without it, the model's config decides") from None


def _guess_task(name: str, local_name: str) -> str:
    try:
        config = read_config(local_name)
    except UserError as error:
        lack = "it is no run and no model" if Path(local_name).is_dir() else "there is no such folder, nor a hub model"
        raise UserError(f"{name}: {lack}. {str(error).removeprefix('model.name: ')}") from None
    kind = "".join(config.get("architectures") or ())
    if config.get("model_type") == "extractor":
        return "extraction"
    if kind.endswith("ForSequenceClassification"):
        has_one_output = len(config.get("id2label", "01")) == 1 and "label" not in (config.get("problem_type") or "")
        return "regression" if has_one_output else "classification"
    if kind.endswith("ForMultipleChoice"):
        return "multiple_choice"
    if config.get("is_encoder_decoder", "decoder_start_token_id" in config):
        return "seq2seq"
    raise UserError(f"{name}: {kind or 'the model'} has no head for a task that raytrain knows; train it first")


def _with_schema(task: Task[Any], labels: Any, schema: Any) -> tuple[Any, bool]:
    """The labels with that schema, and whether it is the one that they had."""
    if not (isinstance(labels, dict) and "questions" in labels):
        raise UserError(f"--schema: it is for extraction, and this model's task is {task.job.task}")
    from raytrain.tasks.extraction.portable import portable_schema, questions_of
    from raytrain.tasks.extraction.questions import Question

    try:
        questions = questions_of(schema)
    except RowError as error:
        raise UserError(f"--schema: {error}") from None
    own = portable_schema([Question(**known) for known in labels["questions"]])
    # As text, since the order counts.
    return labels | {"questions": list(map(asdict, questions))}, str(portable_schema(questions)) == str(own)
