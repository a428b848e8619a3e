"""Which of the models on this machine can draft for which."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

from sooner.errors import SoonerError
from sooner.loading.catalogue import Entry, Native, Size
from sooner.models.architecture import Architecture
from sooner.models.assistant import AssistantLayout, is_assistant
from sooner.models.learned.checkpoints import open_checkpoint
from sooner.models.learned.config import LearnedConfig
from sooner.models.learned.layout import LearnedLayout
from sooner.speculation.draft_choices import MTP
from sooner.text.gguf.stored import StoredTokenizer
from sooner.text.tokenizer_files import read_vocabulary
from sooner.text.vocabulary import Vocabulary
from sooner.weights.checkpoint import Checkpoint

SMALLER_BY = 4
"""A draft model reads at most this fraction of its target's weights for a token."""
PADDING = 2048
"""Vocabularies whose matrices differ by more rows are not compared."""
_LEAST_BODY = 0.1
"""Of its head's size. Random models for tests have a real tokenizer, and next to no layers."""


def find_drafters(targets: Iterable[Entry], candidates: Sequence[Entry]) -> dict[Entry, list[str]]:
    """For each target, values of `draft`: its own head, learned drafters, then small models from the smallest."""
    natives = {target: target.native for target in targets if target.native}
    drafters = {target: [MTP] * native.has_mtp for target, native in natives.items()}
    for learned in (one for one in candidates if one.kind == "drafter" and natives):
        for target in _fitted_by(learned, natives):
            drafters[target].append(learned.stored.name)
    small = {one: one.native for one in candidates if one.native}
    paths = {native.vocabulary_digest: one.stored.path for one, native in (small | natives).items()}
    read = cache(lambda digest: stored_vocabulary(paths[digest]))

    @cache
    def match(ours: bytes, theirs: bytes) -> bool:
        if ours == theirs:
            return True
        target, draft = read(ours), read(theirs)
        return target is not None and draft is not None and target.explain_mismatch(draft) is None

    for draft, own in sorted(small.items(), key=lambda pair: (pair[1].size.step, pair[0].stored.bytes)):
        for target, native in natives.items():
            if may_serve(own.size, native.size) and match(native.vocabulary_digest, own.vocabulary_digest):
                drafters[target].append(draft.stored.name)
    return drafters


def may_serve(draft: Size, target: Size) -> bool:
    """Whether a model's size suits it to draft for another. Their tokenizers are still to be compared."""
    is_small = draft.step * SMALLER_BY <= target.step and draft.total * SMALLER_BY <= target.total
    is_toy = draft.step < (1 + _LEAST_BODY) * draft.head
    return is_small and not is_toy and abs(draft.vocab_size - target.vocab_size) <= PADDING


def _fitted_by(learned: Entry, targets: dict[Entry, Native]) -> list[Entry]:
    """By the checks of loading. They cannot tell the model that it was trained on from another of the same shape."""
    fitted = []
    with suppress(SoonerError, OSError), open_checkpoint(learned.stored.path) as checkpoint:
        for target, native in targets.items():
            with suppress(SoonerError):
                lay_out_head(checkpoint, native.architecture, "auto")
                fitted.append(target)
    return fitted


def lay_out_head(checkpoint: Checkpoint, target: Architecture, weights: str) -> LearnedLayout | AssistantLayout:
    if is_assistant(checkpoint.folder):
        return AssistantLayout(checkpoint, target, weights)
    return LearnedLayout(LearnedConfig.read(checkpoint, target.config, None, None), checkpoint, target.config, weights)


def stored_vocabulary(path: Path) -> Vocabulary | None:
    with suppress(SoonerError):
        if path.is_file():
            return StoredTokenizer(path).vocabulary
        if (path / "tokenizer.json").is_file():
            return read_vocabulary(path)
    return None
