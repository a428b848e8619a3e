import pytest
import torch

from sooner.text.tokenizer import Tokenizer
from support.decoders import load_decoder
from support.engines import Rig
from support.tiny import save_tiny_model


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    windows = {"use_sliding_window": True, "sliding_window": 21, "max_window_layers": 1}
    save_tiny_model(folder, "qwen2", dtype=torch.bfloat16, **windows)
    return folder


@pytest.fixture(scope="session")
def tiny_rig(tiny_folder):
    """Makes a fresh engine around the tiny model, or around `model`."""
    tokenizer = Tokenizer.from_folder(tiny_folder)
    return lambda *drafters, model=None, **options: Rig(
        model or load_decoder(tiny_folder), tokenizer, drafters, **options
    )
