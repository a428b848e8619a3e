"""Opens a model's weights, whatever kind of files hold them."""

from pathlib import Path

from sooner.finding.folder import read_optional_json
from sooner.weights.checkpoint import Checkpoint
from sooner.weights.gguf.checkpoint import GgufCheckpoint
from sooner.weights.gguf.model import GgufModel
from sooner.weights.quantised.checkpoint import QuantisedCheckpoint
from sooner.weights.quantised.config import read_quantisation
from sooner.weights.safetensors_checkpoint import SafetensorsCheckpoint


def open_checkpoint(path: Path, gguf_model: GgufModel | None = None) -> Checkpoint:
    """`gguf_model` saves reading a GGUF file's header again."""
    if path.is_file():
        return GgufCheckpoint(path, gguf_model)
    config = read_optional_json(path / "config.json")
    quantisation = read_quantisation(path, config)
    return QuantisedCheckpoint(path, quantisation, config) if quantisation else SafetensorsCheckpoint(path)
