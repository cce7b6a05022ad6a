"""The record of the task `embedding`."""

from raytrain.job import Job
from raytrain.tasks.retrieval.reader import QueryReader
from raytrain.tasks.spec import TaskSpec


def _check_job(job: Job) -> None:
    if job.train.lora.export == "adapter":
        raise ValueError("train.lora.export: an embedding model is exported with its adapters merged")
    if job.mining.model:
        raise ValueError("mining.model: it is for reranking; an embedding model mines its own negatives")


EMBEDDING = TaskSpec(
    "embedding",
    "raytrain.tasks.embedding.embedding_task:EmbeddingTask",
    QueryReader,
    answer="vector",
    sections=("embedding", "mining"),
    models_for_cpu=("sentence-transformers/all-MiniLM-L6-v2", "sentence-transformers/all-MiniLM-L12-v2"),
    models_for_gpu=("sentence-transformers/all-MiniLM-L6-v2", "sentence-transformers/all-mpnet-base-v2"),
    check_job=_check_job,
    idle_keys={"train.head_lr": "an embedding model has no head to tune"},
)
