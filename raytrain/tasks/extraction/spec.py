"""The record of the task `extraction`."""

from raytrain.job import Job
from raytrain.job.core import DEFAULT_MODEL
from raytrain.tasks.spans.reader import SpanReader, check_text_field
from raytrain.tasks.spec import TaskSpec


def _check_job(job: Job) -> None:
    check_text_field(job)
    if job.model.trust_remote_code:
        raise ValueError("model.trust_remote_code: extraction takes only encoders that transformers knows")


EXTRACTION = TaskSpec(
    "extraction",
    "raytrain.tasks.extraction.extraction_task:ExtractionTask",
    SpanReader,
    answer="spans",
    sections=("extraction",),
    model=DEFAULT_MODEL,
    multilingual_model="fastino/gliner2.5-multi-v1",
    check_job=_check_job,
)
