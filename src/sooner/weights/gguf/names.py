"""From llama.cpp's names of tensors to those that the layers ask for."""

import re
from collections.abc import Mapping

MODULES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "nextn.eh_proj": "mtp.fc",
    "nextn.enorm": "mtp.pre_fc_norm_embedding",
    "nextn.hnorm": "mtp.pre_fc_norm_hidden",
    "nextn.shared_head_norm": "mtp.norm",
}
"""A layer's are given without its prefix, and "{}" stands for an expert's number. A key may also be a whole name."""
_OUTSIDE_LAYERS = ("model.", "lm_head", "mtp.")
_LAYER = re.compile(r"blk\.(0|[1-9][0-9]{0,4})\.(.+)")
_NUMBERS = re.compile(r"(?:(model|mtp)\.layers\.(\d+)\.)?(.*?)(?:(?<=experts\.)\d+(.*))?")


class Names:
    def __init__(self, own: Mapping[str, str], layers: int) -> None:
        """Blocks after the model's `layers` are those of its MTP head."""
        self._modules, self._layers = {**MODULES, **own}, layers

    def translate(self, stored: str) -> str | None:
        block = _LAYER.fullmatch(stored)
        if (name := _look_up(block[2] if block else stored, self._modules)) is None:
            return None
        if name.startswith("mtp."):  # Only the first of several heads drafts.
            return block and (name if int(block[1]) == self._layers else f"mtp.{block[1]}.{name}")
        if name.startswith(_OUTSIDE_LAYERS) or not block:
            return name if name.startswith(_OUTSIDE_LAYERS) and not block else None
        number = int(block[1])
        return (
            f"model.layers.{number}.{name}" if number < self._layers else f"mtp.layers.{number - self._layers}.{name}"
        )

    def spell(self, name: str) -> str:
        """As a file would, for messages."""
        parts = _NUMBERS.fullmatch(name)
        assert parts
        stack, number, module, of_expert = parts.groups()
        inverse = {theirs: ours for ours, theirs in reversed(self._modules.items())}
        stored = _look_up(module if of_expert is None else f"{module}{{}}{of_expert}", inverse)
        if stored is None or not (stack or name.startswith("mtp.")):
            return stored or name
        return f"blk.{int(number or 0) + self._layers * (stack != 'model')}.{stored}"


def _look_up(name: str, modules: Mapping[str, str]) -> str | None:
    module, _, suffix = name.rpartition(".")
    if name not in modules and suffix in ("weight", "bias") and module in modules:
        return f"{modules[module]}.{suffix}"
    return modules.get(name)
