# The people, companies, cities, products and dates in a synthetic message: the rows of quickstart.yaml, for a tagger.
name: tagging
task: token_classification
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
  head_lr: 2e-3
