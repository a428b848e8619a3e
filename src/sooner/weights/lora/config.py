"""An adapter_config.json. A setting that would change the answers and is not honoured is refused by name."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sooner.checks import check_integer, check_number
from sooner.errors import ModelError, OptionError
from sooner.finding.folder import read_json
from sooner.finding.hub import ADAPTER_CONFIG
from sooner.finding.lookup import model_name

_KNOWN = {
    *("peft_type", "task_type", "base_model_name_or_path", "revision", "init_lora_weights", "use_dora", "use_rslora"),
    *("r", "lora_alpha", "rank_pattern", "alpha_pattern", "target_parameters", "trainable_token_indices"),
    *("modules_to_save", "ensure_weight_tying"),
    # The tensors tell what these would.
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "bias", "fan_in_fan_out"),
    # These are notes, or matter only in training or beside a setting that is refused.
    *("auto_mapping", "peft_version", "inference_mode", "runtime_config", "lora_dropout", "eva_config"),
    *("corda_config", "astra_config", "lora_ga_config", "loftq_config", "megatron_core", "qalora_group_size"),
}
_PLAIN_STARTS = ("true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "nora")
"""The others change the base's weights, and the adapter fits only those."""


class LoraConfig:
    def __init__(self, folder: Path) -> None:
        self._folder, self._stored = folder, read_json(folder / ADAPTER_CONFIG)
        try:
            self._check()
        except (OptionError, re.error) as error:
            raise ModelError(f"{folder / ADAPTER_CONFIG}: {error}; correct the file") from None
        self.base, self.revision = (self._stored.get(name) for name in ("base_model_name_or_path", "revision"))
        self.uses_dora = bool(self._stored.get("use_dora"))

    def rank(self, module: str) -> int:
        return int(self._patterned("rank_pattern", module, self._stored.get("r", 8)))

    def scale(self, module: str) -> float:
        alpha = self._patterned("alpha_pattern", module, self._stored.get("lora_alpha", 8))
        rank = self.rank(module)
        return float(alpha / (math.sqrt(rank) if self._stored.get("use_rslora") else rank))

    def targets_parameter(self, name: str) -> bool:
        return any(f".{name}".endswith(f".{end}") for end in self._stored.get("target_parameters") or ())

    def has_own_copy(self, module: str) -> bool:
        """Whether it was trained apart from any module that it is tied to."""
        is_saved = module.endswith(tuple(self._stored.get("modules_to_save") or ()))
        return is_saved and not self._stored.get("ensure_weight_tying")

    def trained_tokens(self, module: str) -> list[int]:
        if isinstance(tokens := self._stored.get("trainable_token_indices") or [], dict):
            return next((own for end, own in tokens.items() if module.endswith(end)), [])
        return tokens

    def _patterned(self, name: str, module: str, default: float) -> float:
        patterns: Mapping[str, float] = self._stored.get(name) or {}
        return next((value for key, value in patterns.items() if re.match(rf"(.*\.)?({key})$", module)), default)

    def _check(self) -> None:
        stored = self._stored
        odd = ["peft_type"] * (str(stored.get("peft_type")).upper() != "LORA")
        odd += ["task_type"] * (stored.get("task_type") not in (None, "CAUSAL_LM"))
        odd += ["init_lora_weights"] * (str(stored.get("init_lora_weights")).lower() not in _PLAIN_STARTS)
        unknown = [
            key for key, value in stored.items() if value and key not in _KNOWN and not key.startswith("unsloth_")
        ]
        if name := next(iter(odd + unknown), None):
            error = unsupported(self._folder, f"has {name:.60}={stored.get(name)!r:.60}")
            raise error if odd else ModelError(f"{error}, or remove the key if it is only a note")
        for name in ("use_dora", "use_rslora", "ensure_weight_tying"):
            _typed(stored, name, bool)
        for name in ("base_model_name_or_path", "revision"):
            _typed(stored, name, str)
        for name in ("target_parameters", "modules_to_save"):
            if not all(isinstance(item, str) for item in _typed(stored, name, list)):
                raise OptionError(f"{name} must list names")
        ranks, alphas = (_typed(stored, name, dict) for name in ("rank_pattern", "alpha_pattern"))
        for pattern in (*ranks, *alphas):
            re.compile(f"({pattern})")
        for rank in (stored.get("r", 8), *ranks.values()):
            check_integer("r", rank, 1)
        for alpha in (stored.get("lora_alpha", 8), *alphas.values()):
            check_number("lora_alpha", alpha, 0)
        tokens = stored.get("trainable_token_indices") or []
        for own in tokens.values() if isinstance(tokens, dict) else [tokens]:
            if not isinstance(own, list) or not all(type(token) is int for token in own) or len({*own}) < len(own):
                raise OptionError("trainable_token_indices must list different token ids")


def unsupported(folder: Path, cause: str) -> ModelError:
    return ModelError(
        f"the adapter {model_name(folder)} {cause}, which is not supported; "
        "merge it into its base with PEFT's merge_and_unload"
    )


def _typed(stored: Mapping[str, Any], name: str, kind: type) -> Any:
    if not isinstance(value := kind() if stored.get(name) is None else stored[name], kind):
        raise OptionError(f"{name} cannot be {value!r:.60}")
    return value
