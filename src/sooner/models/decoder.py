"""A model of any native family, on any back end."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from sooner.backends.base import Backend, ForwardPass, Matrix, Segment
from sooner.cache.disk.shelf import Tables
from sooner.cache.pages import physical_slots
from sooner.cache.paging import StateUse
from sooner.layers.forward import Forward
from sooner.models.assistant import AssistantLayout
from sooner.models.base import KeptPath, Model
from sooner.models.features import FeatureStore
from sooner.models.layout import DecoderLayout
from sooner.models.recent_tokens import RecentTokens
from sooner.models.trails import Trails
from sooner.weights.lora.products import unadapted
from sooner.weights.reader import Loader


class Decoder(Model):
    _forward: ForwardPass
    final_states: torch.Tensor
    """With an assistant: what the head read for each row of the last logits."""

    def __init__(
        self,
        layout: DecoderLayout,
        backend: Backend,
        on_loaded: Callable[[int], object] = lambda size: None,
        sum_ranks: Callable[[torch.Tensor], None] | None = None,
    ) -> None:
        """Reads the weights, telling `on_loaded` the size of each matrix."""
        config = layout.config
        self.vocab_size, self.max_positions = config.vocab_size, config.max_positions
        network = layout.architecture.build(layout.loader(backend, on_loaded), layout.shard)
        self.embedding: Matrix | None = unadapted(network.embedding.table) if layout.shard.size == 1 else None
        """For drafters. None if it has only a part of the table."""
        self.head: Matrix | None = unadapted(network.head) if layout.shard.size == 1 else None
        self._kv = backend.kv_store(layout.caches, layout.states)
        self._trails = Trails(states) if (states := self._kv.states) else None
        if states:
            self.state_bytes, self.guess_bytes = states.slot_bytes, states.trail_row_bytes
        self.page_bytes, self.window_page_bytes = self._kv.page_bytes, self._kv.window_page_bytes
        self._ngram_tables = tables = layout.ngram_tables
        self._recent = RecentTokens(max(table.wanted.longest for table in tables)) if tables else None
        self.page_bytes += self._recent.page_bytes if self._recent else 0
        self.window = max(cache.window for cache in layout.caches) if self.window_page_bytes else 0
        self.short_length, self.expert_share = layout.short_length, layout.expert_share
        self.device, self.row_buckets = backend.device, backend.row_buckets
        # The host needs the tokens themselves to look up n-grams, and to tell them to other ranks.
        self.reads_placeholders = backend.guesses is not None and not tables and layout.shard.size == 1
        self._features = FeatureStore(network.feature_width, layout.float_type, backend.device)
        self._backend, self._network, self._gives_final = backend, network, False
        self._begin = partial(Forward[Any], rank=layout.shard.rank, sum_ranks=sum_ranks)
        self._compile()

    def share_features(self, layers: Collection[int]) -> FeatureStore:
        """From now on, keep these hidden states beside the KV. Call it before `allocate`."""
        self.page_bytes -= self._features.page_bytes
        self._features.layers = sorted({*self._features.layers, *layers})
        self._compile()
        self.page_bytes += self._features.page_bytes
        return self._features

    def add_assistant(self, layout: AssistantLayout) -> ForwardPass:
        """Its pass, which reads this model's embedding and cache. From now on, `forward` leaves `final_states`."""
        assistant, embed, begin = (
            layout.build(Loader(layout.reader, self._backend)),
            self._network.embedding,
            self._begin,
        )
        self._gives_final = True
        self._compile()
        return self._backend.compile(lambda ops: assistant(forward := begin(ops), embed(forward)), self._kv)

    @contextmanager
    def tentatively(self) -> Iterator[None]:
        """If the block fails, the hidden states that drafters have asked for in it are no longer kept."""
        before = self._features.layers, self.page_bytes, self._gives_final, self._forward
        try:
            yield
        except Exception:
            self._features.layers, self.page_bytes, self._gives_final, self._forward = before
            raise

    def allocate(self, pages: int, window_pages: int = 0) -> None:
        self._kv.allocate(pages, window_pages)
        self._features.allocate(pages)
        if self._recent:
            self._recent.allocate(pages)

    def allocate_states(self, slots: int) -> None:
        if self._kv.states:
            self._kv.states.allocate(slots)

    def memory(self, *, has_window_pool: bool) -> tuple[Tables, Tables]:
        """All that a page number stands for, and all that one of the side pool does. On the CPU's kernels only."""
        pages: Tables = {f"hidden state {layer}": table for layer, table in self._features.memory().items()}
        side: Tables = {"states": self._kv.states.memory} if self._kv.states else {}
        for windowed, table in self._kv.memory.items():
            (side if windowed and has_window_pool else pages)["windows" if windowed else "kv"] = table
        if self._recent:
            pages["tokens"] = self._recent.memory()
        return pages, side

    def forward(self, segments: Sequence[Segment]) -> torch.Tensor:
        if self._trails:
            segments = [*map(self._trails.prepare, segments)]
        inputs = []
        if self._recent:
            recent = self._recent.add(segments)
            inputs = [table.look_up(recent) for table in self._ngram_tables]
        logits, *features = self._forward(self._renumber(segments), *inputs)
        if self._gives_final:
            self.final_states = features.pop()
        if features:
            self._features.write(segments, features)
        return logits

    def keep(self, paths: Sequence[KeptPath]) -> None:
        if self._trails:
            self._fold([(path.state, path.nodes) for path in paths if path.state and path.nodes])
        scattered = [path for path in paths if path.nodes and path.nodes[-1] != len(path.nodes) - 1]
        for windowed in (False, True)[: 1 + bool(self.window)] if scattered else ():
            sources: list[int] = []
            targets: list[int] = []
            for pages, start, nodes, window_pages, _ in scattered:
                table = window_pages if windowed and window_pages else pages
                moved = [depth for depth, node in enumerate(nodes) if node != depth]
                sources += physical_slots(table, [start + nodes[depth] for depth in moved])
                targets += physical_slots(table, [start + depth for depth in moved])
            self._move(sources, targets, windowed)

    def wait(self) -> None:
        self._kv.wait()

    def _compile(self) -> None:
        network, begin, layers, gives_final = self._network, self._begin, self._features.layers, self._gives_final
        self._forward = self._backend.compile(
            lambda ops: network(begin(ops), layers, gives_final=gives_final), self._kv
        )

    def _renumber(self, segments: Sequence[Segment]) -> Sequence[Segment]:
        """With the tokens as the rows of its own part of the embedding."""
        return segments

    def _fold(self, paths: Sequence[tuple[StateUse, Sequence[int]]]) -> None:
        assert self._trails
        self._trails.fold(paths)

    def _move(self, sources: Sequence[int], targets: Sequence[int], windowed: bool) -> None:
        self._kv.move(sources, targets, windowed=windowed)
        if not windowed:
            self._features.move(sources, targets)
            if self._recent:
                self._recent.move(sources, targets)
