"""Prompts that ask a code model for what belongs between two texts."""

import itertools
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from sooner.errors import RequestError
from sooner.text.markers import Markers
from sooner.text.tokenizer import Tokenizer


class _Spelling(NamedTuple):
    prefix: str
    suffix: str
    middle: str | None
    """Without one, the suffix goes first and the model continues the prefix."""


_SPELLINGS = (
    _Spelling("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, CodeGemma, Granite 4
    _Spelling("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite 3
    _Spelling("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),  # SantaCoder
    _Spelling("▁<PRE>", "▁<SUF>", "▁<MID>"),  # Code Llama
    _Spelling("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),  # DeepSeek
    _Spelling("[PREFIX]", "[SUFFIX]", None),  # Codestral
)
_REPOSITORY = ("<|repo_name|>", "<repo_name>")
_FILE = ("<|file_sep|>", "<file_sep>", "<|file_separator|>")
_ENDINGS = ("<|fim_pad|>", "<fim_pad>", "<fim-pad>", "▁<EOT>", "<|EOT|>", "[MIDDLE]", "<|endoftext|>", "<filename>")
_SURROGATE = re.compile("[\ud800-\udfff]")
_LEAD = "\N{WHITE SMILING FACE}"
"""It merges with nothing that follows."""


@dataclass(frozen=True)
class Gap:
    prefix: str
    suffix: str
    files: Sequence[tuple[str, str]] = ()
    """The names and texts of others, the most useful last."""


class Infiller:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, added = tokenizer, tokenizer.added_ids
        # Code Llama's are ordinary pieces of its vocabulary.
        names = itertools.chain(*_SPELLINGS, _REPOSITORY, _FILE, _ENDINGS)
        ids = {name: token for name in names if name and (token := tokenizer.token_id(name)) is not None}
        spelling = next((one for one in _SPELLINGS if all(name in ids for name in one if name)), None)
        if spelling is None:
            raise RequestError(
                "this model has no fill-in-the-middle tokens, so it cannot take a suffix; "
                "serve a code model such as Qwen2.5-Coder"
            )
        self._prefix, self._suffix, self._middle = ([ids[name]] if name else [] for name in spelling)
        self._repository, self._file = (
            [ids[name] for name in names if name in ids][:1] for names in (_REPOSITORY, _FILE)
        )
        self.ending_ids = list(ids.values())
        # Qwen's and DeepSeek's control tokens are not all marked special.
        control = [name for name, token in added.items() if tokenizer.is_special(token) or name.startswith("<|")]
        fold = partial(unicodedata.normalize, "NFKC")
        self._markers = Markers([*ids, *control], list(added), "", tokenizer.format, fold)
        framed, letter = tokenizer.encode("a"), tokenizer.encode("a", add_special_tokens=False)
        self._start = framed[: framed.index(letter[0])]
        self._adds_space = tokenizer.token_bytes(letter[0]).startswith(b" ")

    def prompt(self, gap: Gap, most_tokens: int, most_characters: int) -> tuple[list[int], bool]:
        """The limits are met by leaving out the first of the other files. It also says whether any were."""
        prefix, suffix = self._prefix + self._encode(gap.prefix), self._suffix + self._encode_within(gap.suffix)
        own = prefix + suffix + self._middle if self._middle else suffix + prefix
        if not gap.files:
            return self._start + own, False
        # Editors name neither the project nor the file at hand.
        head = self._repository and self._repository + self._encode_within("project\n")
        foot = self._file and self._file + self._encode_within("current\n")
        room, files = most_tokens - len(self._start + head + foot + own), list[list[int]]()
        for name, text in reversed(gap.files):
            if (most_characters := most_characters - len(name) - len(text)) < 0:
                break
            tokens = self._file + self._encode_within(f"{name}\n{text}" if self._file else f"{text}\n\n")
            if (room := room - len(tokens)) < 0:
                break
            files.append(tokens)
        others = head + [token for file in reversed(files) for token in file] + foot if files else []
        return self._start + others + own, len(files) < len(gap.files)

    def _encode(self, text: str) -> list[int]:
        """Where it spells a control token, that stays text."""
        _, masked, substitutes = self._markers.mask_chat([], {"text": _SURROGATE.sub("\ufffd", text)})
        tokens: list[int] = []
        for token in self._tokenizer.encode(substitutes.attach(masked["text"]), add_special_tokens=False):
            if token in self.ending_ids:  # Merges can reach an ordinary piece.
                letters = self._tokenizer.token_bytes(token).decode()
                tokens += itertools.chain.from_iterable(map(self._encode_within, letters))
            else:
                tokens.append(token)
        return tokens

    def _encode_within(self, text: str) -> list[int]:
        """Without the space that SentencePiece puts before a text."""
        return self._encode(_LEAD + text)[len(self._encode(_LEAD)) :] if self._adds_space else self._encode(text)
