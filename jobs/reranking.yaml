# A reranker learns to put first the synthetic message that a summary is about. The wrong ones are mined.
name: reranking
task: reranking
model:
  name: cross-encoder/ms-marco-MiniLM-L6-v2
data:
  train: jobs/example/topics/train.jsonl
  validation: jobs/example/topics/validation.jsonl
  test: jobs/example/topics/test.jsonl
  fields: {query: summary, positive: text} # rows with query, document and label need no names
mining:
  negatives: 2
train:
  epochs: 1
