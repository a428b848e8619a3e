"""Reading checkpoints, and the models that run them."""
