"""Where tensors come from: the Hub and local folders, safetensors files, and how layers ask for them."""
