# How many details (people, places, dates and so on) a synthetic message gives.
name: regression
task: regression
model:
  name: sentence-transformers/all-MiniLM-L6-v2
data:
  train: jobs/example/topics/train.jsonl
  validation: jobs/example/topics/validation.jsonl
  test: jobs/example/topics/test.jsonl
  fields: {label: details}
train:
  epochs: 2
  batch_size: 16
  encoder_lr: 1e-4
  head_lr: 2e-3
