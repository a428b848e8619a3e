"""Files that come quantised, from end to end."""

import random

import pytest
import torch

from sooner import LLM, ModelError, SamplingParams
from sooner.backends.gpu.playback import BUCKETS
from sooner.backends.reference import ReferenceBackend
from sooner.loading import models
from sooner.models.architecture import Architecture
from sooner.models.layout import DecoderLayout
from sooner.weights.opening import open_checkpoint
from support.decoders import chain, load_decoder, random_tokens, relative_error
from support.gguf_models import convert, save
from support.quantised import fp8, gptq, mxfp4, quantise
from support.tiny import save_tiny_model

TOKENS = random_tokens(random.Random(0), 5)
SHAPE = {"num_hidden_layers": 1, "hidden_size": 96, "intermediate_size": 96, "head_dim": 16, "vocab_size": 264}


def logits(model, tokens=TOKENS, start=0):
    return model.forward([chain([0], tokens, start)]).cpu().clone()


def test_a_gguf_file_of_mixed_types(backend, tmp_path, caplog):
    save_tiny_model(folder := tmp_path / "model", num_hidden_layers=1)
    path = save(tmp_path / "model.gguf", *convert(folder), ["Q4_0", "Q8_0", "Q5_1"])
    expected = logits(load_decoder(path, "float32", backend=ReferenceBackend()))
    with LLM(path, backend="triton", draft="none", kv_cache_gb=0.002, threads=1) as llm:
        [reply] = llm.generate(TOKENS, SamplingParams(temperature=0, max_tokens=1, logprobs=0))
        assert backend.description in llm.settings, caplog.text
    assert reply.token_ids == [int(expected[-1].argmax())]
    assert relative_error(logits(load_decoder(path, backend=backend)), expected) < 0.02


@pytest.mark.parametrize(
    ("kind", "method", "settings"),
    [
        ("qwen2", gptq(group=64, sym=False, desc_act=True), {}),
        ("mixtral", fp8((32, 32)), {"num_local_experts": 3}),
        ("gpt_oss", mxfp4(), {"num_local_experts": 3, "num_experts_per_tok": 2}),
    ],
    ids=["gptq in activation order", "fp8 experts", "mxfp4"],
)
def test_a_quantised_checkpoint(backend, tmp_path, kind, method, settings):
    save_tiny_model(tmp_path / "source", kind, **SHAPE, **settings)
    floats = quantise(tmp_path / "source", tmp_path / "model", method)
    model = load_decoder(tmp_path / "model", backend=backend)
    ours = logits(model)
    assert relative_error(ours, logits(load_decoder(floats, backend=ReferenceBackend()))) < 0.02
    assert torch.equal(logits(model, TOKENS[4:], 4), ours[4:])


def test_the_memory_that_weights_need_is_the_gpus(backend, shallow, monkeypatch):
    with open_checkpoint(shallow) as checkpoint:
        layout = DecoderLayout(Architecture.from_folder(shallow), checkpoint, "int8")
    monkeypatch.setattr(backend, "loaded", {})
    load_decoder(shallow, "int8", backend=backend)
    taken = sum(band.weights.nbytes + band.bias.nbytes for one in backend.loaded.values() for band in one.bands)
    taken += 4 * BUCKETS[-1] * layout.config.vocab_size  # The graphs' logits.
    gpu = torch.device("cuda")
    assert layout.bytes < layout.bytes_on(gpu) == taken

    monkeypatch.setattr(DecoderLayout, "bytes_on", lambda self, _, real=DecoderLayout.bytes_on: real(self, gpu))
    monkeypatch.setattr(models, "free_memory", lambda _: models.room.WORKING_BYTES + taken - 1)
    with pytest.raises(ModelError, match=r"needs .* of memory"):
        LLM(shallow, weights="int8", backend="triton", draft="none")
