# A chat model learns to prefer the reply that fits a synthetic message.
name: preference
task: preference
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: jobs/example/replies/train.jsonl
  validation: jobs/example/replies/validation.jsonl
  test: jobs/example/replies/test.jsonl
train:
  epochs: 1
  batch_size: 16
  lora: {rank: 8}
