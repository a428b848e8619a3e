"""Tiny random models, saved by transformers, which then serves as their reference."""

import copy
from pathlib import Path

import tokenizers
import torch
import transformers
from tokenizers import decoders, models, pre_tokenizers
from transformers.convert_slow_tokenizer import bytes_to_unicode

SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
VOCAB_SIZE = 256 + len(SPECIAL_TOKENS)
EOS_TOKEN_ID = 258
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def save_tiny_tokenizer(folder):
    """Token i is byte i, and the special tokens follow. Encoding adds no BOS."""
    backend = tokenizers.Tokenizer(models.BPE({letter: byte for byte, letter in bytes_to_unicode().items()}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(SPECIAL_TOKENS)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|im_end|>", pad_token="<|endoftext|>", chat_template=CHAT_TEMPLATE
    ).save_pretrained(folder)


def tiny_settings(architecture, **overrides):
    settings = {
        "vocab_size": VOCAB_SIZE,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 512,
        "bos_token_id": None,
        "pad_token_id": None,
        "eos_token_id": EOS_TOKEN_ID,
    } | copy.deepcopy(overrides)
    if architecture == "qwen3":  # Its default of 128 ignores the hidden size.
        settings.setdefault("head_dim", settings["hidden_size"] // settings["num_attention_heads"])
    if architecture.startswith("gemma4"):
        settings.setdefault("vocab_size_per_layer_input", settings["vocab_size"])
    return settings


def save_tiny_model(folder, architecture="llama", *, dtype=torch.float32, seed=0, shard=False, **config_overrides):
    """Writes a model and its tokenizer, and returns the model as transformers loads it, with eager attention."""
    config = transformers.AutoConfig.for_model(architecture, **tiny_settings(architecture, **config_overrides))
    return _save(folder, transformers.AutoModelForCausalLM, config, dtype, seed, shard)


def save_tiny_wrapper(folder, wrapper, architecture, **config_overrides):
    """A multimodal model around a tiny language model."""
    text = {"model_type": architecture, **tiny_settings(architecture, **config_overrides)}
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 16}
    vision |= {"num_attention_heads": 2, "num_key_value_heads": 2, "depth": 1, "num_heads": 2, "out_hidden_size": 64}
    config = transformers.AutoConfig.for_model(wrapper, text_config=text, vision_config=vision)
    return _save(folder, transformers.AutoModelForImageTextToText, config, torch.float32, seed=0, shard=False)


def _save(folder, auto_class, config, dtype, seed, shard):
    transformers.logging.disable_progress_bar()
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        model = auto_class.from_config(config)
        torch.manual_seed(seed)
        scalars = [(name, buffer) for name, buffer in model.named_buffers() if name.endswith("layer_scalar")]
        for name, parameter in [*model.named_parameters(), *scalars]:
            if parameter.ndim >= 2 and not name.endswith("bias"):  # Scores and logits then spread over a few units.
                parameter.normal_(0, 1.5 / parameter.shape[-1] ** 0.5)
            elif name.endswith("q_norm.weight") and not config.model_type.startswith("gemma"):
                parameter.normal_(2.5, 0.5)  # With normalised queries, only this sharpens attention.
            elif name.endswith("A_log"):  # Some heads forget at once, and some remember the whole text.
                parameter.normal_(-2.5, 2)
            elif name.endswith("sinks"):
                parameter.normal_(4, 2)
            else:
                parameter.normal_(0 if name.endswith("bias") else 1, 0.3)
    model.to(dtype).save_pretrained(folder, max_shard_size="60KB" if shard else "50GB")
    save_tiny_tokenizer(folder)
    # Loading afresh keeps the rotary frequencies in float32, which `to` has just rounded.
    return auto_class.from_pretrained(Path(folder), dtype=dtype, attn_implementation="eager")
