"""Runs in the oracles' environment: has each package save a random drafter, and record its logits along a text.

    write_references.py TARGET TOKENS_AS_JSON FOLDER

`expected.pt` holds, for each position of the newest token, a row of logits for each depth along the true text.
"""

import json
import sys
from pathlib import Path

import torch
import transformers
from dflash.model import DFlash2DraftModel, DFlashDraftModel
from specforge.modeling.draft.llama3_eagle import LlamaForCausalLMEagle3
from speculators import SpeculatorsConfig, VerifierConfig
from speculators.models import dflash, dflash2, dspark, eagle3
from speculators.proposals.greedy import GreedyTokenProposalConfig

torch.set_grad_enabled(False)
torch.manual_seed(0)
TARGET, TEXT, OUT = sys.argv[1], torch.tensor([json.loads(sys.argv[2])]), Path(sys.argv[3])
MODEL = transformers.AutoModelForCausalLM.from_pretrained(TARGET)
STATES = MODEL(TEXT, output_hidden_states=True).hidden_states
VOCAB, BLOCK, MASK = MODEL.config.vocab_size, 5, 256
KEPT = torch.randperm(VOCAB)[:100].sort().values
ANCHORS = range(1, TEXT.shape[1] - BLOCK - 1)
GEOMETRY = {
    "vocab_size": VOCAB,
    "hidden_size": MODEL.config.hidden_size,
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 24,
    "rms_norm_eps": 1e-5,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500.0},
}


def features(layers):
    return torch.cat([STATES[layer] for layer in layers], dim=-1)


def randomise(model):
    for name, parameter in model.named_parameters():
        mean, spread = (0, 1.5 / parameter.shape[1] ** 0.5) if parameter.ndim == 2 else (name.endswith("weight"), 0.3)
        parameter.normal_(mean + 0.5 * name.endswith("base_kernel"), spread)
    return model.float().eval()


def widen(logits):
    if logits.shape[-1] == VOCAB:
        return logits
    return torch.full((*logits.shape[:-1], VOCAB), -torch.inf).index_copy(-1, KEPT, logits)


def among(tokens, scores):
    """Only the differences between a row's scores are known."""
    return torch.full((len(tokens), VOCAB), -torch.inf).scatter(1, tokens, scores.log_softmax(1))


def save(name, model, logits, confidence=None):
    model.save_pretrained(OUT / name)
    torch.save(
        {"logits": {at: widen(rows) for at, rows in logits.items()}, "confidence": confidence},
        OUT / name / "expected.pt",
    )


def vocabulary_maps():
    return torch.zeros(VOCAB, dtype=torch.bool).index_fill(0, KEPT, True), KEPT - torch.arange(len(KEPT))


def write_specforge(name, layers, **settings):
    config = transformers.LlamaConfig(**GEOMETRY, num_hidden_layers=1, draft_vocab_size=len(KEPT), **settings)
    model = randomise(LlamaForCausalLMEagle3(config))
    model.t2d, model.d2t = vocabulary_maps()
    logits = model.lm_head(model(features(layers)[:, :-1], model.embed_tokens(TEXT[:, 1:])))[0]
    save(name, model, {anchor: logits[anchor - 1 : anchor] for anchor in ANCHORS})


def write_zlab(name, layers, nested, **settings):
    nested = {"mask_token_id": MASK} | nested
    config = transformers.Qwen3Config(
        **GEOMETRY,
        num_hidden_layers=2,
        num_target_layers=len(STATES) - 1,
        block_size=BLOCK,
        dflash_config=nested,
        **settings,
    )
    config._attn_implementation = "sdpa"
    is_second = "selector_rank" in nested
    model, logits = randomise((DFlash2DraftModel if is_second else DFlashDraftModel)(config)), {}
    for anchor in ANCHORS:
        block = MODEL.get_input_embeddings()(torch.tensor([[TEXT[0, anchor], *[MASK] * (BLOCK - 1)]]))
        states = model(
            torch.arange(anchor + BLOCK)[None],
            noise_embedding=block * nested.get("input_embedding_scale", 1),
            target_hidden=features(layers)[:, :anchor],
        )
        logits[anchor] = model.compute_logits(states, MODEL.lm_head)[0, 1:]
        if is_second:  # It walks its own way, so each slot is asked by itself, after the true token.
            slots = states[0, 1:, None]
            _, tokens, chances = model.propose(slots, TEXT[0, anchor : anchor + BLOCK - 1], MODEL.lm_head, 1.0)
            logits[anchor] = among(tokens[:, 0], chances[:, 0].log())
    save(name, model, logits)


def speculator(config_class, model_class, layer_config, is_reduced, **settings):
    layer_config._attn_implementation = "eager"
    described = SpeculatorsConfig(
        algorithm=config_class.model_fields["speculators_model_type"].default,
        proposal_methods=[GreedyTokenProposalConfig(speculative_tokens=3)],
        default_proposal_method="greedy",
        verifier=VerifierConfig.from_pretrained(TARGET),
    )
    size = len(KEPT) if is_reduced else VOCAB
    model = randomise(
        model_class(
            config_class(
                transformer_layer_config=layer_config, speculators_config=described, draft_vocab_size=size, **settings
            )
        )
    )
    if is_reduced:
        model.load_vocab_mappings(*vocabulary_maps())
    # Training freezes these at the target's, and saving may leave them out.
    model.embed_tokens.weight.copy_(MODEL.get_input_embeddings().weight)
    model.lm_head.weight.copy_(MODEL.lm_head.weight[KEPT] if is_reduced else MODEL.lm_head.weight)
    return model


