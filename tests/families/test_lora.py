"""An adapter on every matrix of each family, against PEFT."""

import torch

from support.decoders import relative_error
from support.lora import logits_of, our_logits, save_adapter


def test_logits(sample, tmp_path):
    module = sample.reference
    linear = [name for name, part in module.named_modules() if isinstance(part, torch.nn.Linear)]
    others = [
        name
        for name, tensor in module.named_parameters()
        if name.endswith(("experts.gate_up_proj", "experts.down_proj", "router.weight", "mlp.gate.weight"))
    ]
    tables = [name for name, _ in module.named_modules() if "embed_tokens" in name]
    adapted = save_adapter(module, tmp_path, target_modules=linear + tables, target_parameters=others or None)
    expected = logits_of(adapted)
    assert relative_error(logits_of(module), expected) > 0.1
    assert relative_error(our_logits(sample.folder, lora=tmp_path, chunk=17), expected) < 2e-4
