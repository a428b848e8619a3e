"""Text to token ids and back, from a model's tokenizer.json."""

import hashlib
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import tokenizers
from tokenizers import decoders, pre_tokenizers

from sooner.errors import ModelError, RequestError, one_line
from sooner.models.folder import explain_damage, read_optional_json
from sooner.text.chat_template import ChatTemplate, Renderer

_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")

# Byte-level vocabularies spell a visible Latin-1 byte as itself, and the others as the characters from U+0100 on.
_VISIBLE_BYTES = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF_LETTER = {chr(byte): byte for byte in _VISIBLE_BYTES} | {
    chr(0x100 + rank): byte for rank, byte in enumerate(sorted(set(range(256)) - set(_VISIBLE_BYTES)))
}


class Tokenizer:
    """A model's vocabulary and chat template. Threads may share one."""

    def __init__(
        self, backend: tokenizers.Tokenizer, template: ChatTemplate | None, special_tokens: Mapping[str, str]
    ) -> None:
        eos_token = special_tokens.get("eos_token")
        self._special_tokens = special_tokens
        self._backend = backend
        self._template = template
        self._decoder = backend.decoder
        self._added = backend.get_added_tokens_decoder()
        self._special_ids = frozenset(token for token, added in self._added.items() if added.special)
        self._bytes: dict[int, bytes] = {}
        self._is_byte_level = self._decoder is not None and self._decoder.decode(["Ã©"]) == "é"
        self._has_byte_tokens = self._decoder is not None and self._decoder.decode(["<0x41>"]) == "A"
        self.eos_token_id: int | None = None if eos_token is None else backend.token_to_id(eos_token)
        self.vocab_size: int = max(backend.get_vocab_size(), max(self._added, default=-1) + 1)
        """Counts added tokens. A model's matrices are often padded beyond it."""

    @classmethod
    def from_folder(cls, folder: Path) -> Self:
        backend = _read_backend(folder / "tokenizer.json")
        config = read_optional_json(folder / "tokenizer_config.json")
        legacy = read_optional_json(folder / "special_tokens_map.json")
        # As in transformers, the older file has the last word unless the newer one lists the added tokens.
        config = legacy | config if "added_tokens_decoder" in config else config | legacy
        _apply_llama_spacing(backend, config, folder)
        try:
            special_tokens = _register_tokens(backend, config)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise ModelError(
                f"{folder} lists malformed special tokens ({one_line(error)}); download it again"
            ) from None
        backend.encode_special_tokens = bool(config.get("split_special_tokens"))
        return cls(backend, ChatTemplate.from_folder(folder, config, special_tokens), special_tokens)

    @classmethod
    def from_transformers(cls, tokenizer: Any) -> Self:
        backend = getattr(tokenizer, "backend_tokenizer", None)
        if not isinstance(backend, tokenizers.Tokenizer):
            raise ModelError(f"a {type(tokenizer).__name__} is no fast tokenizer; load one with AutoTokenizer")
        backend = tokenizers.Tokenizer.from_str(backend.to_str())
        backend.no_padding()
        backend.no_truncation()
        special = {name: token for name, token in tokenizer.special_tokens_map.items() if isinstance(token, str)}
        sources = tokenizer.chat_template
        template = ChatTemplate({"default": sources} if isinstance(sources, str) else sources, special)
        return cls(backend, template if sources else None, special)

    @classmethod
    def blank(cls) -> Self:
        """For a model that is given and gives only token ids."""
        return cls(tokenizers.Tokenizer(tokenizers.models.WordLevel({}, unk_token="?")), None, {})

    def with_template(self, source: str) -> Self:
        return type(self)(self._backend, ChatTemplate({"default": source}, self._special_tokens), self._special_tokens)

    def with_renderer(self, renderer: Renderer) -> Self:
        return type(self)(self._backend, self._template and self._template.rendered_by(renderer), self._special_tokens)

    def template_mentions(self, text: str) -> bool:
        return self._template is not None and self._template.mentions(text)

    def to_json(self) -> str:
        return str(self._backend.to_str())

    @property
    def added_tokens(self) -> list[str]:
        return [added.content for added in self._added.values()]

    @property
    def has_chat_template(self) -> bool:
        return self._template is not None

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        if not self.vocab_size:
            raise RequestError("this model has no tokenizer; pass one as `tokenizer`, or give token ids")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RequestError(
                f"the text has a lone surrogate ({text[error.start]!a}) at position {error.start}; send valid Unicode"
            ) from None
        # Unlike `encode`, this lets other threads run and tracks no offsets.
        [encoding] = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(encoding.ids)

    def encode_chat(self, messages: Sequence[Mapping[str, Any]], /, **template_kwargs: Any) -> list[int]:
        return self.encode(self.render_chat(messages, **template_kwargs), add_special_tokens=False)

    def render_chat(self, messages: Sequence[Mapping[str, Any]], /, **template_kwargs: Any) -> str:
        """The prompt for the assistant's next turn, unless `add_generation_prompt=False`."""
        if self._template is None:
            raise RequestError(
                "this model has no chat template; send a plain prompt, or use its instruction-tuned version"
            )
        return self._template.render(messages, **template_kwargs)

    def decode(self, ids: Iterable[int], *, skip_special_tokens: bool = True) -> str:
        known = [token for token in ids if 0 <= token < self.vocab_size]
        return str(self._backend.decode(known, skip_special_tokens=skip_special_tokens))

    def is_special(self, token: int) -> bool:
        return token in self._special_ids

    def token_bytes(self, token: int) -> bytes:
        """The UTF-8 that a token adds after other text: perhaps part of a character, and nothing for an unknown id."""
        known = self._bytes.get(token)
        if known is None:
            if not 0 <= token < self.vocab_size:
                return b""
            known = self._bytes[token] = self._spell(self._backend.id_to_token(token) or "")
        return known

    def _spell(self, piece: str) -> bytes:
        if self._is_byte_level and all(letter in _BYTE_OF_LETTER for letter in piece):
            return bytes(_BYTE_OF_LETTER[letter] for letter in piece)
        if self._has_byte_tokens and (byte := _BYTE_TOKEN.fullmatch(piece)):
            return bytes.fromhex(byte[1])
        # Decoders treat the first token apart, so let another go first.
        text: str = f"a {piece}" if self._decoder is None else self._decoder.decode(["a", piece])
        return text[1:].encode()

    @cached_property
    def fingerprint(self) -> str:
        """Equal for tokenizers that give every token the same id."""
        return hashlib.sha256(json.dumps(self._pieces()).encode()).hexdigest()

    def explain_mismatch(self, other: "Tokenizer") -> str | None:
        """Why a draft model with the tokenizer `other` cannot serve this one's model; None if it can."""
        ours, theirs = self._pieces(), other._pieces()
        for token, (our_piece, their_piece) in enumerate(zip(ours, theirs, strict=False)):
            if our_piece == their_piece:
                continue
            # Fine-tuning renames added tokens, which is harmless. Moving a token is not.
            moved = self._backend.token_to_id(their_piece or "") is not None
            if moved or token not in self._added or token not in other._added:
                return f"token {token} is {our_piece!r} for the model but {their_piece!r} for the draft"
        longer = self if len(ours) > len(theirs) else other
        if any(token not in longer._added for token in range(min(len(ours), len(theirs)), longer.vocab_size)):
            return f"the model has {len(ours):,} tokens but the draft has {len(theirs):,}"
        return None

    def _pieces(self) -> list[str | None]:
        return [self._backend.id_to_token(token) for token in range(self.vocab_size)]


