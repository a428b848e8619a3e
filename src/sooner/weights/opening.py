"""Opens a model's weights, whatever kind of files hold them."""

from pathlib import Path

from sooner.weights.checkpoint import Checkpoint
from sooner.weights.gguf.checkpoint import GgufCheckpoint
from sooner.weights.safetensors_checkpoint import SafetensorsCheckpoint


def open_checkpoint(path: Path) -> Checkpoint:
    return GgufCheckpoint(path) if path.is_file() else SafetensorsCheckpoint(path)
