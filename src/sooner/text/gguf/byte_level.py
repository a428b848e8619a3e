"""Byte-level BPE. A file only names the way that its text is split, so each name's rules are kept here."""

from typing import NamedTuple

import tokenizers
from tokenizers import decoders, pre_tokenizers

from sooner.text.gguf.merges import make_bpe, stored_merges
from sooner.text.gguf.stored import StoredTokenizer

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
_THOUSANDS = r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))|\p{N}{1,2}"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _by_word(numbers: str, letters: str = r"\p{L}") -> str:
    return rf"{_CONTRACTION}|{_LEAD}[{letters}]+|{numbers}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


def _by_case(numbers: str, ending: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{numbers}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


class Rules(NamedTuple):
    patterns: tuple[str, ...]
    """Each splits what the one before has left."""
    ignores_merges: bool = False
    """Whether a word that is a token is taken whole."""
    # These two hold where the file does not say.
    adds_bos: bool = False
    composes: bool = False


_NAMES = {
    ("gpt-2", "granite-docling", "mellum"): Rules((_GPT2,)),
    ("smollm", "refact", "starcoder"): Rules((_DIGIT, _GPT2)),
    ("llama-bpe", "llama3", "llama-v3", "lfm2"): Rules((_by_word(_THREE_DIGITS),), ignores_merges=True, adds_bos=True),
    ("smaug-bpe",): Rules((_by_word(_THREE_DIGITS),), ignores_merges=True),
    ("dbrx",): Rules((_by_word(_THREE_DIGITS),)),
    ("minicpm5",): Rules((_THREE_DIGITS, _by_word(r"\p{N}+")), ignores_merges=True),
    ("qwen2", "deepseek-r1-qwen"): Rules((_by_word(_DIGIT),), composes=True),
    ("qwen35",): Rules((_by_word(_DIGIT, r"\p{L}\p{M}"),), composes=True),
    ("gpt-4o",): Rules((_by_case(_THREE_DIGITS, f"{_CONTRACTION}?"),), ignores_merges=True),
    ("tekken", "pixtral"): Rules((_by_case(_DIGIT),), ignores_merges=True, adds_bos=True),
    ("tekken-num3",): Rules((_by_case(_THOUSANDS),), ignores_merges=True, adds_bos=True),
    ("deepseek-coder",): Rules((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u0800-\u9fa5\uac00-\ud7ff]+", _DIGIT)),
}
RULES = {name: rules for names, rules in _NAMES.items() for name in names}
_LANDMARKS = {
    "llama": (128000, "<|begin_of_text|>", "llama-bpe"),
    "qwen2": (151643, "<|endoftext|>", "qwen2"),
    "mistral3": (3, "[INST]", "tekken"),
    **dict.fromkeys(("gptoss", "gpt-oss"), (199999, "<|endoftext|>", "gpt-4o")),
    **dict.fromkeys(("lfm2", "lfm2moe"), (1, "<|startoftext|>", "lfm2")),
}
"""Old files and some of Ollama's name no rules. By architecture, a token that tells its makers' own vocabulary."""


def find_rules(stored: StoredTokenizer) -> Rules:
    if stored.pre in ("default", ""):  # llama.cpp would split by rules that no model was trained with.
        token, piece, name = _LANDMARKS.get(stored.architecture, (0, None, ""))
        if stored.pieces[token : token + 1] != [piece]:
            raise stored.unsupported("a tokenizer that does not name its pre-tokenizer")
        return RULES[name]
    if stored.pre not in RULES:
        raise stored.unsupported(f"the pre-tokenizer {stored.pre!r:.40}, which is not supported")
    # The converter takes Granite 3's for Refact's, though it leaves a space with the number that follows.
    is_granite = stored.pre == "refact" and stored.architecture in ("granite", "granitemoe")
    return RULES["gpt-2" if is_granite else stored.pre]


def build_byte_level(stored: StoredTokenizer, rules: Rules) -> tokenizers.Tokenizer:
    backend = make_bpe(stored, stored_merges(stored), ignore_merges=rules.ignores_merges)
    splits = [pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated") for pattern in rules.patterns]
    to_letters = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_letters])
    backend.decoder = decoders.ByteLevel()
    return backend
