# Summarises a synthetic message: its topic, then its details.
name: seq2seq
task: seq2seq
model:
  name: google-t5/t5-small # or, from scratch, transformer or lstm
data:
  train: jobs/example/topics/train.jsonl
  validation: jobs/example/topics/validation.jsonl
  test: jobs/example/topics/test.jsonl
  fields: {source: text, target: summary}
train:
  epochs: 2
  batch_size: 16
  encoder_lr: 5e-4
  head_lr: 1e-3
