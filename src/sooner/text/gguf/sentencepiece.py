"""Tokenizers in SentencePiece's style: BPE on characters, with "▁" for a space and bytes for whatever has no token."""

import tokenizers
from tokenizers import decoders, pre_tokenizers

from sooner.text.gguf.merges import make_bpe, merges_from_scores, stored_merges
from sooner.text.gguf.stored import SPACE, StoredTokenizer


def build_sentencepiece(stored: StoredTokenizer) -> tokenizers.Tokenizer:
    is_gemma4 = stored.model == "gemma4"
    merges = stored_merges(stored) if is_gemma4 else merges_from_scores(stored)
    unknown = {"unk_token": stored.pieces[stored.named["unk_token"]]} if "unk_token" in stored.named else {}
    backend = make_bpe(stored, merges, byte_fallback=True, fuse_unk=True, **unknown)
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    is_gemma = is_gemma4 or stored.architecture.startswith("gemma")  # Ollama's files do not say that it has none.
    has_prefix = stored.setting("add_space_prefix", not is_gemma)
    scheme = stored.setting("metaspace.prepend_scheme", "") if has_prefix else "never"
    if scheme not in ("", "never", "first", "always"):
        raise stored.unsupported(f"the prepend_scheme {scheme!r:.40}, which is not supported")
    if scheme:
        backend.pre_tokenizer = _metaspace(SPACE, scheme)
    else:
        # A text begins with a space more, as in SentencePiece. So does what follows a special token, unless it has
        # one: templates that write that space (Mistral's) and those that count on it (Llama 2's) both get one.
        keep_spaces, begin = _metaspace(SPACE, "never"), _metaspace(" ", "first")
        backend.pre_tokenizer = pre_tokenizers.Sequence([keep_spaces, begin, _metaspace(SPACE, "always")])
    backend.decoder = decoders.Sequence(steps if scheme == "never" else [*steps, decoders.Strip(" ", left=1)])
    return backend


def _metaspace(space: str, scheme: str) -> pre_tokenizers.Metaspace:
    return pre_tokenizers.Metaspace(space, prepend_scheme=scheme, split=False)
