"""Opens a model's weights, whatever kind of files hold them."""

from pathlib import Path

from sooner.weights.checkpoint import Checkpoint
from sooner.weights.safetensors_checkpoint import SafetensorsCheckpoint


def open_checkpoint(path: Path) -> Checkpoint:
    return SafetensorsCheckpoint(path)
