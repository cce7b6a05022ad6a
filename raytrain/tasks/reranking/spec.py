"""The record of the task `reranking`."""

from raytrain.job import Job
from raytrain.tasks.retrieval.reader import QueryReader
from raytrain.tasks.spec import TaskSpec

_MODEL = "cross-encoder/ms-marco-MiniLM-L6-v2"


def _check_job(job: Job) -> None:
    if job.data.weights:
        raise ValueError("data.weights: a step takes all rows of a query, whichever file they are in; leave it out")


RERANKING = TaskSpec(
    "reranking",
    "raytrain.tasks.reranking.reranking_task:RerankingTask",
    QueryReader,
    answer="relevance",
    sections=("mining",),
    model=_MODEL,
    models_for_cpu=(_MODEL,),
    models_for_gpu=(_MODEL, "answerdotai/ModernBERT-base"),
    check_job=_check_job,
)
