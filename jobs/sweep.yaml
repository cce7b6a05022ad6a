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
  encoder_lr: 1e-4
tune:
  trials: 8
  space:
    train.encoder_lr: {log_uniform: [1e-5, 2e-3]}
    train.head_lr: {log_uniform: [2e-5, 5e-3]}
