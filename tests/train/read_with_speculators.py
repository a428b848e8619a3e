"""Runs in the oracles' environment: saves a trained drafter's logits at one anchor, as `speculators` computes them.

read_with_speculators.py DRAFTER TOKENS_AS_JSON ANCHOR OUT
"""

import json
import sys
from pathlib import Path

import torch
import transformers
from speculators import SpeculatorModel, SpeculatorModelConfig

torch.set_grad_enabled(False)
FOLDER, TEXT, ANCHOR = sys.argv[1], torch.tensor([json.loads(sys.argv[2])]), int(sys.argv[3])
config = SpeculatorModelConfig.from_pretrained(FOLDER)
config.transformer_layer_config._attn_implementation = "eager"
model = SpeculatorModel.from_pretrained(FOLDER, config=config).float().eval()
target = transformers.AutoModelForCausalLM.from_pretrained(config.speculators_config.verifier.name_or_path)
states, stored = (
    target(TEXT, output_hidden_states=True).hidden_states,
    json.loads(Path(FOLDER, "config.json").read_text()),
)
layers = stored.get("eagle_aux_hidden_state_layer_ids") or stored["aux_hidden_state_layer_ids"]
features, documents = torch.cat([states[layer] for layer in layers], dim=-1), torch.zeros_like(TEXT)

if config.speculators_model_type == "eagle3":
    levels = []
    model.lm_head.register_forward_hook(lambda module, inputs, output: levels.append(output[0, ANCHOR - 1]))
    model(features[:, :-1], TEXT[:, 1:], documents[:, 1:], ttt_steps=3)
    rows = torch.stack(levels)
else:
    is_anchor = torch.arange(TEXT.shape[1])[None] == ANCHOR
    hidden, logits, *_ = model._backbone_forward(features, TEXT, is_anchor, states[-1], documents, max_anchors=1)
    if config.speculators_model_type == "dspark":
        previous = TEXT[:, ANCHOR : ANCHOR + config.block_size]
        logits = logits + model.markov_head.block_bias(prev_token_ids=previous, hidden_states=hidden)
    rows = logits[0, int(not config.sample_from_anchor) :]
torch.save(rows, sys.argv[4])
