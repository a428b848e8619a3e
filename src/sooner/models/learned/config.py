"""What a learned drafter's files say, in whichever layout."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self

from sooner.backends.base import Reach, Rope
from sooner.checks import check_integer, check_number
from sooner.errors import ModelError, OptionError
from sooner.finding.folder import read_json
from sooner.finding.lookup import model_name
from sooner.layers.attention import Heads
from sooner.layers.rope import UnsupportedSettingError, read_rope
from sooner.models.config import Config, refuse_quantised
from sooner.weights.checkpoint import Checkpoint

Json = Mapping[str, Any]
Kind = Literal["EAGLE-3", "DFlash", "DFlash2", "DSpark"]

MAX_BLOCK = 256
_DFLASH_KEYS = (
    *("mask_token_id", "target_layer_ids", "block_size", "num_target_layers", "causal", "is_causal"),
    *("input_embedding_scale", "output_multiplier", "final_logit_softcapping", "sample_from_anchor"),
    *("markov_rank", "markov_head_type", "enable_confidence_head", "confidence_head_with_markov"),
    *("confidence_head_alpha", "conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k"),
)
_DFLASH_VALUES = (("projector_type", "dspark"), ("attention_mode", "gqa"), ("attention_mode", "mha"))
"""With other values, these keys name other variants."""
_OTHER_VARIANTS = ("lilicorr", "dspine", "xpress", "dfly", "domino", "peagle", "medusa")


class Refinements(NamedTuple):
    """What DFlash2 adds: convolutions within the block, and a selector among each slot's best candidates."""

    taps: int
    group_channels: int
    rank: int
    candidates: int


