"""Reads the options and the models' small files, and refuses what cannot work before any weights are fetched."""

from dataclasses import dataclass, replace
from typing import Any

from sooner.backends.variants import choose_variant
from sooner.errors import OptionError
from sooner.loading.budget import check_context
from sooner.models.sources import Source, check_tokenizers, inspect_model
from sooner.options import ALL_SETTINGS, Options
from sooner.speculation.draft_choices import DraftChoices, ModelChoice, read_draft_option
from sooner.speculation.learned_setup import is_learned
from sooner.speculation.setup import check_shape, read_verifier_option
from sooner.text.chat_template import read_template_option
from sooner.text.tokenizer import Tokenizer
from sooner.verifiers import Verifier


@dataclass(frozen=True)
class Parts:
    """What an engine is to be built from."""

    target: Source
    tokenizer: Tokenizer
    verifier: Verifier
    choices: DraftChoices
    learned: list[ModelChoice]
    small: list[ModelChoice]
    """The draft models, which are language models of their own."""
    sources: list[Source]
    """The target's, then the draft models'."""


def inspect_parts(model: Any, options: Options) -> Parts:
    verifier = read_verifier_option(options.verifier)
    choices = read_draft_option(options.draft, takes_samples=verifier.takes_samples)
    choose_variant()  # A wrong SOONER_KERNELS need not wait for a download.
    template = None if options.chat_template is None else read_template_option(options.chat_template)
    learned = [choice for choice in choices.models if is_learned(choice, options.progress)]
    target = inspect_model(model, options.weights, options, options.tokenizer)
    if options.kv_cache_dtype == "int8" and target.architecture is None:
        raise OptionError(f"kv_cache_dtype=int8 needs the native decoder, which does not run {target.name}; drop it")
    tokenizer = target.tokenizer if template is None else target.tokenizer.with_template(template)
    if target.architecture:
        check_context(target.architecture.config.max_positions, options)
    # Without a tokenizer for the target, there is none to compare a draft model's with.
    fallback = None if tokenizer.vocab_size else tokenizer
    small = [choice for choice in choices.models if choice not in learned]
    draft_options = replace(options, ignore_settings=ALL_SETTINGS, lora="none")  # Only the target shapes the text.
    drafts = [inspect_model(choice.model, choice.weights, draft_options, fallback) for choice in small]
    for draft in drafts:
        check_tokenizers(target, draft)
    for choice in filter(None, [*choices.models, choices.mtp]):
        check_shape(choice, verifier)
    return Parts(target, tokenizer, verifier, choices, learned, small, [target, *drafts])