def _read_backend(path: Path) -> tokenizers.Tokenizer:
    try:
        backend: tokenizers.Tokenizer = tokenizers.Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))
    except FileNotFoundError:
        raise ModelError(
            f"{path.parent} has no tokenizer.json; write one with transformers' AutoTokenizer and save_pretrained"
        ) from None
    except OSError as error:
        raise ModelError(f"cannot read {path} ({error.strerror}); check the file and its permissions") from None
    except Exception as error:  # The library raises nothing more specific.
        raise explain_damage(path, f"is not a valid tokenizer ({one_line(error)})") from None
    backend.no_padding()
    backend.no_truncation()
    return backend


def _register_tokens(backend: tokenizers.Tokenizer, config: Mapping[str, Any]) -> dict[str, str]:
    """Adds the tokens that only the configuration mentions, and returns those with a name such as `bos_token`."""
    listed = sorted((config.get("added_tokens_decoder") or {}).items(), key=lambda entry: int(entry[0]))
    backend.add_tokens([_added_token(stored) for _, stored in listed])
    extra = config.get("extra_special_tokens") or config.get("additional_special_tokens") or []
    named = {
        name: stored for name, stored in config.items() if name.endswith("_token") and isinstance(stored, str | dict)
    }
    if isinstance(extra, dict):
        named, extra = named | extra, []
    special_tokens = {name: _added_token(stored) for name, stored in named.items()}
    present = {added.content for added in backend.get_added_tokens_decoder().values()}
    wanted = [*special_tokens.values(), *map(_added_token, extra)]
    backend.add_special_tokens([added for added in wanted if added.content not in present])
    return {name: added.content for name, added in special_tokens.items()}


def _added_token(stored: str | Mapping[str, Any]) -> tokenizers.AddedToken:
    if isinstance(stored, str):
        return tokenizers.AddedToken(stored, special=True)
    return tokenizers.AddedToken(stored["content"], **{flag: stored[flag] for flag in _TOKEN_FLAGS if flag in stored})


def _apply_llama_spacing(backend: tokenizers.Tokenizer, config: Mapping[str, Any], folder: Path) -> None:
    """Llama 2's tokenizer.json puts a space after every special token; transformers obeys `legacy` instead."""
    is_llama = config.get("tokenizer_class") in ("LlamaTokenizer", "LlamaTokenizerFast")
    if not is_llama or not getattr(backend.model, "byte_fallback", False):
        return
    if read_optional_json(folder / "config.json").get("model_type") == "mistral":  # There it trusts the file.
        return
    scheme = "never" if config.get("add_prefix_space") is False else "always" if config.get("legacy") else "first"
    backend.normalizer = None
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence(steps if scheme == "never" else [*steps, decoders.Strip(" ", left=1)])
