"""An adapter on the GPU kernels, against PEFT."""

import pytest

from support.decoders import relative_error
from support.lora import TOKENS, logits_of, our_logits, save_adapter
from support.tiny import save_tiny_model


@pytest.mark.parametrize(
    ("settings", "weights", "tolerance"),
    [
        ({"target_modules": ["embed_tokens", "lm_head", "v_proj", "up_proj", "down_proj"]}, "auto", 5e-3),
        ({"use_dora": True}, "auto", 5e-3),
        ({"target_modules": ["v_proj", "up_proj"]}, "int8", 0.05),
    ],
)
def test_logits(tmp_path, settings, weights, tolerance):
    module, tokens = save_tiny_model(tmp_path / "base", num_hidden_layers=1), TOKENS[:5]
    expected = logits_of(save_adapter(module, tmp_path / "adapter", spread=1, **settings), tokens)
    assert relative_error(logits_of(module, tokens), expected) > 0.2
    ours = our_logits(tmp_path / "adapter", tokens, backend="triton", weights=weights)
    assert relative_error(ours.cpu(), expected) < tolerance
