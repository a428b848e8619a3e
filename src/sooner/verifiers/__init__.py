"""Verifiers turn a tree of guesses and the model's logits into tokens."""