@dataclass(frozen=True, kw_only=True)
class LearnedConfig:
    kind: Kind
    settings: Json
    """Its keys from every level of config.json, the innermost winning."""
    prefixes: tuple[str, ...]
    """Of each layer's tensors. They are counted from the tensors, since configurations get that wrong."""
    hidden_size: int
    intermediate_size: int
    heads: Heads
    draft_vocab_size: int
    markov_rank: int
    refinements: Refinements | None
    norm_eps: float
    rope: Rope
    rope_theta: float
    feature_layers: tuple[int, ...]
    """Indices into transformers' `hidden_states`."""
    assumptions: tuple[str, ...]
    reaches: tuple[Reach, ...]
    block_size: int
    """0 for EAGLE-3."""
    samples_from_anchor: bool
    """Whether a block's slots predict the next token, and not their own."""

    @classmethod
    def read(
        cls, checkpoint: Checkpoint, target: Config, layers: Sequence[int] | None, rope_theta: float | None
    ) -> Self:
        """`layers` and `rope_theta` override the files."""
        stored = read_json(checkpoint.folder / "config.json")
        refuse_quantised(checkpoint.folder, stored)
        try:
            return cls._parse(stored, checkpoint, target, layers, rope_theta)
        except UnsupportedSettingError as error:
            raise ModelError(
                f"drafter {model_name(checkpoint.folder)} has {error}, which is not supported; use another"
            ) from None
        except OptionError as error:
            remedy = "" if "; " in str(error) else "; correct its config.json, or use another drafter"
            raise ModelError(f"drafter {model_name(checkpoint.folder)}: {error}{remedy}") from None

    @classmethod
    def _parse(
        cls,
        stored: Json,
        checkpoint: Checkpoint,
        target: Config,
        layers: Sequence[int] | None,
        theta: float | None,
    ) -> Self:
        settings = _flatten(stored)
        kind = _kind(settings, checkpoint)

        def size(name: str, default: int | None = None, at_most: int | None = None) -> int:
            return check_integer(name, settings.get(name, default), 1, at_most)

        if settings.get("hidden_act", "silu") not in ("silu", "swish"):
            raise UnsupportedSettingError(f"activation {settings['hidden_act']!r}")
        for key, value in (stored.get("dflash_config") or {}).items():
            if value is not None and key not in _DFLASH_KEYS and (key, value) not in _DFLASH_VALUES:
                raise UnsupportedSettingError(f"dflash_config.{key}={value!r}")
        _check_target(settings, target)
        numbers = {int(found[1]) for name in checkpoint.names if (found := re.match(r"layers\.(\d+)\.", name))}
        prefixes = tuple(f"layers.{number}" for number in range(len(numbers))) or ("midlayer",)
        hidden_size, heads = size("hidden_size"), size("num_attention_heads", at_most=4096)
        kv_heads, head_dim = size("num_key_value_heads", heads), size("head_dim", hidden_size // heads, 4096)
        if heads % kv_heads or head_dim % 2:
            raise OptionError("num_key_value_heads must divide num_attention_heads, and head_dim must be even")

        assumptions: list[str] = []
        scaling = settings.get("rope_scaling") or settings.get("rope_parameters") or {}
        if not isinstance(scaling, dict):
            raise OptionError(f"the RoPE parameters must be an object, not {scaling!r}")
        theta = theta or scaling.get("rope_theta") or settings.get("rope_theta")
        if theta is None:
            assumptions.append(f"rope_theta={(theta := 10_000)}")
        scaled = {**settings, "rope_scaling": scaling | {"rope_theta": theta}}
        if layers is None:
            layers, is_assumed = _feature_layers(stored, kind, len(prefixes), target.num_layers)
            assumptions += [f"layers=[{','.join(map(str, layers))}]"] * is_assumed
        if not all(0 <= layer <= target.num_layers for layer in layers):
            raise OptionError(
                f"it reads the hidden states {list(layers)}, but the model has {target.num_layers} layers; "
                "use a drafter made for this model, or set layers=[...]"
            )
        if prefixes == ("midlayer",) and settings.get("norm_output") and not settings.get("fc_norm"):
            # SpecForge 0.2 means the norm before the head by it. EAGLE-3.1 heads set fc_norm too.
            settings = {**settings, "norm_output": False}
            assumptions.append("that norm_output has SpecForge's meaning, and deeper levels start from the raw state")
        is_dspark_style = "markov_rank" in settings or settings.get("projector_type") == "dspark"
        from_anchor = settings.get("sample_from_anchor", is_dspark_style)
        if kind == "DSpark" and "speculators_model_type" in stored and "sample_from_anchor" not in stored:
            assumptions.append("that every slot predicts the next token (sample_from_anchor in config.json)")
        draft_vocab_size = size("draft_vocab_size", target.vocab_size, target.vocab_size)
        if kind == "EAGLE-3" and "lm_head.weight" not in checkpoint and draft_vocab_size == target.vocab_size:
            assumptions.append("that it shares the model's lm_head")
        refinements = None
        if kind == "DFlash2":
            refinements = Refinements(
                size("conv_kernel_size", at_most=MAX_BLOCK),
                size("conv_group_size"),
                size("selector_rank"),
                size("selector_top_k", at_most=target.vocab_size),
            )
            if hidden_size % refinements.group_channels or draft_vocab_size != target.vocab_size:
                raise OptionError("conv_group_size must divide hidden_size, and the vocabulary be the model's")
        return cls(
            kind=kind,
            refinements=refinements,
            settings=settings,
            prefixes=prefixes,
            hidden_size=hidden_size,
            intermediate_size=size("intermediate_size"),
            heads=Heads(heads, kv_heads, head_dim),
            draft_vocab_size=draft_vocab_size,
            markov_rank=size("markov_rank") if kind == "DSpark" else 0,
            norm_eps=check_number("rms_norm_eps", settings.get("rms_norm_eps", 1e-6), 0, above=True),
            rope=read_rope(scaled, head_dim, size("max_position_embeddings", target.max_positions)),
            rope_theta=theta,
            feature_layers=tuple(layers),
            assumptions=tuple(assumptions),
            reaches=_reaches(settings, kind, len(prefixes)),
            block_size=0
            if kind == "EAGLE-3"
            else check_integer("block_size", settings.get("block_size"), 2 - bool(from_anchor), MAX_BLOCK),
            samples_from_anchor=bool(from_anchor),
        )

    @property
    def block_depth(self) -> int:
        """How many tokens a block guesses."""
        return self.block_size - (not self.samples_from_anchor)

    def flag(self, name: str) -> bool:
        return bool(self.settings.get(name))


def _kind(settings: Json, checkpoint: Checkpoint) -> Kind:
    declared = settings.get("speculators_model_type")
    classes = str(settings.get("architectures")).lower()
    other = declared if declared not in (None, "eagle3", "dflash", "dflash2", "dspark") else None
    other = other or next((name for name in _OTHER_VARIANTS if name in classes), None)
    if settings.get("markov_rank") and settings.get("markov_head_type", "vanilla") not in ("vanilla", "gated"):
        other = f"DSpark with the {settings['markov_head_type']} head"
    if other is None and "hidden_norm.weight" in checkpoint:
        is_refined = "dflash2" in classes or "selector_rank" in settings
        return "DFlash2" if is_refined else "DSpark" if settings.get("markov_rank") else "DFlash"
    if other is None and any(f"{prefix}.hidden_norm.weight" in checkpoint for prefix in ("midlayer", "layers.0")):
        if settings.get("use_aux_hidden_state") is False:
            raise UnsupportedSettingError("use_aux_hidden_state=false")
        return "EAGLE-3"
    if other is None and (declared or "draft_vocab_size" in settings or "block_size" in settings):
        raise OptionError("it lacks the tensor hidden_norm.weight; download it again")
    raise OptionError(f"{other or 'EAGLE-1 or EAGLE-2'} is not supported; use EAGLE-3, DFlash, DFlash2 or DSpark")


def _flatten(stored: Json) -> Json:
    levels = [
        stored,
        *(stored.get(name) or {} for name in ("transformer_layer_config", "eagle_config", "dflash_config")),
    ]
    if not all(isinstance(level, dict) for level in levels):
        raise OptionError("a nested configuration is not an object")
    settings = {key: value for level in levels for key, value in level.items() if value is not None}
    return settings | {"architectures": stored.get("architectures")}  # A nested one names only the layers' family.


def _check_target(settings: Json, target: Config) -> None:
    # Where both keys are written, num_target_layers counts only the layers that are read.
    layer_count = "target_num_hidden_layers" if "target_num_hidden_layers" in settings else "num_target_layers"
    for name, what, actual in (
        ("target_hidden_size", "hidden size", target.hidden_size),
        (layer_count, "layer count", target.num_layers),
        ("vocab_size", "vocabulary", target.vocab_size),
    ):
        if settings.get(name, actual) != actual:
            raise OptionError(
                f"it was made for a model with a {what} of {settings[name]}, not {actual}; "
                "use a drafter made for this model"
            )


def _feature_layers(stored: Json, kind: Kind, draft_layers: int, count: int) -> tuple[list[int], bool]:
    """In the numbering of `hidden_states`, and whether they are a guess."""

    def listed(level: Json | None, key: str) -> list[int]:
        ids = (level or {}).get(key) or []
        return [check_integer(f"each of {key}", one, -1) for one in (ids if isinstance(ids, list) else [ids])]

    usual = [2, count // 2, count - 3]
    if ids := listed(stored, "eagle_aux_hidden_state_layer_ids") or listed(stored, "aux_hidden_state_layer_ids"):
        return ids, False
    if ids := listed(stored.get("dflash_config"), "target_layer_ids") or listed(stored, "target_layer_ids"):
        return [one + 1 for one in ids], False
    if ids := listed(stored.get("eagle_config"), "eagle_aux_hidden_state_layer_ids"):
        # This key is written in both numberings.
        return (ids, True) if ids == usual else ([one + 1 for one in ids], [one + 1 for one in ids] != usual)
    if kind == "EAGLE-3":
        return usual, True
    if draft_layers == 1:
        return [count // 2 + 1], True
    return [round(1 + place * (count - 4) / (draft_layers - 1)) + 1 for place in range(draft_layers)], True


def _reaches(settings: Json, kind: Kind, count: int) -> tuple[Reach, ...]:
    types = settings.get("layer_types") or []
    if not isinstance(types, list) or not set(map(str, types)) <= {"full_attention", "sliding_attention"}:
        raise OptionError(f"layer_types {types!r} are not supported, only full_attention and sliding_attention")
    causal = settings.get("causal", settings.get("is_causal"))
    reaches = []
    for layer in range(count):
        slides = types[layer : layer + 1] == ["sliding_attention"]
        window = check_integer("sliding_window", settings.get("sliding_window"), 1, 2**30) if slides else 0
        is_causal = (slides and not settings.get("sliding_window_non_causal")) if causal is None else causal
        # EAGLE's row for token t lies in slot t, so slot 0 stays empty.
        reaches.append(
            Reach(window, first_position=1) if kind == "EAGLE-3" else Reach(window, looks_ahead=not is_causal)
        )
    return tuple(reaches)
