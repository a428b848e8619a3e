"""The drafters that `auto` can find for a model on this machine, the best first. No network is used.

This runs at every start, so the cheap tests come first, and only the candidates that are asked for are opened.
Stores hold anything, and nobody has named these models: one that cannot be read in any way is passed over.
"""

import math
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from sooner.finding.folder import config_levels, read_json, weight_files
from sooner.finding.stores import Stored, stored_models
from sooner.loading.catalogue import measure
from sooner.loading.pairing import PADDING, SMALLER_BY, lay_out_head, may_serve, stored_vocabulary
from sooner.loading.partners import find_partner, words_of
from sooner.models.architecture import Architecture
from sooner.models.assistant import AssistantLayout, is_assistant
from sooner.models.layout import DecoderLayout
from sooner.models.learned.checkpoints import is_learned_drafter
from sooner.models.learned.layout import LearnedLayout
from sooner.models.sources import Source, inspect_model
from sooner.options import ALL_SETTINGS, Options
from sooner.text.vocabulary import Vocabulary
from sooner.weights.gguf.header import count_tokens, read_header
from sooner.weights.opening import open_checkpoint

BEST_SMALLER_BY = 20
_MOST_BYTES_PER_WEIGHT = 5
"""float32, with a tied head stored twice."""
_OWN_HEAD, _PARTNER, _SMALL_MODEL, _LIKELY_HEAD = range(4)


class Candidate(NamedTuple):
    stored: Stored
    layout: DecoderLayout | LearnedLayout | AssistantLayout


class _Ranked(NamedTuple):
    rank: tuple[int, ...]
    stored: Stored
    is_head: bool


class DrafterSearch:
    def __init__(self, target: Source, options: Options) -> None:
        """The target runs on the native decoder."""
        assert target.architecture
        self._target, self._architecture, self._options = target, target.architecture, options
        self._size = measure(target.architecture)
        names = [target.name]
        if target.folder and target.folder.is_file():
            names.append(str(read_header(target.folder).metadata.get("general.name", "")))
        self._words = [words for words in map(words_of, names) if words]
        partners = filter(None, (find_partner(name, self._size.vocab_size) for name in names))
        self.partner = next((one.name for one in partners if one.weights * SMALLER_BY <= self._size.step), None)
        """A published drafter that is known to suit the target."""

    def open(self, stack: ExitStack, only: str | None = None) -> Iterator[Candidate]:
        """Those whose headers and tokenizers fit. Their files stay open as long as `stack`."""
        listed, ranked = list[Stored](), list[_Ranked]()
        with suppress(Exception):
            listed = [one for one in stored_models() if only in (None, one.name)]
        for stored in listed:
            with suppress(Exception):
                ranked += filter(None, [self._rank(stored)])
        for _, stored, is_head in sorted(ranked, key=lambda one: one.rank):
            try:
                layout = (self._open_head if is_head else self._open_model)(stored.path, stack)
            except Exception:
                continue
            if layout:
                yield Candidate(stored, layout)

    def _rank(self, stored: Stored) -> _Ranked | None:
        path = stored.path
        if stored.fault or not stored.bytes:
            return None
        if path.is_file():
            sizes = [count_tokens(path)] if self._may_be_small(stored) else [0]
        else:
            weight_files(path)  # Refuses pickles, which are not opened unasked.
            config = read_json(path / "config.json")
            sizes = [level["vocab_size"] for level in config_levels(config) if "vocab_size" in level]
        if sizes and abs(sizes[-1] - self._size.vocab_size) > PADDING:
            return None
        if is_learned_drafter(path):
            made_for = ((config.get("speculators_config") or {}).get("verifier") or {}).get("name_or_path")
            return self._rank_head(stored, made_for)
        return self._rank_model(stored) if self._may_be_small(stored) else None

    def _may_be_small(self, stored: Stored) -> bool:
        return stored.bytes * SMALLER_BY <= self._size.total * _MOST_BYTES_PER_WEIGHT

    def _rank_head(self, stored: Stored, made_for: str | None) -> _Ranked | None:
        """Shapes cannot tell a head's own model from that model's relatives, but names mostly can."""
        if self._options.tensor_parallel > 1 and is_assistant(stored.path):
            return None  # Every rank would have to load it, and one that failed would stop them all.
        words = words_of(made_for or stored.name)
        if any(own <= words for own in self._words):
            return _Ranked((_OWN_HEAD, len(words)), stored, is_head=True)
        if not made_for or any(words <= own for own in self._words):
            return _Ranked((_LIKELY_HEAD, -self._shared(words)), stored, is_head=True)
        return None

    def _rank_model(self, stored: Stored) -> _Ranked | None:
        size, words = measure(Architecture.from_folder(stored.path)), words_of(stored.name)
        if not may_serve(size, self._size):
            return None
        is_partner = self.partner and words_of(self.partner) - {"instruct", "it"} <= words
        doublings = round(abs(math.log2(size.step * BEST_SMALLER_BY / self._size.step)))
        rank = (_PARTNER if is_partner else _SMALL_MODEL, doublings, -self._shared(words), -stored.bytes)
        return _Ranked(rank, stored, is_head=False)

    def _shared(self, words: frozenset[str]) -> int:
        return max((len(own & words) for own in self._words), default=0)

    def _open_head(self, path: Path, stack: ExitStack) -> LearnedLayout | AssistantLayout:
        return lay_out_head(stack.enter_context(open_checkpoint(path)), self._architecture, "int8")

    def _open_model(self, path: Path, stack: ExitStack) -> DecoderLayout | None:
        """By its path, since a name would be looked up on the Hub."""
        options = replace(self._options, ignore_settings=ALL_SETTINGS, lora="none")
        source = inspect_model(path, None, options, self._target.tokenizer)
        assert source.architecture
        layout = source.lay_out(open_checkpoint(path, source.architecture.gguf_model), stack)
        if layout.states and not self._architecture.outline().builder.states:
            return None  # Slots for its states would limit the batch.
        vocabulary = stored_vocabulary(path)
        return layout if vocabulary and not self._vocabulary.explain_mismatch(vocabulary) else None

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        return self._target.tokenizer.vocabulary
