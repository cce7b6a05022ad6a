# Guessed from the first 15 rows. `raytrain check` tries it on all of them.
name: "test_init_finds_the_task_and_i0" # the run's folder; the same name resumes it
task: embedding # one of extraction, token_classification, classification, regression, multiple_choice, seq2seq, causal_lm, embedding, reranking, preference
model:
  name: sentence-transformers/all-MiniLM-L6-v2 # a hub id or a folder
  # max_length, the most tokens in a row, is taken from the data, unless you give it.
data:
  train: "/tmp/pytest-of-root/pytest-53/test_init_finds_the_task_and_i0/train.jsonl"
  validation: 0.1 # picks the best checkpoint: files, or a share of train
  test: null # scored once, with the final model: files, or a share of train
  corpus: "/tmp/pytest-of-root/pytest-53/test_init_finds_the_task_and_i0/corpus.jsonl" # the passages that a query's own are to be found among
  on_error: fail # fail stops at a bad row; skip lists bad rows and goes on
train:
  # epochs is 3, or more for a small data set, unless you give it.
  batch_size: 32 # rows in a step, in total over all workers
  # encoder_lr and head_lr are chosen for the model and the number of steps, unless you give them.
