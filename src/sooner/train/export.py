"""Writes a drafter in the layout of the `speculators` package, which vLLM reads too."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from sooner.errors import ModelError
from sooner.finding.folder import read_json
from sooner.finding.lookup import model_name
from sooner.models.config import Config
from sooner.models.learned.layout import LearnedLayout
from sooner.system.files import write_atomically
from sooner.train.folders import make_folder

FORMAT = 1
_CLASSES = {"eagle3": "Eagle3DraftModel", "dflash": "DFlashDraftModel", "dspark": "DSparkDraftModel"}
_LAYER_KEYS = (
    *("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim"),
    *("num_hidden_layers", "rms_norm_eps", "rope_parameters", "layer_types", "sliding_window", "use_sliding_window"),
)
_EAGLE_KEYS = ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output")
_BLOCK_KEYS = ("block_size", "mask_token_id", "sample_from_anchor", "sliding_window_non_causal")
_DSPARK_KEYS = ("markov_rank", "markov_head_type", "enable_confidence_head", "confidence_head_with_markov")
_NOT_IN_LAYOUT = {"input_embedding_scale": 1, "output_multiplier": 1, "final_logit_softcapping": 0}


@dataclass(frozen=True)
class Exporter:
    method: str
    settings: Mapping[str, Any]
    feature_layers: Sequence[int]
    target_ids: torch.Tensor
    target: Config
    target_folder: Path
    depth: int

    def write(self, folder: Path, tensors: Mapping[str, torch.Tensor], dtype: torch.dtype) -> None:
        renamed = {name.replace("midlayer.", "layers.0."): one.to(dtype).contiguous() for name, one in tensors.items()}
        if len(ids := self.target_ids.cpu()) < self.target.vocab_size:
            renamed["d2t"] = ids - torch.arange(len(ids))
            renamed["t2d"] = torch.zeros(self.target.vocab_size, dtype=torch.bool).index_fill(0, ids, True)
        config = self._config(has_qk_norms="layers.0.self_attn.q_norm.weight" in renamed)
        config["dtype"] = str(dtype).removeprefix("torch.")
        make_folder(folder)
        write_atomically(folder / "model.safetensors", safetensors.torch.save(renamed, {"format": "pt"}))
        write_atomically(folder / "config.json", json.dumps(config, indent=2).encode() + b"\n")

    def _config(self, *, has_qk_norms: bool) -> dict[str, Any]:
        def picked(*names: str) -> dict[str, Any]:
            return {name: self.settings[name] for name in names if name in self.settings}

        is_eagle, name = self.method == "eagle3", model_name(self.target_folder)
        layers = picked(*_LAYER_KEYS) | {"model_type": "qwen3" if has_qk_norms else "llama", "hidden_act": "silu"}
        layers |= {"vocab_size": self.target.vocab_size, "max_position_embeddings": self.target.max_positions}
        stored = {} if self.target_folder.is_file() else read_json(self.target_folder / "config.json")
        verifier = {
            "name_or_path": os.path.abspath(self.target_folder) if name == str(self.target_folder) else name,
            "architectures": stored.get("architectures") or [],
        }
        return {
            "architectures": [_CLASSES[self.method]],
            "speculators_model_type": self.method,
            "speculators_config": {
                "algorithm": self.method,
                "default_proposal_method": "greedy",
                "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": self.depth}],
                "verifier": verifier,
            },
            "sooner_drafter_format": FORMAT,
            "transformer_layer_config": layers,
            "tie_word_embeddings": False,
            "draft_vocab_size": len(self.target_ids),
            "eagle_" * is_eagle + "aux_hidden_state_layer_ids": list(self.feature_layers),
            **picked(*_EAGLE_KEYS if is_eagle else _BLOCK_KEYS + _DSPARK_KEYS * (self.method == "dspark")),
        }


def settings_of(layout: LearnedLayout) -> dict[str, Any]:
    """An existing drafter's, with everything spelled out that its own layout leaves to defaults."""
    config, stored = layout.config, layout.config.settings
    odd = [name for name, neutral in _NOT_IN_LAYOUT.items() if stored.get(name, neutral) != neutral]
    odd += ["causal blocks"] * any(config.block_size and not (one.window or one.looks_ahead) for one in config.reaches)
    odd += ["a confidence head alone"] * (config.kind == "DFlash" and bool(layout.tensors))
    odd += ["fused projections"] * any("qkv_proj" in name or "gate_up_proj" in name for name in layout.shapes)
    if odd:
        raise ModelError(
            f"drafter {layout.name} has {odd[0]}, which the speculators layout lacks; train without --init"
        )
    rope = {"rope_type": "default", **(stored.get("rope_scaling") or stored.get("rope_parameters") or {})}
    return {
        **stored,
        "num_key_value_heads": config.heads.keys,
        "head_dim": config.heads.size,
        "num_hidden_layers": len(config.prefixes),
        "rms_norm_eps": config.norm_eps,
        "rope_parameters": rope | {"rope_type": rope.get("type", rope["rope_type"]), "rope_theta": config.rope_theta},
        "use_sliding_window": any(reach.window for reach in config.reaches),
        "sliding_window_non_causal": any(reach.window and reach.looks_ahead for reach in config.reaches),
        "sample_from_anchor": config.samples_from_anchor,
        "enable_confidence_head": "confidence_head.proj.weight" in layout.tensors,
        "confidence_head_with_markov": config.flag("confidence_head_with_markov"),
    }
