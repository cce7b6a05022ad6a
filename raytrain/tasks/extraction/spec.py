"""The record of the task `extraction`."""

from raytrain.job import Job
from raytrain.job.core import DEFAULT_MODEL
from raytrain.tasks.spans.reader import SpanReader, check_text_field
from raytrain.tasks.spec import TaskSpec


def _check_job(job: Job) -> None:
    check_text_field(job)
    if job.model.trust_remote_code:
        raise ValueError("model.trust_remote_code: extraction takes only encoders that transformers knows")


_CHECKPOINTS = ("fastino/gliner2.5-small-v1", DEFAULT_MODEL)
EXTRACTION = TaskSpec(
    "extraction",
    "raytrain.tasks.extraction.extraction_task:ExtractionTask",
    SpanReader,
    answer="spans",
    sections=("extraction",),
    model=DEFAULT_MODEL,
    multilingual_model="fastino/gliner2.5-multi-v1",
    models_for_cpu=_CHECKPOINTS,
    models_for_gpu=_CHECKPOINTS,
    check_job=_check_job,
)
