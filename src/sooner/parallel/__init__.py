"""Tensor parallelism: its processes, how they talk, and the decoder that they share."""
