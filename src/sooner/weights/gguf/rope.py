"""A GGUF file's rotary positions, as config.json would give them."""

import math
from typing import Any

from sooner.arithmetic import log
from sooner.errors import OptionError
from sooner.weights.gguf.keys import Keys

TENSORS = _DIVISORS, _SHORT, _LONG = "rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight"
_SCALING = "rope.scaling."


def read_rope(keys: Keys, head_dim: int, *, theta: float = 1e4, scaling: str = "linear") -> dict[str, Any]:
    """`theta` and `scaling` hold where the file is silent."""
    rope = plain_rope(keys.number("rope.freq_base", "rope.global.freq_base", default=theta))
    if (turned := keys.size("rope.dimension_count", head_dim, at_most=head_dim)) < head_dim:
        rope["partial_rotary_factor"] = (turned + 0.5) / head_dim  # The product is rounded down.
    if (divisors := keys.factors(_DIVISORS)) is not None:
        rope["frequency_divisors"] = divisors
    original = keys.count(f"{_SCALING}original_context_length") or keys.size("context_length")
    rope["original_max_position_embeddings"] = original
    kind = keys.get(f"{_SCALING}type", default=scaling)
    factor = keys.number(f"{_SCALING}factor", "rope.scale_linear", default=1) or 1
    gain = keys.number(f"{_SCALING}attn_factor", default=1)
    yarn = _read_yarn(keys, factor, gain)
    if _LONG in keys.tensors or _SHORT in keys.tensors:
        if factor != 1 or divisors:
            raise OptionError(f"{_LONG} cannot be combined with another scaling")
        factors = {"short_factor": keys.factors(_SHORT), "long_factor": keys.factors(_LONG)}
        return rope | factors | {"rope_type": "longrope", "attention_factor": gain}
    if kind == "yarn":
        return rope | yarn
    keys.expect(f"{_SCALING}attn_factor", 1)
    keys.expect(f"{_SCALING}type", "linear", "none", "default", "")
    return rope | {"rope_type": "linear", "factor": factor} if kind == "linear" and factor != 1 else rope


def plain_rope(theta: float) -> dict[str, Any]:
    return {"rope_type": "default", "rope_theta": theta}


def _read_yarn(keys: Keys, factor: float, gain: float) -> dict[str, Any]:
    def number(default: float, *spellings: str) -> float:
        return keys.number(*(_SCALING + spelling for spelling in spellings), default=default) or default

    def magnitude(weight: float) -> float:
        return 0.1 * weight * log(max(factor, 1)) + 1

    for neutral in ("yarn_ext_factor", "extrapolation_factor", "mscale"):
        keys.expect(_SCALING + neutral, 1)
    scale = gain * magnitude(1) / magnitude(number(0, "yarn_log_multiplier", "mscale_all_dim"))
    # The converter puts under one key a factor that replaces the scale, and one that multiplies it.
    if stated := number(0, "yarn_attn_factor"):
        if math.isclose(stated * scale, 1, rel_tol=1e-3):
            scale *= stated
        elif not math.isclose(stated, scale, rel_tol=1e-3):
            raise keys.refusal(f"{_SCALING}yarn_attn_factor")
    yarn = {"rope_type": "yarn", "factor": factor, "attention_factor": scale}
    yarn |= {
        "beta_fast": number(32, "yarn_beta_fast", "beta_fast"),
        "beta_slow": number(1, "yarn_beta_slow", "beta_slow"),
    }
    truncates = keys.get(f"{_SCALING}yarn_truncate")
    return yarn if truncates is None else yarn | {"truncate": bool(truncates)}
