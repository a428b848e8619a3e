import pytest
import torch

from support.tiny import save_tiny_model

FORMATS = {
    "float32": (torch.float32, "auto"),
    "bfloat16": (torch.bfloat16, "auto"),
    "float16": (torch.float16, "auto"),
    "int8": (torch.bfloat16, "int8"),
    "int4": (torch.bfloat16, "int4"),
}
SHAPES = {
    # No size fills a vector, panel or group; the MLP is wider than a chunk of groups; one layer has a window.
    "ragged": {
        "hidden_size": 60,
        "intermediate_size": 300,
        "num_attention_heads": 6,
        "head_dim": 20,
        "attention_bias": True,
        "use_sliding_window": True,
        "sliding_window": 21,
        "max_window_layers": 1,
    },
    "round": {"num_attention_heads": 2, "head_dim": 64},
}


@pytest.fixture(scope="session", params=[(shape, name) for shape in SHAPES for name in FORMATS], ids="-".join)
def checkpoint(request, tmp_path_factory):
    """A folder, the `weights` to load it with, and the format that this gives."""
    shape, name = request.param
    folder, (stored, weights) = tmp_path_factory.mktemp(name), FORMATS[name]
    save_tiny_model(folder, "qwen3", dtype=stored, **SHAPES[shape])
    return folder, weights, name
