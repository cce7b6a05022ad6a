"""The peers' own trainers, set up for a job. Each returns the seconds it took, and leaves its model in a folder."""

import time
from collections.abc import Callable
from pathlib import Path

import torch

from raytrain._files import read_json_lines
from raytrain.training._run import Run


def train_gliner2(run: Run, folder: Path) -> float:
    from gliner2 import ExtractorConfig, GLiNER2
    from gliner2.training.trainer import ExtractorTrainer, TrainingConfig

    job, began = run.job, time.perf_counter()
    model = GLiNER2(ExtractorConfig(model_name=job.model.name))
    config = TrainingConfig(
        output_dir=str(folder / "trainer"),
        num_epochs=job.train.epochs,
        batch_size=job.train.batch_size,
        encoder_lr=job.train.encoder_lr,
        task_lr=job.train.head_lr,
        fp16=False,
        bf16=False,
        eval_strategy="no",
        num_workers=0,
        pin_memory=False,
    )
    ExtractorTrainer(model, config).train(read_json_lines(Path(job.data.train[0])))
    seconds = time.perf_counter() - began
    model.save_pretrained(str(folder))
    return seconds


def train_transformers(run: Run, folder: Path) -> float:
    from transformers import AutoModelForSequenceClassification, AutoTokenizer, Trainer, TrainingArguments

    job, began = run.job, time.perf_counter()
    head = run.task.head_settings(run.labels)
    tokenizer = AutoTokenizer.from_pretrained(job.model.name)
    model = AutoModelForSequenceClassification.from_pretrained(job.model.name, **head)
    rows = [
        {**tokenizer(row["text"], truncation=True, max_length=512), "label": head["label2id"][row["label"]]}
        for row in read_json_lines(Path(job.data.train[0]))
    ]
    groups = [
        {"params": model.base_model.parameters(), "lr": job.train.encoder_lr},
        {"params": model.classifier.parameters(), "lr": job.train.head_lr},
    ]
    arguments = TrainingArguments(
        str(folder / "trainer"),
        num_train_epochs=job.train.epochs,
        per_device_train_batch_size=job.train.batch_size,
        warmup_steps=job.train.warmup,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        dataloader_pin_memory=False,
    )
    optimizers = torch.optim.AdamW(groups, weight_decay=job.train.weight_decay, fused=True), None
    Trainer(model, arguments, train_dataset=rows, processing_class=tokenizer, optimizers=optimizers).train()
    seconds = time.perf_counter() - began
    model.save_pretrained(folder)
    return seconds


PEERS: dict[str, Callable[[Run, Path], float]] = {"extraction": train_gliner2, "classification": train_transformers}
