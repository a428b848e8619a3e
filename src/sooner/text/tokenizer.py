"""Text to token ids and back, from a model's tokenizer.json or its GGUF file."""

import copy
import hashlib
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import tokenizers

from sooner.errors import ModelError, RequestError
from sooner.text.chat_template import ChatTemplate, Opening
from sooner.text.formats.chat_format import detect_format
from sooner.text.formats.marks import Marks
from sooner.text.formats.outline import Outline
from sooner.text.gguf.reader import read_gguf_tokenizer
from sooner.text.history.fitter import Fitter
from sooner.text.markers import Markers
from sooner.text.masked_encoder import MaskedEncoder
from sooner.text.substitutes import MaskedText
from sooner.text.tokenizer_files import read_tokenizer
from sooner.text.vocabulary import Vocabulary

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_FOLDABLE = "\N{FULLWIDTH LESS-THAN SIGN}A\x01é"
"""A normaliser that leaves these alone makes no marker out of other text."""

# Byte-level vocabularies spell a visible Latin-1 byte as itself, and the others as the characters from U+0100 on.
_VISIBLE_BYTES = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF_LETTER = {chr(byte): byte for byte in _VISIBLE_BYTES} | {
    chr(0x100 + rank): byte for rank, byte in enumerate(sorted(set(range(256)) - set(_VISIBLE_BYTES)))
}


class ChatPrompt(list[int]):
    """The tokens of a prompt that a chat template wrote."""

    def __init__(self, tokens: Iterable[int], outline: Outline) -> None:
        super().__init__(tokens)
        self.outline = outline


