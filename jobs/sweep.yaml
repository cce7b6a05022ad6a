# raytrain tune jobs/sweep.yaml: the two learning rates, for a very small encoder on the synthetic messages.
name: sweep
model:
  name: google/bert_uncased_L-2_H-128_A-2
data:
  train: jobs/example/train.jsonl
  validation: jobs/example/validation.jsonl
  test: jobs/example/test.jsonl
train:
  epochs: 2
  batch_size: 16
