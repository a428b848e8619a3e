"""Runs in the oracles' environment: fits a tiny model and z-lab's DFlash2 to the sentences in a file.

fit_dflash2.py TARGET SENTENCES FOLDER
"""

import random
import sys

import torch
import transformers
from dflash.model import DFlash2DraftModel, extract_context_feature
from torch.nn import functional

TARGET, SENTENCES, OUT = sys.argv[1:]
BLOCK, MASK = 4, 256
torch.manual_seed(0)
torch.set_num_threads(1)
model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(TARGET))
rng = random.Random(0)
nested = {"mask_token_id": MASK, "block_size": BLOCK, "target_layer_ids": [0, 1], "conv_kernel_size": 2}
nested |= {"conv_group_size": 16, "selector_rank": 16, "selector_top_k": 8}
sizes = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
}
config = transformers.Qwen3Config(
    **sizes, vocab_size=model.config.vocab_size, num_hidden_layers=1, num_target_layers=2, dflash_config=nested
)
config._attn_implementation = "sdpa"
drafter = DFlash2DraftModel(config)
for name, parameter in drafter.named_parameters():
    if name.endswith("base_kernel"):
        torch.nn.init.constant_(parameter, 0.5)
    elif parameter.ndim == 2:
        torch.nn.init.normal_(parameter, 0, parameter.shape[1] ** -0.5)
selector = drafter.candidate_selector
optimiser = torch.optim.Adam([*model.parameters(), *drafter.parameters()], lr=0.004)
batches = torch.load(SENTENCES)
schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0, len(batches))
for tokens in batches:
    read, anchor = model(tokens[:, :-1], output_hidden_states=True, use_cache=False), rng.randrange(3, 13)
    block = functional.pad(tokens[:, anchor, None], (0, BLOCK - 1), value=MASK)
    states = drafter(
        torch.arange(anchor + BLOCK)[None],
        noise_embedding=model.get_input_embeddings()(block),
        target_hidden=extract_context_feature(read.hidden_states, drafter.target_layer_ids)[:, :anchor],
    )[:, 1:]
    logits, truth = drafter.compute_logits(states, model.lm_head), tokens[:, anchor + 1 : anchor + BLOCK]
    context = selector.predecessor_codebook(tokens[:, anchor : anchor + BLOCK - 1]) * selector.hidden_projection(states)
    loss = functional.cross_entropy(read.logits[:, 1:].mT, tokens[:, 2:])
    for scores in (logits, logits + context @ selector.successor_codebook.weight.T):
        loss += functional.cross_entropy(scores.mT, truth)
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
    schedule.step()
model.save_pretrained(TARGET)
drafter.save_pretrained(OUT)
