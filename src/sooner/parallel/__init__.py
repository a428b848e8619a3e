"""Tensor parallelism's processes, and how they talk."""
