"""vLLM's `--speculative-config`, as Sooner's own options."""

import logging
import os
import re
from typing import Any

from sooner.checks import check_choice, check_integer
from sooner.cli.flags import EngineFlags
from sooner.errors import OptionError, suggest
from sooner.options import MAX_DRAFT_TOKENS

logger = logging.getLogger("sooner")

_WITH_WEIGHTS = ("draft_model", "eagle3", "dflash", "dspark")
_METHODS = ("ngram", "ngram_gpu", "suffix", "mtp", *_WITH_WEIGHTS)
_KNOWN = (
    *("method", "model", "revision", "num_speculative_tokens", "prompt_lookup_min", "prompt_lookup_max"),
    *("suffix_decoding_max_cached_requests", "suffix_decoding_corpus_tokens", "draft_sample_method"),
    *("rejection_sample_method", "synthetic_acceptance_rates", "synthetic_acceptance_length"),
)
_PLANNED = "the planner sizes the drafts"
_IGNORED = {
    **dict.fromkeys(
        ("num_speculative_tokens_per_batch_size", "enable_adaptive_verification", "disable_by_batch_size"), _PLANNED
    ),
    **{f"suffix_decoding_{name}": _PLANNED for name in ("max_tree_depth", "max_spec_factor", "min_token_prob")},
    **dict.fromkeys(
        ("draft_tensor_parallel_size", "attention_backend", "kv_cache_dtype", "enforce_eager"), "it is for GPUs"
    ),
    "max_model_len": "a draft model rests beyond its own context",
    "quantization": "draft models run in int8",
    "code_revision": "no code is downloaded",
}
_MODEL = re.compile(r".*/|.*\.gguf|[^:=]+:[^:=]+(?::|$)")
"""A path or a Hub name, a GGUF file, or a name with a tag."""


def apply_speculative_config(config: dict[str, Any], engine: EngineFlags, served: str | None = None) -> None:
    """Its drafter joins those of `--draft`."""
    config = {key: value for key, value in config.items() if value is not None}
    for key in config:
        if key in _IGNORED:
            logger.warning("--speculative-config's %s is ignored: %s", key, _IGNORED[key])
        elif key not in _KNOWN:
            raise OptionError(f"--speculative-config has no key {key!r} here; {suggest(key, [*_KNOWN, *_IGNORED])}")
    drafts = engine.get("draft", [])
    drafter = _drafter(config, served)
    if drafter.partition(":")[0] in ("ngram", "suffix"):
        # Those of --draft stay as they would be alone, and requests can still bring a prediction.
        has_model = any(_MODEL.match(draft) and ".py:" not in draft for draft in drafts)
        drafts += ["auto"] if has_model and "none" not in drafts else ["prediction"] * ("prediction" not in drafts)
    engine["draft"] = [*drafts, drafter]
    if (verifier := _verifier(config)) is not None:
        engine.setdefault("verifier", verifier)
    if "num_speculative_tokens" in config:
        count = check_integer("num_speculative_tokens", config["num_speculative_tokens"], 1, MAX_DRAFT_TOKENS)
        engine["max_draft_tokens"] = min(count, engine.get("max_draft_tokens", count))
        if verifier is not None:
            engine.setdefault("draft_tokens", count)


def _drafter(config: dict[str, Any], served: str | None) -> str:
    model = config.get("model")
    method = config.get("method") or ("ngram" if model in ("ngram", "[ngram]") else "draft_model" if model else None)
    if f"_{method}".endswith("_mtp"):  # With another model, vLLM means Gemma 4's assistant.
        if not isinstance(model, str) or _place(model) == _place(served or ""):
            return "mtp"
        method = "draft_model"
    if method not in _METHODS:
        raise OptionError(
            f"--speculative-config's method {method!r} is not available; choose from {', '.join(_METHODS)}"
        )
    if method in _WITH_WEIGHTS:  # The kind is recognised from the files.
        if not isinstance(model, str):
            raise OptionError(f"--speculative-config's {method} needs a model; add its Hub name or folder")
        return f"{model}@{config['revision']}" if "revision" in config else model
    if method == "suffix":
        shared = config.get("suffix_decoding_max_cached_requests") != 0
        settings = {"shared": shared, "max_tokens": config.get("suffix_decoding_corpus_tokens")}
    else:
        settings = {"min": config.get("prompt_lookup_min"), "max": config.get("prompt_lookup_max")}
    listed = ",".join(f"{name}={value}" for name, value in settings.items() if value is not None)
    return f"{method.removesuffix('_gpu')}:{listed}".removesuffix(":")


def _place(name: str) -> str:
    return os.path.realpath(os.path.expanduser(name.partition("@")[0]))


def _verifier(config: dict[str, Any]) -> str | None:
    """None leaves `match`, which accepts as many unsampled guesses as vLLM's default does, and keeps the text."""
    method, drafts = config.get("rejection_sample_method", "standard"), config.get("draft_sample_method", "greedy")
    check_choice("rejection_sample_method", method, ("standard", "strict", "probabilistic", "block", "synthetic"))
    check_choice("draft_sample_method", drafts, ("greedy", "probabilistic"))
    if method == "synthetic":
        prefix = "synthetic_acceptance_"
        listed = ",".join(
            f"{key.removeprefix(prefix)}={value}" for key, value in config.items() if key.startswith(prefix)
        )
        return f"synthetic:{listed}".removesuffix(":")
    if method == "block":
        return "block"
    return "rejection" if "probabilistic" in (method, drafts) and method != "strict" else None
