"""Builds from a model's files the tokenizer that transformers would."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, pre_tokenizers

from sooner.errors import ModelError, one_line
from sooner.finding.folder import explain_damage, read_json, read_optional_json
from sooner.text.vocabulary import Vocabulary

_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def read_tokenizer(folder: Path) -> tuple[tokenizers.Tokenizer, dict[str, Any], dict[str, str]]:
    """The tokenizer, its configuration, and the tokens with a name such as `bos_token`."""
    backend = _read_backend(folder / "tokenizer.json")
    config = read_optional_json(folder / "tokenizer_config.json")
    legacy = read_optional_json(folder / "special_tokens_map.json")
    # As in transformers, the older file has the last word unless the newer one lists the added tokens.
    config = legacy | config if "added_tokens_decoder" in config else config | legacy
    _apply_llama_spacing(backend, config, folder)
    try:
        special_tokens = _register_tokens(backend, config)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ModelError(f"{folder} lists malformed special tokens ({one_line(error)}); download it again") from None
    backend.encode_special_tokens = bool(config.get("split_special_tokens"))
    return backend, config, special_tokens


def read_vocabulary(folder: Path) -> Vocabulary:
    """Quicker than building the tokenizer. Tokens that only the configuration adds are left out."""
    stored = read_json(path := folder / "tokenizer.json")
    try:
        added = {one["id"]: one["content"] for one in stored["added_tokens"]}
        pieces = {token: piece for piece, token in stored["model"]["vocab"].items()} | added
    except (AttributeError, KeyError, TypeError):
        raise explain_damage(path, "does not list its tokens") from None
    return Vocabulary([pieces.get(token) for token in range(len(pieces))], added)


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
    """Llama 2's tokenizer.json puts a space after every special token. transformers overrules that for some models.

    It is asked which, except about models that run without it.
    """
    if not getattr(backend.model, "byte_fallback", False):
        return
    model = read_optional_json(folder / "config.json")
    name = str(config.get("tokenizer_class") or model.get("tokenizer_class")).removesuffix("Fast")
    family = model.get("model_type", "llama")
    if name not in ("LlamaTokenizer", "CodeLlamaTokenizer") or family in ("mistral", "mixtral", "phi3"):
        return
    if family != "llama":
        _copy_spacing_from_transformers(backend, folder)
        return
    is_code, has_prefix = name == "CodeLlamaTokenizer", config.get("add_prefix_space") is not False
    scheme = "never" if not has_prefix else "always" if config.get("legacy") and not is_code else "first"
    backend.normalizer = None
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)] if has_prefix or is_code else steps)


def _copy_spacing_from_transformers(backend: tokenizers.Tokenizer, folder: Path) -> None:
    try:
        from transformers import AutoTokenizer
    except ImportError:  # Then the model cannot run, and loading it will say so.
        return
    try:
        theirs = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, mistral_format=False).backend_tokenizer
    except Exception as error:  # It can fail in any way.
        raise ModelError(
            f"transformers cannot load the tokenizer in {folder} ({one_line(error)}); upgrade transformers"
        ) from None
    backend.normalizer, backend.pre_tokenizer, backend.decoder = theirs.normalizer, theirs.pre_tokenizer, theirs.decoder