class Tokenizer:
    """A model's vocabulary and chat template. Threads may share one."""

    def __init__(
        self, backend: tokenizers.Tokenizer, template: ChatTemplate | None, special_tokens: Mapping[str, str]
    ) -> None:
        eos_token = special_tokens.get("eos_token")
        self._special_tokens = special_tokens
        self._backend = backend
        self._template = template
        self._opening = Opening()
        self._decoder = backend.decoder
        self._added = backend.get_added_tokens_decoder()
        self._special_ids = frozenset(token for token, added in self._added.items() if added.special)
        self.added_ids = {added.content: token for token, added in self._added.items()}
        self._choose_format()
        self._bytes: dict[int, bytes] = {}
        self._is_byte_level = self._decoder is not None and self._decoder.decode(["Ã©"]) == "é"
        self._has_byte_tokens = self._decoder is not None and self._decoder.decode(["<0x41>"]) == "A"
        self.eos_token_id: int | None = None if eos_token is None else backend.token_to_id(eos_token)
        self.vocab_size: int = max(backend.get_vocab_size(), max(self._added, default=-1) + 1)
        """Counts added tokens. A model's matrices are often padded beyond it."""

    @classmethod
    def from_folder(cls, folder: Path) -> Self:
        """Or from a GGUF file."""
        if folder.is_file():
            backend, templates, special_tokens = read_gguf_tokenizer(folder)
            return cls(backend, ChatTemplate(templates, special_tokens) if templates else None, special_tokens)
        backend, config, special_tokens = read_tokenizer(folder)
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
        template = ChatTemplate({"default": source}, self._special_tokens)
        return type(self)(self._backend, template, self._special_tokens).with_opening(self._opening)

    def with_opening(self, opening: Opening) -> Self:
        changed = copy.copy(self)
        changed._opening = opening
        return changed

    def with_parsers(self, tool_parser: str, reasoning_parser: str) -> Self:
        """By vLLM's names, for a model whose template does not show its format."""
        changed = copy.copy(self)
        for made_for_format in ("_markers", "_fitter"):
            vars(changed).pop(made_for_format, None)
        changed._choose_format(tool_parser, reasoning_parser)
        return changed

    def _choose_format(self, tool_parser: str = "auto", reasoning_parser: str = "auto") -> None:
        source = self._template.source if self._template else ""
        self.format = detect_format(source, self.added_ids, tool_parser, reasoning_parser)
        self.marks = Marks({one: self.added_ids[one] for one in self.format.markers if one in self.added_ids})

    def template_mentions(self, text: str) -> bool:
        return self._template is not None and text in self._template.source

    def to_json(self) -> str:
        return str(self._backend.to_str())

    @property
    def has_chat_template(self) -> bool:
        return self._template is not None

    def encode(self, text: str | MaskedText, *, add_special_tokens: bool = True) -> list[int]:
        """A string is taken as given, control tokens included. One that begins with BOS gets no second."""
        masked = MaskedText(text) if isinstance(text, str) else text
        if not self.vocab_size:
            raise RequestError("this model has no tokenizer; pass one as `tokenizer`, or give token ids")
        try:
            masked.text.encode()
        except UnicodeEncodeError as error:
            raise RequestError(
                f"the text has a lone surrogate ({masked.text[error.start]!a}) at position {error.start}; "
                "send valid Unicode"
            ) from None
        if masked.originals:
            ids = self._masked_encoder.encode(masked)
        else:  # Unlike `encode`, this lets other threads run and tracks no offsets.
            ids = self._backend.encode_batch_fast([masked.text], add_special_tokens=False)[0].ids
        if add_special_tokens:
            before, after = self._frame
            ids = ids + after if ids[: len(before)] == before else before + ids + after
        if masked.opens_answer is None:
            return ids
        return ChatPrompt(ids, Outline.after(masked.text, self.format, self.marks, opens_answer=masked.opens_answer))

    def encode_chat(self, messages: Sequence[Mapping[str, Any]], /, **template_kwargs: Any) -> list[int]:
        """Control tokens come only from the template: where a message spells one, that stays text.

        The list is a plain one, which the caller may add to.
        """
        return list(self.outlined_chat(messages, template_kwargs))

    def outlined_chat(self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]) -> list[int]:
        """The same as a `ChatPrompt`, whose reply is steered and read as a chat's."""
        return self.encode(self.chat_prompt(messages, variables), add_special_tokens=False)

    def encode_answer(self, text: str) -> list[int]:
        """What a model wrote. As in its history, special tokens stay text and its own tags do not."""
        return self.encode(self._markers.mask_answer(text), add_special_tokens=False)

    def chat_prompt(
        self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any], *, spell_tools: bool = False
    ) -> MaskedText:
        """For `encode`: the prompt for the assistant's next turn, unless the template's `variables` say otherwise.

        The messages are fitted to the template where they have to be.
        With `spell_tools`, tools, calls and results are written into the messages.
        """
        if self._template is None:
            raise RequestError(
                "this model has no chat template; send a plain prompt, or use its instruction-tuned version"
            )
        messages = self._opening.before(self._template.check(messages))
        prompt = self._fitter.prompt(messages, variables, spell_tools=spell_tools)
        opens_answer = variables.get("add_generation_prompt", True) and not variables.get("continue_final_message")
        return replace(prompt, opens_answer=bool(opens_answer))

    def render_chat(self, messages: Sequence[Mapping[str, Any]], /, **template_kwargs: Any) -> str:
        prompt = self.chat_prompt(messages, template_kwargs)
        return prompt.text.translate(str.maketrans(dict(prompt.originals)))

    @cached_property
    def _frame(self) -> tuple[list[int], list[int]]:
        """The tokens that the tokenizer puts before and after a text."""
        sample = tokenizers.Encoding()
        sample.pad(1, pad_id=self.vocab_size)
        ids = self._backend.post_process(sample).ids
        place = ids.index(self.vocab_size)
        return ids[:place], ids[place + 1 :]

    @cached_property
    def _markers(self) -> Markers:
        special = [*self._special_tokens.values(), *(self._added[token].content for token in self._special_ids)]
        normalizer = self._backend.normalizer
        folds = normalizer is not None and not normalizer.normalize_str(_FOLDABLE).endswith(_FOLDABLE)
        source = self._template.source if self._template else ""
        return Markers(special, self.added_ids, source, self.format, normalizer.normalize_str if folds else None)

    @cached_property
    def _fitter(self) -> Fitter:
        assert self._template
        return Fitter(self._template, self.format, self._markers)

    @cached_property
    def _masked_encoder(self) -> MaskedEncoder:
        return MaskedEncoder(self._backend)

    def decode(self, ids: Iterable[int], *, skip_special_tokens: bool = True) -> str:
        known = [token for token in ids if 0 <= token < self.vocab_size]
        return str(self._backend.decode(known, skip_special_tokens=skip_special_tokens))

    def token_id(self, piece: str) -> int | None:
        token: int | None = self._backend.token_to_id(piece)
        return token

    def is_special(self, token: int) -> bool:
        return token in self._special_ids

    def token_bytes(self, token: int) -> bytes:
        """The UTF-8 that a token adds after other text: perhaps part of a character, and nothing for an unknown id."""
        known = self._bytes.get(token)
        if known is None:
            if not 0 <= token < self.vocab_size:
                return b""
            known = self._bytes[token] = self._bytes_of_piece(self._backend.id_to_token(token) or "")
        return known

    def _bytes_of_piece(self, piece: str) -> bytes:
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
        return hashlib.sha256(json.dumps(self.vocabulary.pieces).encode()).hexdigest()

    def explain_mismatch(self, other: "Tokenizer") -> str | None:
        """Why a draft model with the tokenizer `other` cannot serve this one's model; None if it can."""
        return self.vocabulary.explain_mismatch(other.vocabulary)

    @property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary([self._backend.id_to_token(token) for token in range(self.vocab_size)], self._added)
