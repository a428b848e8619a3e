"""Random adapters, saved by PEFT, which then serves as their reference."""

import copy
import random
import warnings

import peft
import torch

from sooner.loading.assembly import assemble
from sooner.options import Options
from support.decoders import chain_logits, random_tokens

TOKENS = random_tokens(random.Random(0), 40)


def save_adapter(module, folder, *, seed=0, spread=0.3, **settings):
    """Returns a copy of `module` with the adapter."""
    settings = {"r": 3, "lora_alpha": 5, "target_modules": "all-linear"} | settings
    with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        adapted = peft.get_peft_model(copy.deepcopy(module), peft.LoraConfig(**settings))
        for parameter in filter(lambda one: one.requires_grad, adapted.parameters()):
            parameter += spread * torch.randn_like(parameter) * min(parameter.shape[-1] ** -0.5, 0.3)
        adapted.save_pretrained(folder)
    return adapted.eval()


def logits_of(module, tokens=TOKENS):
    with torch.no_grad():
        return module(torch.tensor([tokens])).logits[0].float()


def our_logits(model, tokens=TOKENS, *, chunk=None, sharing=None, **options):
    options = {"draft": "none", "threads": 1, "kv_cache_gb": 0.01, "max_model_len": 64} | options
    assembly = assemble(model, Options(**options), sharing)
    try:
        return chain_logits(assembly.engine.model, tokens, range(4), chunk)
    finally:
        assembly.close()