def write_speculators_eagle(name, layer_config, layers, is_reduced, **settings):
    settings["eagle_aux_hidden_state_layer_ids"] = layers
    model, steps = (
        speculator(eagle3.Eagle3SpeculatorConfig, eagle3.Eagle3DraftModel, layer_config, is_reduced, **settings),
        [],
    )
    model.lm_head.register_forward_hook(lambda module, inputs, output: steps.append(output[0]))
    model(features(layers)[:, :-1], TEXT[:, 1:], torch.zeros_like(TEXT[:, 1:]), ttt_steps=3)
    save(name, model, {anchor: torch.stack(steps)[:, anchor - 1] for anchor in ANCHORS})


def write_speculators_block(name, is_dspark, is_reduced, layer_settings, **settings):
    classes = dflash.DFlashSpeculatorConfig, dflash.DFlashDraftModel
    if is_dspark:
        classes = dspark.DSparkSpeculatorConfig, dspark.DSparkDraftModel
    if is_second := "selector_rank" in settings:
        classes = dflash2.DFlash2SpeculatorConfig, dflash2.DFlash2DraftModel
    layers, layer_config = [1, 4, 7], transformers.Qwen3Config(**GEOMETRY, num_hidden_layers=2, **layer_settings)
    settings |= {"block_size": BLOCK, "mask_token_id": MASK, "aux_hidden_state_layer_ids": layers}
    model, logits, confidence = speculator(*classes, layer_config, is_reduced, **settings), {}, {}
    skipped = int(not model.config.sample_from_anchor)
    for anchor in ANCHORS:
        chosen = torch.arange(TEXT.shape[1])[None] == anchor
        states, rows, *_ = model._backbone_forward(
            features(layers), TEXT, chosen, STATES[-1], torch.zeros_like(TEXT), max_anchors=1
        )
        states, rows, previous = states[:, skipped:], rows[:, skipped:], TEXT[:, anchor : anchor + BLOCK - skipped]
        if is_dspark:
            rows = rows + model.markov_head.block_bias(prev_token_ids=previous, hidden_states=states)
            read = [states, model.markov_head.prev_embeddings(previous)][: 1 + model.config.confidence_head_with_markov]
            confidence[anchor] = model.confidence_head(torch.cat(read, dim=-1))[0].sigmoid()
        logits[anchor] = (
            among(*model.candidate_selector.select(rows[0], states[0], previous[0])) if is_second else rows[0]
        )
    save(name, model, logits, confidence)


def sliding(window):
    return {
        "layer_types": ["sliding_attention", "full_attention"],
        "use_sliding_window": True,
        "sliding_window": window,
    }


llama, qwen = (
    kind(**GEOMETRY, num_hidden_layers=count)
    for kind, count in ((transformers.LlamaConfig, 1), (transformers.Qwen3Config, 2))
)
write_specforge("specforge", [2, 4, 5])
write_specforge("specforge-ids", [1, 3, 7], eagle_config={"eagle_aux_hidden_state_layer_ids": [0, 2, 6]}, fc_norm=True)
write_speculators_eagle(
    "speculators-eagle",
    llama,
    [5, 0, 8],
    True,
    norm_before_residual=False,
    norm_before_fc=False,
    norm_output=False,
    fc_norm=True,
)
write_speculators_eagle(
    "speculators-eagle-norms", qwen, [1, 2, 6], False, norm_before_residual=True, norm_before_fc=True, norm_output=True
)
write_zlab("zlab", [2, 6], {})
write_zlab("zlab-sliding", [1, 4, 7], {"target_layer_ids": [0, 3, 6]}, **sliding(7))
scaled = {"input_embedding_scale": 1.7, "output_multiplier": 3.0, "final_logit_softcapping": 5.0}
write_zlab("zlab-ahead", [2, 6], scaled, is_causal=False, **sliding(3))
# speculators trains with a window's edge that differs from its inference's, so here the window spans the text.
write_speculators_block("speculators-dflash", False, False, sliding(500))
write_speculators_block(
    "speculators-dflash-reduced", False, True, sliding(500), sliding_window_non_causal=True, sample_from_anchor=True
)
second = {"conv_kernel_size": 3, "conv_group_size": 8, "selector_rank": 12, "selector_top_k": 16}
write_zlab("zlab-dflash2", [2, 6], second | scaled, is_causal=False, **sliding(7))
write_speculators_block("speculators-dflash2", False, False, sliding(500), **second)
heads = {"markov_rank": 12, "enable_confidence_head": True}
write_speculators_block(
    "speculators-dspark", True, True, {}, markov_head_type="vanilla", confidence_head_with_markov=True, **heads
)
write_speculators_block(
    "speculators-dspark-gated",
    True,
    False,
    {},
    markov_head_type="gated",
    confidence_head_with_markov=False,
    sample_from_anchor=False,
    **heads,
)
