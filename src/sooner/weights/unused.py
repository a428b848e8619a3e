"""Finds the weights that a checkpoint holds and its configuration leaves out."""

import re
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

from sooner.errors import ModelError
from sooner.finding.lookup import model_name
from sooner.weights.checkpoint import Checkpoint
from sooner.weights.gguf.model import unsupported

_LAYER = re.compile(r"(.*?\.)\d+\.")
_NOT_LEARNED = re.compile(
    r"\.(inv_freq|(cos|sin)_cached|masked_bias|causal_mask|(attn|attention)\.bias|(k|v|kv)_scale|_extra_state)$"
)
"""Rotary tables, causal masks, the scales of an 8-bit KV cache, and a training library's notes."""
_MTP_INPUT = "eh_proj.weight"
"""Marks a layer that guesses further tokens. DeepSeek and GLM number those on from the model's own layers."""


def refuse_unused(
    folder: Path, stored: Collection[str], used: Collection[str], spell: Callable[[str], str] = str
) -> None:
    """Only the layers and modules that run matter: a vision tower or another head beside them changes no answer."""
    stacks = {layer[1] for name in used if (layer := _LAYER.match(name))}
    modules = {name.rpartition(".")[0] for name in used}
    mtp_layers = tuple(name.removesuffix(_MTP_INPUT) for name in stored if name.endswith(f".{_MTP_INPUT}"))

    def matters(name: str) -> bool:
        layer = _LAYER.match(name)
        is_inside = layer[1] in stacks if layer else name.rpartition(".")[0] in modules
        return is_inside and not _NOT_LEARNED.search(name) and not name.startswith(mtp_layers)

    if unused := sorted(filter(matters, set(stored).difference(used))):
        others = f" and {len(unused) - 1} more" if len(unused) > 1 else ""
        if folder.is_file():
            raise unsupported(folder, f"the tensor {spell(unused[0])}{others}")
        raise ModelError(
            f"{model_name(folder)} holds the tensor {unused[0]}{others}, which its config.json leaves unused; "
            "use the config.json that belongs to these weights"
        )


def require_exactly(
    checkpoint: Checkpoint, shapes: Mapping[str, tuple[int, ...]], kind: str, others: tuple[str, ...]
) -> None:
    """The checkpoint must hold these weights, and beside them only tensors whose names end as `others`."""
    checkpoint.require(shapes)
    for name in checkpoint.names:
        if name not in shapes and not name.endswith(others):
            raise ModelError(
                f"drafter {model_name(checkpoint.folder)} has the tensor {name}, which plain {kind} does not use; "
                "that variant is not supported, so use another drafter"
            )
