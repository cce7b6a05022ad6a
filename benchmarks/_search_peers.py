"""sentence-transformers' two trainers, on a job's rows."""

from pathlib import Path
from typing import Any

from datasets import Dataset
from sentence_transformers import (
    CrossEncoder,
    CrossEncoderTrainer,
    CrossEncoderTrainingArguments,
    SentenceTransformer,
    SentenceTransformerTrainer,
    SentenceTransformerTrainingArguments,
)
from sentence_transformers.cross_encoder.losses import BinaryCrossEntropyLoss
from sentence_transformers.sentence_transformer import losses

from raytrain import Job
from raytrain.storage.files import read_json_lines

_QUIET = {"report_to": "none", "save_strategy": "no", "use_cpu": True, "disable_tqdm": True}


def search_trainer(job: Job, cached_rows: int | None = None, **settings: Any) -> Any:
    """With `cached_rows`, the embedding loss caches its gradients, in passes of so many texts."""
    rows, folder = Dataset.from_list(read_json_lines(Path(job.data.train[0]))), str(Path(job.storage, "peer"))
    settings = {"per_device_train_batch_size": job.train.batch_size, "seed": job.train.seed, **_QUIET, **settings}
    if job.task == "reranking":
        reranker = CrossEncoder(job.model.name, num_labels=1)
        arguments = CrossEncoderTrainingArguments(folder, **settings)
        return CrossEncoderTrainer(reranker, arguments, rows, loss=BinaryCrossEntropyLoss(reranker))
    model = SentenceTransformer(job.model.name)
    if "model.max_length" not in job.auto_keys():
        model.max_seq_length = job.model.max_length
    loss = losses.MultipleNegativesRankingLoss(model)
    if cached_rows:
        loss = losses.CachedMultipleNegativesRankingLoss(model, mini_batch_size=cached_rows)
    return SentenceTransformerTrainer(model, SentenceTransformerTrainingArguments(folder, **settings), rows, loss=loss)
