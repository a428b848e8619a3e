import copy

import pytest
import torch
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from sooner import LLM, SamplingParams
from sooner.errors import OptionError
from sooner.layers.rope import read_rope
from support.architectures import greedy
from support.tiny import save_tiny_model

LLAMA3 = {"rope_type": "llama3", "factor": 6.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 3.0, "original_max_position_embeddings": 4096}


@pytest.mark.parametrize("head_dim", [16, 80, 128])
@pytest.mark.parametrize(
    "stored",
    [
        {},
        {"rope_theta": 100000, "rope_scaling": None},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}},
        {"rope_theta": 5e5, "rope_parameters": {"rope_type": "default", "rope_theta": 1e6}},
        {"rope_theta": 5e5, "rope_scaling": {"type": "linear", "factor": 3.0}},
        {"rope_theta": 5e5, "rope_scaling": LLAMA3 | {"original_max_position_embeddings": 8192}},
        {"rope_parameters": LLAMA3},
        {"rope_theta": 1e6, "rope_scaling": YARN},
        {"rope_scaling": {"type": "yarn", "factor": 4.0}},
        {"rope_parameters": YARN | {"factor": None}},
        {"rope_parameters": YARN | {"factor": 1.0}},
        {"rope_parameters": YARN | {"attention_factor": 1.7}},
        {"rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 1.3}},
        {"rope_parameters": YARN | {"mscale": 0.7}},
        {"rope_parameters": YARN | {"beta_fast": 16, "beta_slow": 2, "truncate": False}},
        {"rope_parameters": YARN | {"beta_fast": 4, "beta_slow": 4, "truncate": False}},
        {"rope_parameters": YARN, "original_max_position_embeddings": 512},
    ],
    ids=str,
)
def test_frequencies_are_those_of_transformers(stored, head_dim):
    """Its powers are sometimes a last bit off the nearest float, and not alike on all processors."""
    config = LlamaConfig(head_dim=head_dim, max_position_embeddings=32768, **copy.deepcopy(stored))
    expected = LlamaRotaryEmbedding(config)
    rope = read_rope(stored, head_dim, 32768)
    frequencies = torch.tensor(rope.inverse_frequencies)
    assert torch.allclose(frequencies, expected.inv_freq, rtol=4e-7, atol=0)
    assert (frequencies != expected.inv_freq).sum() <= 1 + head_dim / 32
    assert rope.scale == pytest.approx(expected.attention_scaling, rel=1e-15)


@pytest.mark.parametrize(
    ("stored", "cause"),
    [
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "type 'dynamic'"),
        ({"rope_scaling": {"type": "linear"}}, "factor must be a number"),
        ({"rope_scaling": LLAMA3 | {"high_freq_factor": 1}}, "high_freq_factor"),
        ({"rope_scaling": "yarn"}, "must be an object"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 1e6}}}, "each type of layer"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"rope_theta": 0}, "rope_theta"),
    ],
)
def test_what_cannot_be_run_is_named(stored, cause):
    with pytest.raises(OptionError, match=cause):
        read_rope(stored, 16, 512)


def test_attn_factor_scales_what_yarn_would_choose():
    """As in DeepSeek-R1-0528-Qwen3-8B, whose makers chose it to cancel YaRN's scale."""
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
    rope = read_rope({"rope_scaling": yarn | {"attn_factor": 0.8782488562869419}}, 128, 131072)
    assert rope.scale == pytest.approx(1.0)
    assert rope.inverse_frequencies == read_rope({"rope_scaling": yarn}, 128, 131072).inverse_frequencies


@pytest.mark.parametrize("backend", ["auto", "transformers"])
def test_attn_factor_reaches_the_text(tmp_path, backend):
    prompt, yarn = list(b"a prompt"), {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
    meant = save_tiny_model(tmp_path / "meant", rope_parameters=yarn | {"attention_factor": 0.5 / 0.8782488562869419})
    unscaled = save_tiny_model(tmp_path / "stored", rope_parameters=yarn | {"attn_factor": 0.5})
    llm = LLM(tmp_path / "stored", backend=backend, threads=1, kv_cache_gb=0.01)
    [reply] = llm.generate(prompt, SamplingParams(temperature=0, max_tokens=12, ignore_eos=True))
    assert greedy(unscaled, prompt, 12) != reply.token_ids == greedy(meant, prompt, 12)
