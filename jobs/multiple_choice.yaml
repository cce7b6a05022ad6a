# Which of three replies suits a synthetic message.
name: multiple_choice
task: multiple_choice
model:
  name: sentence-transformers/all-MiniLM-L6-v2
data:
  train: jobs/example/topics/train.jsonl
  validation: jobs/example/topics/validation.jsonl
  test: jobs/example/topics/test.jsonl
  fields: {context: text, label: reply}
train:
  epochs: 2
  batch_size: 16
  encoder_lr: 1e-4
  head_lr: 2e-3
