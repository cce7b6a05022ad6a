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
  epochs: 1
  batch_size: 8
  encoder_lr: 2e-4
  head_lr: 5e-4
  log_every: 20
