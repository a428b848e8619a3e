"""Safetensors whose matrices were quantised by their publishers."""
