"""Tiny random models of architectures that only transformers runs."""

import torch
import transformers

from support.tiny import EOS_TOKEN_ID, VOCAB_SIZE

_DENSE = {"intermediate_size": 64, "num_attention_heads": 4, "max_position_embeddings": 128}
SETTINGS = {
    "gpt2": {"n_head": 4, "n_positions": 128},
    "llama": _DENSE,
    "phi": _DENSE,
    "gemma2": _DENSE | {"head_dim": 8, "num_key_value_heads": 2, "sliding_window": 24},
    "mixtral": _DENSE | {"num_key_value_heads": 2, "num_local_experts": 4},
    "gpt_neo": {"num_heads": 4, "attention_types": [[["global", "local"], 1]], "window_size": 24},
    "bamba": _DENSE | {"num_key_value_heads": 2, "attn_layer_indices": [1], "mamba_n_heads": 4, "mamba_d_state": 4},
    "phi3": _DENSE,
    "bloom": {"n_head": 4},
    "mamba": {"state_size": 4},
}


def tiny_module(architecture, seed=0, **overrides):
    settings = {"vocab_size": VOCAB_SIZE, "hidden_size": 32, "num_hidden_layers": 2, "eos_token_id": EOS_TOKEN_ID}
    settings |= {"bos_token_id": None, "pad_token_id": 256} | SETTINGS.get(architecture, {}) | overrides
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        config = transformers.AutoConfig.for_model(architecture, **settings)
        module = transformers.AutoModelForCausalLM.from_config(config)
        for name, parameter in module.named_parameters():
            if parameter.ndim >= 2 and "embed" not in name and "wte" not in name:
                parameter.normal_(0, 2 / parameter.shape[-1] ** 0.5)
    return module.eval()


def greedy(module, prompt, count):
    """Without any cache."""
    tokens = list(prompt)
    with torch.no_grad():
        for _ in range(count):
            tokens.append(int(module(torch.tensor([tokens])).logits[0, -1].argmax()))
    return tokens[len(prompt) :]
