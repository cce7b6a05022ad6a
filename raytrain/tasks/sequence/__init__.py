"""Tasks that give one answer for a whole text: classification, regression and multiple choice."""
