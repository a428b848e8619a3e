"""Every sample of every family either runs right on the GPU kernels, or is refused with its gaps named."""

import random

import pytest
import torch

from sooner import LLM, OptionError
from sooner.backends.base import AttentionSpec, KvSpec, Norm, Rope, Segment
from sooner.backends.gpu.coverage import missing_operations
from sooner.backends.reference import ReferenceBackend
from sooner.models.architecture import Architecture
from sooner.models.devices import explain_gpu_gaps
from sooner.models.registry import families
from support.decoders import load_decoder, random_tokens, relative_error
from support.tiny import save_tiny_model

SAMPLES = [(kind, name) for kind, (family, _) in families().items() for name in family.samples or ["plain"]]
ALWAYS_COVERED = {"llama", "mistral", "qwen2", "qwen3"}
TOKENS = random_tokens(random.Random(0), 26)


def logits(folder, backend):
    """Of a text that is longer than the samples' windows, and then of a tree far later, on keys of zeros."""
    model, pages = load_decoder(folder, backend=backend, pages=8), range(8)
    for layer in model._kv.layers:
        layer.zero_()
    segments = [Segment.chain(pages, 0, TOKENS[:23], 3), Segment(pages, 100, TOKENS[23:], [-1, 0, 0], 3, is_long=True)]
    return torch.cat([model.forward([segment]).cpu().clone() for segment in segments])


@pytest.mark.parametrize(("kind", "name"), SAMPLES)
def test_a_family_runs_right_or_is_refused(backend, tmp_path, kind, name):
    save_tiny_model(tmp_path, kind, **families()[kind][0].samples.get(name, {}))
    if gaps := explain_gpu_gaps(Architecture.from_folder(tmp_path)):
        assert kind not in ALWAYS_COVERED, gaps
        with pytest.raises(OptionError) as refusal:
            LLM(tmp_path, backend="triton", kv_cache_gb=0.002)
        assert gaps in str(refusal.value)
    else:
        assert relative_error(logits(tmp_path, backend), logits(tmp_path, ReferenceBackend())) < 3e-4


ROPE, NORM = Rope((1.0, 0.5)), Norm(torch.ones(4), 1e-6)


@pytest.mark.parametrize(
    ("rope", "changes", "gap"),
    [
        (None, {}, "RoPE turns"),
        (Rope((1.0,)), {}, "RoPE turns"),
        (Rope((1.0, 0.5), 1.0, 8, (0.5, 0.2)), {}, "LongRoPE"),
        (ROPE, {"sinks": torch.zeros(1)}, "sinks"),
        (ROPE, {"projections": "keys_as_values"}, "shared"),
        (ROPE, {"projections": "none", "query_norm": NORM}, "shared"),
        (ROPE, {"query_norm": NORM}, "alone"),
        (ROPE, {"key_norm": NORM}, "alone"),
        (ROPE, {"value_norm": NORM}, "normed values"),
        (ROPE, {"scales": (1.0, 2.0)}, "position"),
    ],
)
def test_each_gap_in_attention_is_named_by_itself(rope, changes, gap):
    """The kernels would pass over most of these in silence, and in a sample one gap can hide another."""
    spec, caches = AttentionSpec(**{"cache": 0, "scales": (1.0,)} | changes), [KvSpec(1, 1, 4, torch.float32)]
    [named] = missing_operations(lambda ops: ops.attention(ops.input(12), rope and ops.rotations(rope), spec), caches)
    assert gap in named
