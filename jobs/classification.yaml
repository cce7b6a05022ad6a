# The topic of a synthetic message: an order, a complaint or a meeting.
name: classification
task: classification
model:
  name: sentence-transformers/all-MiniLM-L6-v2
data:
  train: jobs/example/topics/train.jsonl
  validation: jobs/example/topics/validation.jsonl
  test: jobs/example/topics/test.jsonl
train:
  epochs: 2
  batch_size: 16
  encoder_lr: 1e-4
  head_lr: 2e-3
