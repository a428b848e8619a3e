"""The target's features and soft labels on disk, in shards that are read one text at a time."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open

from sooner.errors import FileError, one_line
from sooner.system.files import write_atomically
from sooner.train.folders import claim_folder

FORMAT = 1
LABELS = 32
"""The likeliest tokens that are kept of each distribution."""
TRAINING, HELD_OUT = "training", "held-out"


class Text(NamedTuple):
    """A prompt and its answer. The last token has no features or labels."""

    tokens: torch.Tensor
    features: torch.Tensor
    """(tokens - 1, layers, hidden size), in bfloat16. A draft model reads no layers."""
    label_ids: torch.Tensor
    """(answer's tokens, labels), likeliest first. Row i is the distribution of the answer's token i."""
    label_probs: torch.Tensor

    @property
    def prompt_length(self) -> int:
        return len(self.tokens) - len(self.label_ids)


class Entry(NamedTuple):
    shard: Path
    number: int
    answer_length: int
    length: int
    """With the prompt."""


def bytes_per_token(layers: int, hidden_size: int) -> int:
    return 2 * layers * hidden_size + 6 * LABELS + 4


class Cache:
    """A shard's name says which examples it holds, so it is never written twice, whoever wrote it."""

    def __init__(self, folder: Path, origin: Mapping[str, Any]) -> None:
        """`origin` is what the content depends on. A cache of another origin is refused."""
        self.folder = folder
        claim_folder(folder / "cache.json", "sooner_training_cache", FORMAT, origin, "--cache")

    def path(self, part: str, number: int) -> Path:
        return self.folder / f"{part}-{number:06}.safetensors"

    def shards(self, part: str) -> list[Path]:
        return sorted(self.folder.glob(f"{part}-*.safetensors"))

    def write(self, path: Path, texts: Sequence[Text]) -> None:
        tensors = {
            f"{number}.{name}": tensor.contiguous()
            for number, text in enumerate(texts)
            for name, tensor in text._asdict().items()
        }
        lengths = json.dumps([len(text.label_ids) for text in texts])
        write_atomically(path, safetensors.torch.save(tensors, {"answer_lengths": lengths}))


def list_entries(shard: Path) -> list[Entry]:
    """Those whose answers have a token to guess."""
    with _opened(shard) as file:
        lengths = json.loads(file.metadata()["answer_lengths"])
        return [
            Entry(shard, number, length, *file.get_slice(f"{number}.tokens").get_shape())
            for number, length in enumerate(lengths)
            if length > 1
        ]


def read_text(entry: Entry) -> Text:
    with _opened(entry.shard) as file:
        return Text(*(file.get_tensor(f"{entry.number}.{name}") for name in Text._fields))


def read_texts(shards: Sequence[Path]) -> Iterator[Text]:
    return (read_text(entry) for shard in shards for entry in list_entries(shard))


@contextmanager
def _opened(shard: Path) -> Iterator[Any]:
    try:
        with safe_open(shard, framework="pt", backend="pread") as file:
            yield file
    except (SafetensorError, OSError, KeyError, TypeError, ValueError) as error:
        raise FileError(f"cannot read {shard} ({one_line(error)}); delete it, and it is made again") from None
