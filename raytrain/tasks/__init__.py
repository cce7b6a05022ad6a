"""What is learnt: the task contract, and the tasks that fulfil it."""
