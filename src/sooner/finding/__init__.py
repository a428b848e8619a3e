"""Finds a model's files: in a folder, on the Hub, or in the stores of Ollama and LM Studio. It reads no tensors."""
