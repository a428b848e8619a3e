"""Which of the models on this machine can draft for which."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from sooner.errors import SoonerError
from sooner.loading.catalogue import Entry, Native
from sooner.models.learned.checkpoints import open_checkpoint
from sooner.models.learned.config import LearnedConfig
from sooner.models.learned.layout import LearnedLayout
from sooner.speculation.draft_choices import MTP
from sooner.text.gguf.stored import StoredTokenizer
from sooner.text.tokenizer_files import read_vocabulary
from sooner.text.vocabulary import Vocabulary

SMALLER_BY = 4
"""A draft model reads at most this fraction of its target's weights for a token."""
_PADDING = 2048
"""Vocabularies whose matrices differ by more rows are not compared."""


def find_drafters(targets: Iterable[Entry], candidates: Sequence[Entry]) -> dict[Entry, list[str]]:
    """For each target, values of `draft`: its own head, learned drafters, then small models from the smallest."""
    natives = {target: target.native for target in targets if target.native}
    drafters = {target: [MTP] * native.has_mtp for target, native in natives.items()}
    for learned in (one for one in candidates if one.kind == "drafter" and natives):
        for target in _fitted_by(learned, natives):
            drafters[target].append(learned.stored.name)
    tokenizers = _Tokenizers()
    small = [(one, one.native) for one in candidates if one.native]
    for draft, draft_native in sorted(small, key=lambda pair: (pair[1].step_weights, pair[0].stored.bytes)):
        for target, native in natives.items():
            if _may_serve(draft_native, native) and tokenizers.match(target.stored.path, draft.stored.path):
                drafters[target].append(draft.stored.name)
    return drafters


def _may_serve(draft: Native, target: Native) -> bool:
    is_small = draft.step_weights * SMALLER_BY <= target.step_weights
    return is_small and abs(draft.config.vocab_size - target.config.vocab_size) <= _PADDING


def _fitted_by(learned: Entry, targets: dict[Entry, Native]) -> list[Entry]:
    """By the checks of loading. They cannot tell the model that it was trained on from another of the same shape."""
    fitted = []
    with suppress(SoonerError, OSError), open_checkpoint(learned.stored.path) as checkpoint:
        for target, native in targets.items():
            with suppress(SoonerError):
                config = LearnedConfig.read(checkpoint, native.config, None, None)
                LearnedLayout(config, checkpoint, native.config, "auto")
                fitted.append(target)
    return fitted


class _Tokenizers:
    """Most of a family's models have the very same vocabulary, so each is kept and compared once."""

    def __init__(self) -> None:
        self._digests: dict[Path, bytes | None] = {}
        self._vocabularies: dict[bytes, Vocabulary] = {}
        self._verdicts: dict[tuple[bytes, bytes], bool] = {}

    def match(self, target: Path, draft: Path) -> bool:
        ours, theirs = self._digest(target), self._digest(draft)
        if not ours or not theirs:
            return False
        if (ours, theirs) not in self._verdicts:
            self._verdicts[ours, theirs] = not self._vocabularies[ours].explain_mismatch(self._vocabularies[theirs])
        return self._verdicts[ours, theirs]

    def _digest(self, path: Path) -> bytes | None:
        if path not in self._digests:
            self._digests[path] = None
            with suppress(SoonerError):
                vocabulary = StoredTokenizer(path).vocabulary if path.is_file() else read_vocabulary(path)
                digest = hashlib.sha256(json.dumps([vocabulary.pieces, sorted(vocabulary.added)]).encode()).digest()
                self._digests[path] = digest
                self._vocabularies.setdefault(digest, vocabulary)
        return self._digests[path]
