"""Bringing what an earlier release stored up to date, as it is read. Format 1 is commit 9cf5915, and 2 is 098f4ee."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, cast

from raytrain.job.core import DEFAULT_MODEL, Data, Job, dump_keys_with
from raytrain.job.keys import Trait, assign, flatten

_BEFORE_THE_KEY = {
    "extraction.windows": False,
    "regression.standardize": False,
    "seq2seq.bleu_tokenizer": "13a",
    "causal_lm.strict": False,
    "classification.probe_first": False,
    "train.reuse_masks": False,
    "tune.average": False,
}
"""Formats 1 and 2 took these values where they store none. A new run would take others."""
DEFAULT_MODELS = (DEFAULT_MODEL, "fastino/gliner2-base-v1")
"""A run whose job names no model began with one of these. The second was the default of formats 1 and 2."""
_FIRST_READING_KEYS = ("weights", "limit", "on_error", "max_rejected", "fields", "parallel")
"""Format 1 named a corpus by these keys of `data`, in this order."""
_WORKBOOK = re.compile(r"\.xlsx['\"]\)", re.IGNORECASE)
"""Formats 1 and 2 did not read the workbooks in a folder. This finds one in the `repr` of a path."""


def resolved_job(stored: Job) -> Job:
    """Returns the job as it ran, for a run with no record of its choices. It wrote them into its `job.yaml`."""
    return stored.resolved(_BEFORE_THE_KEY)


def stated_job(stored: Job) -> Job:
    """Returns the job as stated, for a run with no record of its choices.

    No temperature was fitted, and for a user's task no threshold either.
    """
    keeps_threshold = stored.has_own_task and "model.threshold" in stored.auto_keys()
    threshold = {"model.threshold": stored.resolved().model.threshold} if keeps_threshold else {}
    return stored.replace({"classification.temperature": 1.0, **threshold})


def exported_job(sections: dict[str, Any]) -> dict[str, Any]:
    """Brings the job in an export's record up to date, in place. An export that names no precision ran in fp32."""
    stored = flatten(sections)
    for key, value in (_BEFORE_THE_KEY | {"train.precision": "fp32"}).items():
        if key not in stored:
            assign(sections, key, value)
    return sections


def earlier_readings(job: Job) -> list[Job]:
    """Returns jobs that read and split the files as an earlier release did. A run's digests tell which one it took."""
    readings = []
    if job.spec.reader.has_classes and job.data.stratify and job.data.shares:  # Format 1 did not stratify.
        readings.append(job.replace({"data.stratify": False}))
    if job.has_own_task and job.spec.answer:  # Formats 1 and 2 read for any subclass as for a bare `Task`.
        readings.append(job.replace({"task": "raytrain.tasks:Task"}))
    return readings


def corpus_keys(
    job: Job, range_bytes: int, stamps: Mapping[str, Sequence[tuple[Any, ...]]], signature: object
) -> list[object]:
    """Returns what formats 1 and 2 named a prepared corpus by. Today's code may not read the same rows again."""
    keys = cast(dict[str, object], dump_keys_with(Trait.READING, job)["data"])
    first = {key: keys.pop(key) for key in _FIRST_READING_KEYS}
    later = {key: value for key, value in keys.items() if value != Data.model_fields[key].default}
    later |= {"test": job.data.test} if "test" in job.data.shares else {}
    read = {split: [each for each in own if not _WORKBOOK.search(each[1])] for split, own in stamps.items()}
    format_1 = [1, range_bytes, read, first, job.data.shares.get("validation", 0.0), signature]
    return [*([] if later else [format_1]), [*format_1, later, 3]]
