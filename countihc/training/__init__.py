"""Training and export of a model, from labels and teachers."""
