"""The task `preference`: a language model learns to favour the better of two answers, by DPO."""
