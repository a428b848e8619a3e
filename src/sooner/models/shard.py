"""One rank's part of a decoder, presented as the checkpoint of a narrower model."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import torch

from sooner.backends.quantise import GROUP
from sooner.errors import OptionError
from sooner.models.checkpoint import Checkpoint
from sooner.models.config import DecoderConfig


class _Cut(NamedTuple):
    axis: int
    kept: range
    zero_rows: int = 0


@dataclass(frozen=True)
class Shard:
    """Some of the heads, of the MLP's inner units and of the vocabulary. Hidden states are whole on every rank."""

    whole: DecoderConfig
    rank: int
    size: int

    @property
    def config(self) -> DecoderConfig:
        return replace(
            self.whole,
            num_heads=self.whole.num_heads // self.size,
            num_kv_heads=max(self.whole.num_kv_heads // self.size, 1),
            intermediate_size=len(self._inner_units),
            vocab_size=self.tokens_per_rank + 1,
        )

    @property
    def tokens_per_rank(self) -> int:
        """The row after so many is zeros, and stands for every token of another rank."""
        return -(-self.whole.vocab_size // self.size)

    @property
    def tokens(self) -> range:
        return range(self.whole.vocab_size)[self.rank * self.tokens_per_rank :][: self.tokens_per_rank]

    def cut(self, name: str) -> _Cut | None:
        layer, kind = name.split(".")[-2:]
        if layer in ("embed_tokens", "lm_head"):
            return _Cut(0, self.tokens, self.tokens_per_rank + 1 - len(self.tokens))
        queries, keys = self._head_rows(self.whole.num_heads), self._head_rows(self.whole.num_kv_heads)
        inner = self._inner_units
        outputs = {"q_proj": queries, "k_proj": keys, "v_proj": keys, "gate_proj": inner, "up_proj": inner}
        if layer in outputs:
            return _Cut(0, outputs[layer])
        if (inputs := {"o_proj": queries, "down_proj": inner}.get(layer)) and kind == "weight":
            return _Cut(1, inputs)
        if inputs and self.rank:  # The sum over the ranks must hold this bias once.
            return _Cut(0, range(0), self.whole.hidden_size)
        return None

    def _head_rows(self, heads: int) -> range:
        """With fewer KV heads than ranks, neighbours keep the same one."""
        first, width = self.rank * heads // self.size, self.whole.head_dim
        return range(first * width, (first + max(heads // self.size, 1)) * width)

    @property
    def _inner_units(self) -> range:
        """Whole groups where possible, so that quantised weights round as on one rank."""
        units = self.whole.intermediate_size
        grain = GROUP if units >= GROUP * self.size else 1
        first, end = (-(-units // grain) * rank // self.size * grain for rank in (self.rank, self.rank + 1))
        return range(first, min(end, units))


def check_ranks(name: str, config: DecoderConfig, size: int) -> None:
    heads, kv_heads = config.num_heads, config.num_kv_heads
    divisors = [count for count in range(1, heads + 1) if heads % count == 0]
    fitting = [count for count in divisors if kv_heads % count == 0 or count % kv_heads == 0]
    if size not in fitting:
        raise OptionError(
            f"{name} has {heads} attention heads and {kv_heads} KV heads, which {size} ranks cannot share evenly; "
            f"set tensor_parallel to one of {', '.join(map(str, fitting))}"
        )


class CheckpointShard(Checkpoint):
    """Holds no more than a run of rows beyond its own part. The whole must have been checked."""

    def __init__(self, folder: Path, shard: Shard) -> None:
        super().__init__(folder)
        self.shard = shard

    def shape(self, name: str) -> tuple[int, ...]:
        shape = list(super().shape(name))
        if cut := self.shard.cut(name):
            shape[cut.axis] = len(cut.kept) + cut.zero_rows
        return tuple(shape)

    def read(self, name: str, shape: tuple[int, ...]) -> torch.Tensor:
        if self.shard.cut(name) is None:
            return super().read(name, shape)
        return torch.cat([run.clone() for run in self.read_runs(name, shape)])

    def read_runs(self, name: str, shape: tuple[int, ...]) -> Iterator[torch.Tensor]:
        self._check_shape(name, shape)
        cut, stored = self.shard.cut(name), super().shape(name)
        assert cut
        for run in self._read_rows(name, stored, range(stored[0]) if cut.axis else cut.kept):
            yield run.narrow(1, cut.kept.start, len(cut.kept)) if cut.axis else run
        if cut.zero_rows:
            yield torch.zeros((cut.zero_rows, *stored[1:]), dtype=self.dtype(name))
