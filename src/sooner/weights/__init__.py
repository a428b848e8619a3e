"""Reads tensors from safetensors and GGUF files, as layers ask for them."""
