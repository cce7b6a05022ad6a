# Five entity types, from synthetic business messages (see example/generate.py).
# Paths are relative to the folder that the command runs in: here, the repository's root.
name: quickstart
model:
  name: sentence-transformers/all-MiniLM-L6-v2
data:
  train: jobs/example/train.jsonl
  validation: jobs/example/validation.jsonl
  test: jobs/example/test.jsonl
train:
  epochs: 2
  batch_size: 16
  encoder_lr: 1e-4
  head_lr: 5e-4
  log_every: 20
