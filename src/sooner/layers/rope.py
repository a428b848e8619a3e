"""Rotary position frequencies.

The arithmetic is in float32 and in transformers' order: a last-bit difference grows with the position.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch

from sooner.arithmetic import each, exp, log
from sooner.backends.base import Rope
from sooner.checks import check_integer, check_number
from sooner.errors import OptionError


class UnsupportedSettingError(OptionError):
    """Names a setting in config.json that may be sound, but that the native decoder does not implement."""


def read_rope(config: Mapping[str, Any], head_dim: int, max_positions: int, *, may_be_partial: bool = False) -> Rope:
    """Reads the old and new spellings in a config.json, raising OptionError for what cannot be run."""
    options = _gather_options(config, max_positions)
    kind = options.get("rope_type", options.get("type", "default"))
    theta = check_number("rope_theta", options["rope_theta"], 1, above=True)
    share = _positive(options, "partial_rotary_factor", 1)
    turned = int(head_dim * share)
    if share != 1 and not (may_be_partial or kind == "proportional"):
        raise UnsupportedSettingError(f"partial_rotary_factor {options['partial_rotary_factor']!r}")
    if share > 1 or turned < 2:
        raise OptionError(f"partial_rotary_factor must cover from two dimensions to the whole head, not {share}")

    # Proportional RoPE pairs the dimensions of the whole head, and leaves its slowest waves still.
    width = head_dim if kind == "proportional" else turned
    growth = log(torch.tensor(theta, dtype=torch.float32).item())
    periods = each(lambda share: exp(share * growth), torch.arange(0, width, 2, dtype=torch.float32) / width)
    if "frequency_divisors" in options:  # GGUF's way to state Llama 3's scaling, and Gemma 4's still waves
        periods = periods * _listed(options, "frequency_divisors", len(periods))
    scale = 1.0
    match kind:
        case "default":
            frequencies = 1.0 / periods
        case "linear":
            frequencies = 1.0 / periods / _positive(options, "factor")
        case "proportional":
            frequencies = 1.0 / periods / _positive(options, "factor", 1)
            frequencies[turned // 2 :] = 0
        case "llama3":
            frequencies = _llama3(1.0 / periods, options)
        case "yarn":
            factor = _stretch(options, max_positions)
            frequencies = _yarn(periods, theta, factor, options)
            scale = _positive(options, "attention_factor", _yarn_scale(factor, options))
        case "longrope":
            return _longrope(periods, _stretch(options, max_positions), options)
        case other:
            raise UnsupportedSettingError(f"RoPE type {other!r}")
    return Rope(tuple(frequencies.tolist()), scale)


def context_length(config: Mapping[str, Any], max_positions: int) -> int:
    """Qwen's instructions for long texts turn YaRN on, and leave max_position_embeddings as it was."""
    stored = stored_rope(config)
    original = "original_max_position_embeddings"
    if stored.get("rope_type", stored.get("type")) != "yarn" or not stored.get(original):
        return max_positions
    return max(max_positions, int(_positive(stored, original) * _positive(stored, "factor", 1)))


def stored_rope(config: Mapping[str, Any]) -> dict[str, Any]:
    stored = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if not isinstance(stored, dict):
        raise OptionError(f"the RoPE parameters must be an object, not {stored!r}")
    return stored


def _gather_options(config: Mapping[str, Any], max_positions: int) -> dict[str, Any]:
    stored = stored_rope(config)
    if any(isinstance(value, dict) for value in stored.values()):
        raise UnsupportedSettingError("RoPE parameters for each type of layer")
    options = {
        "rope_theta": config.get("rope_theta", 10000.0),
        "partial_rotary_factor": config.get("partial_rotary_factor"),
        "original_max_position_embeddings": max_positions,
    } | stored
    if original := config.get("original_max_position_embeddings"):  # Only here does the top level win.
        options["original_max_position_embeddings"] = original
    return options


def _positive(options: Mapping[str, Any], name: str, default: float | None = None) -> float:
    value = options.get(name)
    return check_number(f"RoPE's {name}", default if value is None else value, 0, above=True)


def _listed(options: Mapping[str, Any], name: str, count: int) -> torch.Tensor:
    if not isinstance(listed := options.get(name), list) or len(listed) != count:
        raise OptionError(f"RoPE's {name} must list {count} numbers")
    return torch.tensor([check_number(f"each of RoPE's {name}", one, 0, above=True) for one in listed])


def _stretch(options: Mapping[str, Any], max_positions: int) -> float:
    return _positive(options, "factor", max_positions / _positive(options, "original_max_position_embeddings"))


def _longrope(periods: torch.Tensor, factor: float, options: Mapping[str, Any]) -> Rope:
    def frequencies(name: str) -> tuple[float, ...]:
        return tuple((1.0 / (_listed(options, name, len(periods)) * periods)).tolist())

    short_length = check_integer("original_max_position_embeddings", options["original_max_position_embeddings"], 2)
    scale = _positive(options, "attention_factor", math.sqrt(1 + log(max(factor, 1)) / log(short_length)))
    return Rope(frequencies("short_factor"), scale, short_length, frequencies("long_factor"))


def _llama3(frequencies: torch.Tensor, options: Mapping[str, Any]) -> torch.Tensor:
    """Slows the waves that are long beside the original context, keeps the short ones, and blends between."""
    factor, low, high = (_positive(options, name) for name in ("factor", "low_freq_factor", "high_freq_factor"))
    if high <= low:
        raise OptionError("RoPE's high_freq_factor must be above its low_freq_factor")
    context = _positive(options, "original_max_position_embeddings")
    wavelengths = 2 * math.pi / frequencies
    kept = ((context / wavelengths - low) / (high - low)).clamp(0, 1)
    return (1 - kept) * frequencies / factor + kept * frequencies


def _yarn(periods: torch.Tensor, theta: float, factor: float, options: Mapping[str, Any]) -> torch.Tensor:
    """Like llama3, but blends along the dimensions between `beta_fast` and `beta_slow` turns per context."""
    head_dim = 2 * len(periods)
    context = _positive(options, "original_max_position_embeddings")
    first, last = (
        head_dim * log(context / (turns * 2 * math.pi)) / (2 * log(theta))
        for turns in (_positive(options, "beta_fast", 32), _positive(options, "beta_slow", 1))
    )
    if options.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, head_dim - 1)
    kept = 1 - ((torch.arange(len(periods), dtype=torch.float32) - first) / (last - first or 0.001)).clamp(0, 1)
    frequencies: torch.Tensor = 1.0 / (factor * periods) * (1 - kept) + 1.0 / periods * kept
    return frequencies


def _yarn_scale(factor: float, options: Mapping[str, Any]) -> float:
    def magnitude(weight: float) -> float:
        return 0.1 * weight * log(max(factor, 1)) + 1.0

    if options.get("mscale") and options.get("mscale_all_dim"):
        return magnitude(_positive(options, "mscale")) / magnitude(_positive(options, "mscale_all_dim"))
    return magnitude(1) * _positive(options, "attn_factor", 1)  # YaRN's authors' name, which transformers passes over.
