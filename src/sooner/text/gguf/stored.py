"""A GGUF file's tokens and tokenizer settings, checked, and with the converter's changes undone."""

import re
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from sooner.errors import ModelError
from sooner.finding.lookup import model_name
from sooner.text.vocabulary import Vocabulary
from sooner.weights.gguf.header import read_header

T = TypeVar("T")

SPACE = "▁"
_UNKNOWN, _CONTROL, _USER_DEFINED = 2, 3, 4
_NAMED = {
    "bos_token": "bos_token_id",
    "eos_token": "eos_token_id",
    "unk_token": "unknown_token_id",
    "pad_token": "padding_token_id",
    "sep_token": "seperator_token_id",  # So the format spells it.
    "mask_token": "mask_token_id",
}
_PADDING = re.compile(r"\[PAD\d+\]|<dummy\d+>")
_TAG = re.compile(r"[<\[].+[>\]]")
_PIPED_TAG = re.compile(r"<\|[^\s<>]+>|<[^\s<>]+\|>")
_GEMMA4_PRE_TOKENIZERS = ("gemma4", "granite-embed-multi-311m")


class StoredTokenizer:
    def __init__(self, path: Path) -> None:
        header = read_header(path)
        self._path, self._metadata, self._embedding = path, header.metadata, header.tensors.get("token_embd.weight")
        self.architecture = str(self._metadata.get("general.architecture"))
        self.pre = self.setting("pre", "default")
        self.model = "gemma4" if self.pre in _GEMMA4_PRE_TOKENIZERS else self.setting("model", "none")

    def setting(self, name: str, default: T) -> T:
        value: T = self._metadata.get(f"tokenizer.ggml.{name}", default)
        if type(value) is not type(default):
            raise self.damaged(f"its {name} is {value!r:.40}")
        return value

    def has(self, name: str) -> bool:
        return f"tokenizer.ggml.{name}" in self._metadata

    def array(self, name: str, kinds: tuple[type, ...], at_least: int = 0) -> list[Any]:
        values = self._metadata.get(f"tokenizer.ggml.{name}")
        if not isinstance(values, list) or len(values) < at_least or (values and type(values[0]) not in kinds):
            raise self.damaged(f"its list of {name} is missing, short or of the wrong type")
        return values

    def damaged(self, fault: str) -> ModelError:
        return ModelError(
            f"{model_name(self._path)} has a damaged tokenizer ({fault}); "
            "download it again, or set tokenizer to the model that it was made from"
        )

    def unsupported(self, what: str) -> ModelError:
        return ModelError(f"{model_name(self._path)} has {what}; set tokenizer to the model that it was made from")

    @cached_property
    def _types(self) -> dict[int, int]:
        """Of the tokens that are not ordinary."""
        count = len(self.array("tokens", (str,), 1))
        types = self.array("token_type", (int,), count)[:count] if self.has("token_type") else []
        return {token: kind for token, kind in enumerate(types) if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED)}

    @cached_property
    def pieces(self) -> list[str]:
        """Without those that only pad the list to the embedding's rows, or that were added beyond them."""
        pieces = list(self.array("tokens", (str,), 1))
        rows = self._embedding.shape[0] if self._embedding else len(pieces)
        while pieces and (_PADDING.fullmatch(pieces[-1]) or (len(pieces) > rows and len(pieces) - 1 in self._types)):
            pieces.pop()
        # Gemma's runs of spaces come from merges, but are stored as added tokens.
        runs = [token for token in self._typed(pieces, _USER_DEFINED) if not pieces[token].strip(" ")]
        if runs and self.model != "gpt2":
            present = set(pieces)
            for token in runs:
                if (run := SPACE * len(pieces[token])) not in present:
                    pieces[token] = run
        return pieces

    @cached_property
    def ids(self) -> dict[str, int]:
        ids = {piece: token for token, piece in enumerate(self.pieces)}
        if len(ids) < len(self.pieces):
            twice = next(piece for token, piece in enumerate(self.pieces) if ids[piece] != token)
            raise self.damaged(f"the token {twice!r:.40} occurs twice")
        return ids

    @cached_property
    def named(self) -> dict[str, int]:
        """Such as `bos_token`."""
        usual = {"unk_token": 0, "bos_token": 1, "eos_token": 2} if self.model == "llama" else {}
        named = {name: self.setting(key, usual.get(name, -1)) for name, key in _NAMED.items()}
        return {name: token for name, token in named.items() if 0 <= token < len(self.pieces)}

    @cached_property
    def runs_of_spaces(self) -> set[int]:
        """Those that SentencePiece takes before any other merge."""
        return {token for token in self._typed(self.pieces, _USER_DEFINED) if not self.pieces[token].strip(SPACE)}

    @cached_property
    def added(self) -> dict[int, bool]:
        """The tokens that are found in a text before it is split, and whether each is special."""
        pieces = self.pieces
        added = dict.fromkeys(sorted({*self._typed(pieces, _USER_DEFINED)} - self.runs_of_spaces), False)
        special = self._typed(pieces, _CONTROL) + self._typed(pieces, _UNKNOWN)
        special += [token for token in self.named.values() if _TAG.fullmatch(pieces[token])]
        # Older converters stored some markers as ordinary tokens, and Gemma 4's are stored as text to be shown.
        marked = {*_PIPED_TAG.findall("\n".join(self.templates.values()))}
        special += [token for token, piece in enumerate(pieces) if piece in marked and token not in added]
        special += [token for token in added if self.model == "gemma4" and _PIPED_TAG.fullmatch(pieces[token])]
        return dict(sorted((added | dict.fromkeys(special, True)).items()))

    @property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.pieces, self.added)

    @property
    def vocabulary_digest(self) -> bytes:
        """Quick, as it decodes no token."""
        return b"".join(self._metadata.digest(f"tokenizer.ggml.{name}") for name in ("model", "tokens", "token_type"))

    @cached_property
    def templates(self) -> dict[str, str]:
        stem = "tokenizer.chat_template"
        keys = {key: key.removeprefix(f"{stem}.") for key in self._metadata if key.startswith(f"{stem}.")}
        templates = {name: self._metadata.get(key, "") for key, name in (keys | {stem: "default"}).items()}
        if not all(isinstance(source, str) for source in templates.values()):
            raise self.damaged("its chat template is not text")
        return {name: source for name, source in templates.items() if source}

    def _typed(self, pieces: list[str], kind: int) -> list[int]:
        return [token for token, one in self._types.items() if one == kind and token < len(pieces) and pieces[token]]
