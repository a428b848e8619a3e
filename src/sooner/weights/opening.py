"""Opens a model's weights, whatever kind of files hold them."""

from pathlib import Path

from sooner.weights.checkpoint import Checkpoint
from sooner.weights.folder import read_optional_json
from sooner.weights.gguf.checkpoint import GgufCheckpoint
from sooner.weights.quantised.checkpoint import QuantisedCheckpoint
from sooner.weights.quantised.config import read_quantisation
from sooner.weights.safetensors_checkpoint import SafetensorsCheckpoint


def open_checkpoint(path: Path) -> Checkpoint:
    if path.is_file():
        return GgufCheckpoint(path)
    config = read_optional_json(path / "config.json")
    quantisation = read_quantisation(path, config)
    return QuantisedCheckpoint(path, quantisation, config) if quantisation else SafetensorsCheckpoint(path)
