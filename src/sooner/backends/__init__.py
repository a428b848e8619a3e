"""Back ends: what a model's forward pass is written against, and its implementations."""
