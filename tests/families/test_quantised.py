"""Each family with its matrices in GPTQ, and but for the experts' in activation order."""

import transformers

from support.decoders import chain_logits, load_decoder
from support.lora import TOKENS, logits_of
from support.quantised import PROJECTIONS, gptq, quantise


def test_logits(sample, tmp_path):
    ordered = gptq(pattern=rf"(?!.*\.experts\.){PROJECTIONS}", sym=False, desc_act=True)
    twin = quantise(sample.folder, tmp_path / "gptq", ordered, gptq(sym=False))
    expected = logits_of(transformers.AutoModelForCausalLM.from_pretrained(twin, attn_implementation="eager"))
    for weights, tolerance in (("float32", 2e-4), ("auto", 0.1)):
        errors = (chain_logits(load_decoder(tmp_path / "gptq", weights), TOKENS) - expected).norm(dim=1)
        # A value that rounds the other way may change a row's experts.
        assert 0 < (errors / expected.norm(dim=1)).quantile(0.2) < tolerance
