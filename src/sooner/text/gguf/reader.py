"""Builds from a GGUF file the tokenizer that it was converted from."""

from pathlib import Path

import tokenizers
from tokenizers import normalizers, processors

from sooner.text.gguf.byte_level import build_byte_level, find_rules
from sooner.text.gguf.sentencepiece import build_sentencepiece
from sooner.text.gguf.stored import StoredTokenizer

_UNSUPPORTED_SWITCHES = ("normalizer.lowercase", "normalizer.strip_accents", "remove_extra_whitespaces")
_PHI_KEEPS_SPACE_AFTER = ("<unk>", "<s>", "<|endoftext|>")


def read_gguf_tokenizer(path: Path) -> tuple[tokenizers.Tokenizer, dict[str, str], dict[str, str]]:
    """The tokenizer, its chat templates by name, and the tokens with a name such as `bos_token`."""
    stored = StoredTokenizer(path)
    check_supported(stored)
    if stored.model == "gpt2":
        rules = find_rules(stored)
        backend, adds_bos, composes = build_byte_level(stored, rules), rules.adds_bos, rules.composes
    else:
        backend, adds_bos, composes = build_sentencepiece(stored), True, False
    if stored.setting("normalizer.nfc", composes):
        backend.normalizer = normalizers.NFC()
    backend.add_tokens([_added_token(stored, token) for token in stored.added])
    # Gemma 4 needs its BOS, which the first conversions left out.
    adds_bos = stored.model == "gemma4" or stored.setting("add_bos_token", adds_bos)
    ends = {"bos_token": adds_bos, "$A": True, "eos_token": stored.setting("add_eos_token", False)}
    frame = [name for name, is_added in ends.items() if is_added and name in ("$A", *stored.named)]
    tokens = [{"id": name, "ids": [token], "tokens": [stored.pieces[token]]} for name, token in stored.named.items()]
    backend.post_processor = processors.TemplateProcessing(single=frame, special_tokens=tokens)
    return backend, stored.templates, {name: stored.pieces[token] for name, token in stored.named.items()}


def check_supported(stored: StoredTokenizer) -> None:
    """Quick, as it builds nothing."""
    if stored.model in ("none", "no_vocab"):
        raise stored.unsupported("no tokenizer")
    if stored.model not in ("gpt2", "llama", "gemma4"):
        raise stored.unsupported(f"a tokenizer of the kind {stored.model!r:.40}, which is not supported")
    if stored.model == "gpt2":
        find_rules(stored)
    switches = [name for name in _UNSUPPORTED_SWITCHES if stored.setting(name, False)]
    if refused := switches + ["precompiled_charsmap"] * stored.has("precompiled_charsmap"):
        raise stored.unsupported(f"a tokenizer with {refused[0]}, which is not supported")


def _added_token(stored: StoredTokenizer, token: int) -> tokenizers.AddedToken:
    """Phi's markers swallow the spaces beside them, which the format cannot say. Phi is also stored as a Llama."""
    piece = stored.pieces[token]
    is_phi4 = "<|im_sep|>" in stored.ids and "<|dummy_0|>" in stored.ids
    is_phi = is_phi4 or stored.architecture == "phi3" or "<|placeholder1|>" in stored.ids
    strips = is_phi and piece not in _PHI_KEEPS_SPACE_AFTER
    return tokenizers.AddedToken(
        piece, special=stored.added[token], normalized=False, lstrip=strips and is_phi4, rstrip=strips
    )
