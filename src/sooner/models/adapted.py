"""A model's layout with a LoRA adapter, and what else that brings: tokens, a chat template, sampling defaults."""

from collections.abc import Callable, Collection
from contextlib import ExitStack
from dataclasses import replace

from sooner.backends.base import Backend
from sooner.errors import ModelError, OptionError
from sooner.finding.folder import read_json, read_optional_json
from sooner.finding.hub import GENERATION_CONFIG
from sooner.layers.builder import Shard
from sooner.layers.rope import UnsupportedSettingError
from sooner.models.architecture import Architecture
from sooner.models.generation import GenerationDefaults
from sooner.models.layout import DecoderLayout
from sooner.models.transformer import EMBEDDING, HEAD
from sooner.text.chat_template import ChatTemplate
from sooner.text.tokenizer import Tokenizer
from sooner.weights.lora.adapter import Adapter
from sooner.weights.lora.checkpoint import AdaptedCheckpoint
from sooner.weights.lora.config import unsupported
from sooner.weights.lora.contents import Contents
from sooner.weights.lora.loader import AdaptedLoader
from sooner.weights.lora.placing import Placing
from sooner.weights.wanted import Supplier


class AdaptedLayout(DecoderLayout):
    """Checks that each of the adapter's tensors has its place."""

    def __init__(self, base: DecoderLayout, contents: Contents) -> None:
        self._base, self._contents, is_tied = base, contents, base.config.flag("tie_word_embeddings")
        checkpoint = AdaptedCheckpoint(base.reader, contents, is_tied=is_tied)
        architecture = replace(_resized(base.architecture, contents), renames={})
        super().__init__(architecture, checkpoint, base.weights, base.shard, base.kv_cache_dtype)
        ignored = tuple(self._outline.builder.ignored)
        for name, key in contents.replaced.items():
            if name not in self._shapes and not name.startswith((*ignored, *[f"{HEAD}.weight"] * is_tied)):
                raise contents.adapter.misfit(f"has the tensor {key}, which this model has no place for")
        self._placing = Placing(contents, self.reader, is_tied=is_tied)
        for wanted, size in self._placing.place(self._sizes, ignored).items():
            self._sizes[wanted] += size

    def loader(self, backend: Backend, on_loaded: Callable[[int], object]) -> Supplier:
        return AdaptedLoader(self.reader, backend, self._placing, lambda wanted: on_loaded(self._sizes[wanted]))

    def for_rank(self, shard: Shard) -> DecoderLayout:
        return AdaptedLayout(self._base.for_rank(shard), self._contents)

    def refuse_unused(self) -> None:
        self._base.refuse_unused()


def adapt_layout(base: DecoderLayout, adapter: Adapter | None, stack: ExitStack) -> DecoderLayout:
    """The adapter's file stays open as long as `stack`."""
    if adapter is None:
        return base
    return AdaptedLayout(base, Contents(adapter, stack.enter_context(adapter.open()), base.architecture.renames))


def adapt_architecture(base: Architecture, adapter: Adapter) -> Architecture:
    with adapter.open() as files:
        return _resized(base, Contents(adapter, files, base.renames))


def adapt_tokenizer(base: Callable[[], Tokenizer], adapter: Adapter) -> Tokenizer:
    """What was saved with the adapter comes first."""
    folder = adapter.folder
    if (folder / "tokenizer.json").exists():
        own = Tokenizer.from_folder(folder)
        if own.has_chat_template:
            return own
        other = base()
        is_alike = (own.vocab_size, own.eos_token_id) == (other.vocab_size, other.eos_token_id)
        return other if is_alike and not own.explain_mismatch(other) else own
    tokenizer, config = base(), read_optional_json(folder / "tokenizer_config.json")
    added = config.get("added_tokens_decoder")
    is_larger = isinstance(added, dict) and any(key.isdecimal() and int(key) >= tokenizer.vocab_size for key in added)
    if is_larger or isinstance(config.get("chat_template"), list) or (folder / "additional_chat_templates").exists():
        raise ModelError(
            f"the adapter {adapter.name} has tokens or templates of its own, but no tokenizer.json; "
            "write one with transformers' AutoTokenizer and save_pretrained"
        )
    template = ChatTemplate.from_folder(folder, config, {})
    return tokenizer.with_template(template.source) if template else tokenizer


def adapt_defaults(base: GenerationDefaults, adapter: Adapter, ignored: Collection[str]) -> GenerationDefaults:
    if not (path := adapter.folder / GENERATION_CONFIG).exists():
        return base
    own = GenerationDefaults.from_settings({}, read_json(path), adapter.name, ignored)
    return replace(own, rules=replace(own.rules, eos_token_ids=own.rules.eos_token_ids | base.rules.eos_token_ids))


def _resized(base: Architecture, contents: Contents) -> Architecture:
    """An adapter that adds tokens brings the whole embedding."""
    key = contents.replaced.get(f"{EMBEDDING}.weight")
    if key is None or (rows := contents.files.shape(key)[:1]) in ((), (base.config.vocab_size,)):
        return base
    resized = base.with_settings(vocab_size=rows[0])
    try:
        resized.outline()
    except (UnsupportedSettingError, OptionError):
        raise unsupported(contents.adapter.folder, f"gives this model {rows[0]} tokens") from None
    return resized
