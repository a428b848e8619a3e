"""Each family from a GGUF file."""

import random
import statistics

import gguf
import pytest

from sooner.models.registry import families
from support.decoders import chain_logits, load_decoder, random_tokens, relative_error
from support.gguf_files import write_gguf
from support.gguf_models import FIXED, convert, save
from support.tiny import save_tiny_model

TOKENS = random_tokens(random.Random(0), 90)
SAMPLES = [(kind, name) for kind, (family, _) in families().items() for name in family.samples or ["plain"]]


@pytest.fixture(scope="module", params=SAMPLES, ids=": ".join)
def folder(request, tmp_path_factory):
    kind, name = request.param
    settings = families()[kind][0].samples.get(name, {}) | FIXED.get(kind, {})
    if "linear_value_head_dim" in settings:  # Quantised columns move in groups of 32.
        settings |= {"linear_value_head_dim": 32, "linear_num_value_heads": 6}
    save_tiny_model(folder := tmp_path_factory.mktemp("family"), kind, **settings)
    return folder


def test_a_file_in_float32_gives_the_logits_of_its_safetensors(folder, tmp_path):
    ours, theirs = (load_decoder(path) for path in (save(tmp_path / "F32.gguf", *convert(folder)), folder))
    assert ours.max_positions == theirs.max_positions
    for tokens in (TOKENS[:50], TOKENS):
        assert relative_error(chain_logits(ours, tokens), chain_logits(theirs, tokens)) < 1e-4


def test_mixed_types_run_as_the_weights_that_the_package_decodes(folder, tmp_path):
    metadata, tensors = convert(folder)
    mixed = save(tmp_path / "mixed.gguf", metadata, tensors, ["Q4_0", "Q8_0", "Q5_1", "MXFP4", "BF16"], per_file=20)
    stored = [tensor for part in tmp_path.glob("mixed*") for tensor in gguf.GGUFReader(part).tensors]
    decoded = {one.name: gguf.dequantize(one.data, one.tensor_type) for one in stored}
    oracle, kernels = load_decoder(write_gguf(tmp_path / "decoded.gguf", metadata, decoded)), load_decoder(mixed)
    assert chain_logits(load_decoder(mixed, "float32"), TOKENS).equal(chain_logits(oracle, TOKENS))
    # The integer kernels round their inputs. In a random model, attention and the choice of experts magnify that.
    errors = [relative_error(chain_logits(kernels, [token]), chain_logits(oracle, [token])) for token in TOKENS[:15]]
    assert statistics.median(errors) < 0.12
