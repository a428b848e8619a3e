"""llama.cpp's file format, which holds a model's weights, settings and tokenizer."""
