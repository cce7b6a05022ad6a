# A search model learns to find a synthetic message by its summary.
name: embedding
task: embedding
model:
  name: sentence-transformers/all-MiniLM-L6-v2
data:
  train: jobs/example/topics/train.jsonl
  validation: jobs/example/topics/validation.jsonl
  test: jobs/example/topics/test.jsonl
  fields: {query: summary, positive: text} # rows with query and positive need no names
embedding:
  matryoshka: [64] # the first 64 numbers of a vector also work alone
train:
  epochs: 1
