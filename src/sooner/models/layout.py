"""A model's architecture, matched against its checkpoint before any weight is loaded."""

import sys
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

import torch

from sooner.backends.base import Backend, Matrix
from sooner.backends.block_formats import Band, MatrixFormat, MixedFormat
from sooner.backends.blocks import dequantised
from sooner.layers.builder import WHOLE, Shard
from sooner.models.architecture import Architecture
from sooner.models.base import ExpertShare
from sooner.models.footprint import extra_bytes
from sooner.models.transformer import EMBEDDING, HEAD, Transformer
from sooner.weights import room
from sooner.weights.checkpoint import Checkpoint
from sooner.weights.compound_reader import CompoundReader
from sooner.weights.ngram_table import NgramTable
from sooner.weights.reader import Loader, WeightReader
from sooner.weights.unused import refuse_unused
from sooner.weights.wanted import Supplier, WantedMatrix

_COMPARED_ROWS = 512


class DecoderLayout:
    """Checks that the checkpoint holds everything that the architecture asks for."""

    def __init__(
        self,
        architecture: Architecture,
        checkpoint: Checkpoint,
        weights: str,
        shard: Shard = WHOLE,
        kv_cache_dtype: str = "auto",
    ) -> None:
        self.checkpoint, self.shard, self.weights, self.kv_cache_dtype = checkpoint, shard, weights, kv_cache_dtype
        self.reader = CompoundReader(checkpoint, weights, architecture.renames)
        self.architecture = self._settle_tying(architecture, weights)
        self.config = self.architecture.config
        self._outline = self.architecture.outline(shard)
        self._shapes = self.reader.shapes(self._outline.inventory)
        checkpoint.require(self._shapes)
        self.ngram_tables = [NgramTable(wanted, self.reader) for wanted in self._outline.builder.ngram_tables]

        matrices = self._outline.inventory.matrices
        self._sizes = {wanted: self.reader.spec(wanted).bytes for wanted in matrices}
        self.embedding = next(wanted for wanted in matrices if wanted.parts[0].name == EMBEDDING)
        self.head = next(wanted for wanted in matrices if wanted.role == "head")
        body = next(wanted for wanted in matrices if wanted.role == "body")
        self.float_type = self.reader.kv_type(body)
        """Of what the pages hold in floats. An indexer's keys always are, since their errors change its choices."""
        self.caches = [
            replace(cache, dtype=torch.int8 if kv_cache_dtype == "int8" and cache.heads else self.float_type)
            for cache in self._outline.builder.caches
        ]
        self.states = self._outline.builder.states
        lengths = [rope.short_length for rope in self._outline.builder.ropes if rope.short_length]
        self.short_length = min(lengths, default=sys.maxsize)

    @property
    def bytes(self) -> int:
        return sum(self._sizes.values())

    def bytes_on(self, device: torch.device) -> int:
        logits = self.shard.most_tokens(self.config.vocab_size)
        return self.bytes + extra_bytes(device, map(self.reader.spec, self._sizes), logits)

    @property
    def formats(self) -> str:
        """Those that take a hundredth of the memory or more, from the commonest."""
        sizes: defaultdict[str, float] = defaultdict(float)
        for wanted, size in self._sizes.items():
            bands = _bands(self.reader.spec(wanted).dtype)
            for rows, own in bands:
                sizes[str(own).removeprefix("torch.")] += size * rows / sum(band.rows for band in bands)
        return "+".join(name for name in sorted(sizes, key=lambda name: -sizes[name]) if sizes[name] > self.bytes / 100)

    @property
    def is_same_on_every_cpu(self) -> bool:
        """Only bfloat16 products differ between the kernels, unless a matrix asks for exact ones."""
        loose = (spec.dtype for spec in map(self.reader.spec, self._sizes) if not spec.is_exact)
        return all(band.format != torch.bfloat16 for format in loose for band in _bands(format))

    @property
    def step_bytes(self) -> float:
        """Of the weights that one token reads."""
        return sum(map(self._read_bytes, self._sizes))

    @property
    def expert_share(self) -> ExpertShare | None:
        if not (mixed := [wanted for wanted in self._sizes if wanted.experts]):
            return None
        return ExpertShare(sum(map(self._read_bytes, mixed)) / self.step_bytes, mixed[0].experts, mixed[0].chosen)

    @property
    def network(self) -> Transformer:
        """Without its weights."""
        return self._outline.network

    def loader(self, backend: Backend, on_loaded: Callable[[int], object]) -> Supplier:
        return Loader(self.reader, backend, on_loaded)

    def for_rank(self, shard: Shard) -> "DecoderLayout":
        return DecoderLayout(self.architecture, self.checkpoint, self.weights, shard, self.kv_cache_dtype)

    def savings(self) -> dict[str, float]:
        """The bytes that other formats of this model would save."""
        if self.checkpoint.folder.is_file():
            sizes = room.gguf_sizes(sum(wanted.spec(torch.uint8).bytes for wanted in self._sizes))
        else:
            readers = {f"weights={name}": self.reader.with_format(name) for name in ("auto", "int8", "int4")}
            sizes = {name: sum(one.spec(wanted).bytes for wanted in self._sizes) for name, one in readers.items()}
        return {name: self.bytes - size for name, size in sizes.items()}

    def copy_head(self, weights: str, backend: Backend) -> Matrix:
        """For a drafter, which may round it further than the model itself may."""
        return self.reader.with_format(weights).load(replace(self.head, role="body"), backend)

    def read_table(self, table: WantedMatrix) -> torch.Tensor:
        """The embedding or the head, as it is stored."""
        return torch.cat([run.clone() for run in self.reader.runs(table)])

    def read_final_norm(self) -> torch.Tensor:
        """The weights of a norm that gives the model's own logits through its head. Ones if it has no such norm."""
        network = self.architecture.build(_NormsAlone(self.reader))
        return (network.norm.weight if network.norm else torch.ones(self.config.hidden_size)) * network.logit_factor

    def refuse_unused(self) -> None:
        used = {*self._shapes, self.reader.stored_name(f"{HEAD}.weight")}  # A tied head may be stored too.
        used.update(map(self.reader.stored_name, (f"{module}weight" for module in self._outline.builder.ignored)))
        used.update(*(table.stored_names for table in self.ngram_tables))
        if self.architecture.is_quantised:  # AutoGPTQ gives every matrix a bias, of zeros if it had none.
            biases = {f"{name.removesuffix('.weight')}.bias" for name in used}.intersection(self.checkpoint.names)
            used.update([name for name in biases - used if not self._read(name).any()])
        refuse_unused(self.checkpoint.folder, self.checkpoint.names, used, self.checkpoint.spell)

    def _read(self, name: str) -> torch.Tensor:
        return self.checkpoint.read(name, self.checkpoint.shape(name))

    def _read_bytes(self, wanted: WantedMatrix) -> float:
        return self._sizes[wanted] * (wanted.chosen / wanted.experts if wanted.experts else wanted.role != "table")

    def _settle_tying(self, architecture: Architecture, weights: str) -> Architecture:
        """As in transformers, stored weights overrule the tying flag."""
        embedding, head, config = f"{EMBEDDING}.weight", f"{HEAD}.weight", architecture.config
        if not config.flag("tie_word_embeddings") or head not in self.reader:
            return architecture
        if embedding not in self.reader:
            self.reader = CompoundReader(self.checkpoint, weights, {**architecture.renames, head: embedding})
            return architecture
        shape, tokens = (config.vocab_size, config.hidden_size), range(config.vocab_size)

        def read(name: str, first: int) -> torch.Tensor:
            runs = self.checkpoint.read_runs(self.reader.stored_name(name), shape, tokens[first:][:_COMPARED_ROWS])
            return torch.cat([dequantised(run).clone() for run in runs])

        is_copy = all(torch.equal(read(embedding, first), read(head, first)) for first in tokens[::_COMPARED_ROWS])
        return architecture.with_settings(tie_word_embeddings=is_copy)


def _bands(format: MatrixFormat) -> tuple[Band, ...]:
    return format.bands if isinstance(format, MixedFormat) else (Band(1, format),)


class _NormsAlone:
    def __init__(self, reader: WeightReader) -> None:
        self.matrix, self._reader = reader.spec, reader

    def tensor(self, name: str, shape: tuple[int, ...]) -> torch.Tensor:
        return self._reader.tensor(name, shape).float()
