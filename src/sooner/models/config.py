"""What a model's config.json says."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from sooner.checks import check_integer, check_number
from sooner.errors import ModelError, OptionError
from sooner.models.folder import model_name, read_json
from sooner.models.rope import Rope, UnsupportedSettingError, context_length

# What transformers assumes where config.json is silent.
_LLAMA_DEFAULTS: dict[str, Any] = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "hidden_act": "silu",
}
_MISTRAL_DEFAULTS = _LLAMA_DEFAULTS | {
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
}
_QWEN2_DEFAULTS = _LLAMA_DEFAULTS | {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
_DEFAULTS = {
    "llama": _LLAMA_DEFAULTS,
    "mistral": _MISTRAL_DEFAULTS,
    "qwen2": _QWEN2_DEFAULTS,
    "qwen3": _QWEN2_DEFAULTS | {"head_dim": 128},
}
_MAX_LAYERS = 10_000
_MAX_HEAD_DIM = 10_000


class UnsupportedArchitectureError(ModelError):
    """The model may be sound, but the native decoder does not implement it."""


@dataclass(frozen=True, kw_only=True)
class DecoderConfig:
    """The shape of a Llama, Mistral, Qwen2 or Qwen3 model."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    norm_eps: float
    max_positions: int
    tied_embeddings: bool
    qkv_bias: bool
    output_bias: bool
    """On attention's output projection."""
    mlp_bias: bool
    qk_norm: bool
    windows: tuple[int | None, ...]
    """For each layer, how many positions a token sees, its own included; None for all."""
    rope: Rope

    @classmethod
    def from_folder(cls, folder: Path) -> Self:
        path = folder / "config.json"
        stored = read_json(path)
        family = _family(folder, stored)
        refuse_quantised(folder, stored)
        try:
            return cls._parse(family, _DEFAULTS[family] | stored)
        except UnsupportedSettingError as error:
            raise UnsupportedArchitectureError(
                f"{model_name(folder)} has {error}; the native decoder lacks that, so use backend=transformers"
            ) from None
        except OptionError as error:
            raise ModelError(f"{path}: {error}; correct the file or use another model") from None

    @classmethod
    def _parse(cls, family: str, config: Mapping[str, Any]) -> Self:
        def size(name: str, *, default: int | None = None, at_most: int | None = None) -> int:
            return check_integer(name, default if config.get(name) is None else config[name], 1, at_most)

        if config["hidden_act"] not in ("silu", "swish"):
            raise UnsupportedSettingError(f"activation {config['hidden_act']!r}")
        hidden_size, num_heads = size("hidden_size"), size("num_attention_heads")
        num_kv_heads = size("num_key_value_heads", default=num_heads)
        if num_heads % num_kv_heads:
            raise OptionError(f"num_key_value_heads ({num_kv_heads}) must divide num_attention_heads ({num_heads})")
        head_dim = size("head_dim", default=hidden_size // num_heads, at_most=_MAX_HEAD_DIM)
        if head_dim % 2:
            raise OptionError(f"head_dim must be even, not {head_dim}")
        num_layers, max_positions = size("num_hidden_layers", at_most=_MAX_LAYERS), size("max_position_embeddings")
        attention_bias = family in ("llama", "qwen3") and _flag(config, "attention_bias")
        rope = Rope.from_config(config, head_dim, max_positions)
        return cls(
            vocab_size=size("vocab_size"),
            hidden_size=hidden_size,
            intermediate_size=size("intermediate_size"),
            num_layers=num_layers,
            num_heads=num_heads,
            num_kv_heads=num_kv_heads,
            head_dim=head_dim,
            norm_eps=check_number("rms_norm_eps", config["rms_norm_eps"], 0, above=True),
            max_positions=context_length(config, max_positions),
            tied_embeddings=_flag(config, "tie_word_embeddings"),
            qkv_bias=attention_bias or family == "qwen2",
            output_bias=attention_bias,
            mlp_bias=family == "llama" and _flag(config, "mlp_bias"),
            qk_norm=family == "qwen3",
            windows=_windows(family, config, num_layers),
            rope=rope,
        )


def refuse_quantised(folder: Path, stored: Mapping[str, Any]) -> None:
    if quantisation := stored.get("quantization_config") or stored.get("quantization"):
        method = quantisation.get("quant_method") if isinstance(quantisation, dict) else None
        raise ModelError(
            f"{model_name(folder)} is already quantised ({method or 'unnamed method'}), which is not supported; "
            "use the original model, with weights=int8 to save memory"
        )


def _family(folder: Path, config: Mapping[str, Any]) -> str:
    family, classes = config.get("model_type"), config.get("architectures")
    name = classes[0] if isinstance(classes, list) and classes else None
    # Classifiers and drafter heads share their model_type with the language model.
    if isinstance(family, str) and family in _DEFAULTS and (not name or str(name).lower() == f"{family}forcausallm"):
        return family
    described = f"has architecture {name or family!r}" if name or family else "names no architecture in config.json"
    raise UnsupportedArchitectureError(
        f"{model_name(folder)} {described}; use a Llama, Mistral, Qwen2 or Qwen3 language model"
    )


def _flag(config: Mapping[str, Any], name: str) -> bool:
    if config.get(name) not in (None, True, False):
        raise OptionError(f"{name} must be true or false, not {config[name]!r}")
    return bool(config.get(name))


def _windows(family: str, config: Mapping[str, Any], num_layers: int) -> tuple[int | None, ...]:
    slides = family == "mistral" or (family != "llama" and _flag(config, "use_sliding_window"))
    if not slides or config["sliding_window"] is None:
        return (None,) * num_layers
    window = check_integer("sliding_window", config["sliding_window"], 1)
    kinds = config.get("layer_types")
    if kinds is None:
        full_layers = 0 if family == "mistral" else check_integer("max_window_layers", config["max_window_layers"], 0)
        return tuple(window if layer >= full_layers else None for layer in range(num_layers))
    if not isinstance(kinds, list) or len(kinds) != num_layers:
        raise OptionError(f"layer_types must list {num_layers} layers")
    for kind in kinds:
        if kind not in ("full_attention", "sliding_attention"):
            raise UnsupportedSettingError(f"layer type {kind!r}")
    return tuple(window if kind == "sliding_attention" else None for kind in kinds)
