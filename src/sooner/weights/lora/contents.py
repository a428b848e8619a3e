"""Sorts an adapter's tensors into changes of low rank and whole replacements, under the layers' names."""

import re
from collections import defaultdict
from collections.abc import Mapping

from sooner.weights.lora.adapter import Adapter
from sooner.weights.lora.config import unsupported
from sooner.weights.lora.deltas import Delta, EmbeddingDelta, LinearDelta, TokenDelta
from sooner.weights.safetensors_checkpoint import SafetensorsCheckpoint

_PREFIX = "base_model.model."
_FACTOR = re.compile(
    r"(.+?)((?:\.base_layer)*)\.(?:token_adapter\.)?"
    r"(lora_[AB](?=\.weight$)|lora_embedding_[AB]|lora_magnitude_vector|trainable_tokens_delta)(?:\.weight)?"
)
_WRAPPERS = re.compile(r"\.(base_layer|token_adapter|modules_to_save)(?=\.)")
_IDLE = re.compile(
    r"(model\.)?(mtp|visual|vision_\w+|audio_\w+|embed_vision|embed_audio|multi_modal_projector)\..*"
    r"|.*\.original_module\..*"
)
"""Other towers, a head that only drafts, and the untrained copy of a saved module."""
_EXPERTS_TENSORS = ("gate_up_proj", "down_proj")


def is_idle(key: str) -> bool:
    return bool(_IDLE.fullmatch(key.removeprefix(_PREFIX)))


class Contents:
    def __init__(self, adapter: Adapter, files: SafetensorsCheckpoint, renames: Mapping[str, str]) -> None:
        self.adapter, self.files, self._renames = adapter, files, renames
        self.replaced: dict[str, str] = {}
        """The adapter's name for each."""
        self.deltas: dict[str, Delta] = {}
        """By module, or by the tensor that holds all experts."""
        factors: defaultdict[tuple[str, int], dict[str, str]] = defaultdict(dict)
        for key in sorted(files.names, key=len, reverse=True):
            if is_idle(key):
                continue
            if found := _FACTOR.fullmatch(name := key.removeprefix(_PREFIX)):
                factors[found[1], found[2].count(".")][found[3]] = key
            else:
                self.replaced[self.rename(_WRAPPERS.sub("", name))] = key
        for (module, depth), keys in factors.items():
            self._add(module, depth, keys)
        if not (self.deltas or self.replaced):
            raise adapter.misfit("has no tensor for the language model")

    def rename(self, name: str) -> str:
        for old, new in self._renames.items():
            name = name.replace(old, new)
        return name

    def _add(self, module: str, depth: int, keys: dict[str, str]) -> None:
        """PEFT wraps a module once for each of its tensors that it adapts. The outermost wrapper has depth 0."""
        config, own = self.adapter.config, _EXPERTS_TENSORS if module.endswith(".experts") else ("weight",)
        targeted = [name for tensor in own if config.targets_parameter(name := f"{module}.{tensor}")] or [module]
        kinds: list[tuple[type[Delta], set[str]]] = [
            (LinearDelta, {"lora_A", "lora_B", *["lora_magnitude_vector"] * config.uses_dora}),
            (EmbeddingDelta, {"lora_embedding_A", "lora_embedding_B"}),
            (TokenDelta, {"trainable_tokens_delta"}),
        ]
        kind = next((kind for kind, needed in kinds if needed == set(keys)), None)
        if config.uses_dora and (kind is EmbeddingDelta or module.endswith(("embed_tokens", "lm_head"))):
            raise unsupported(self.adapter.folder, f"has use_dora on {module}")
        if kind is None or depth >= len(targeted):
            raise unsupported(self.adapter.folder, f"gives {module} the tensors {' and '.join(sorted(keys))}")
        target = targeted[-1 - depth]
        name = self.rename(f"{module}.weight" if target == module else target).removesuffix(".weight")
        if name in self.deltas:
            raise unsupported(self.adapter.folder, f"changes {name} twice")
        self.deltas[name] = kind(self.adapter, self.files, target, keys)
