"""What `LLM` and `AsyncLLM` share: all but the waiting."""
