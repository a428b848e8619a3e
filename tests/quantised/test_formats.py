"""Each method's weights against its own dequantiser's, and the logits against transformers' on those."""

import itertools
import random
from dataclasses import replace

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from sooner import SamplingParams
from sooner.backends.block_formats import BlockFormat
from sooner.backends.reference import ReferenceBackend
from sooner.cli.main import execute
from sooner.models.registry import families
from sooner.weights.opening import open_checkpoint
from support.decoders import chain_logits, load_decoder, random_tokens, relative_error
from support.engines import Adversary
from support.learned import load
from support.quantised import awq, compressed, compressed_in_activation_order, fp8, gptq, mxfp4, quantise
from support.tiny import save_tiny_model

TOKENS = random_tokens(random.Random(0), 40)
PACKED, BYTES, FLOATS = "pack-quantized", "int-quantized", "float-quantized"
FUSED_EXPERTS = r".*(experts\.\w+_proj|put_linear\.weight)"
CASES = {
    "fp8 blocks": ("llama", fp8((16, 32))),
    "fp8 powers of two": ("llama", fp8((32, 64), scale_fmt="ue8m0")),
    "fp8 tensors": ("ministral3", fp8(None, activation_scheme="static")),
    "fp8 experts": ("mixtral", fp8((32, 32))),
    "fp8 fused experts": ("granitemoe", fp8((64, 32), FUSED_EXPERTS)),
    "fp8 rows": ("phi3", compressed(FLOATS, type="float", strategy="channel")),
    "fp8 one scale": ("llama", compressed(FLOATS, type="float", strategy="tensor")),
    "fp8 ragged blocks": ("llama", compressed(FLOATS, type="float", strategy="block", block_structure=[128, 128])),
    "mxfp4": ("gpt_oss", mxfp4()),
    "w8a8": ("llama", compressed(BYTES, strategy="channel")),
    "w8a8 asymmetric": ("llama", compressed(BYTES, strategy="channel", symmetric=False)),
    "w4a16": ("mixtral", compressed(PACKED, num_bits=4, group_size=32)),
    "w4a16 asymmetric": ("phi3", compressed(PACKED, num_bits=4, group_size=96, symmetric=False)),
    "w4a16 activation order": ("llama", compressed_in_activation_order()),
    "several groups": (
        "llama",
        compressed(PACKED, r".*(k_proj|up_proj|lm_head)\.weight", torch.float16, strategy="channel", symmetric=False),
        compressed(FLOATS, r".*v_proj\.weight", torch.float32, type="float", strategy="channel"),
        compressed(PACKED, r".*(0\..*_proj|embed_tokens)\.weight", num_bits=4, group_size=32),
    ),
    "awq": ("qwen2", awq()),
    "awq experts": ("mixtral", awq(96)),
    "gptq": ("qwen2", gptq(group=64)),
    "gptq asymmetric": ("phi3", gptq(sym=False)),
    "gptq second format": ("llama", gptq(sym=False, format="gptq_v2", group=-1)),
    "gptq 8 bits": ("mixtral", gptq(8, sym=False)),
    "gptq activation order": ("qwen2", gptq(group=64, sym=False, desc_act=True)),
    "gptq several orders": ("llama", gptq(desc_act="apart")),
}
_SHAPE = {"hidden_size": 96, "intermediate_size": 192, "head_dim": 24, "vocab_size": 264}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    root = tmp_path_factory.mktemp("quantised")

    def make(case):
        kind, *methods = CASES[case]
        if not (root / kind).exists():
            save_tiny_model(root / kind, kind, **_SHAPE, **{"num_local_experts": 4} if kind == "gpt_oss" else {})
        if not (root / case).exists():
            quantise(root / kind, root / case, *methods)
        return root / case, root / f"{case}-floats"

    return make


def logits_of(folder):
    module = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    with torch.no_grad():
        return module(torch.tensor([TOKENS])).logits[0]


def typical_error(ours, theirs):
    """A value that rounds the other way may change a row's experts, and with them all later rows."""
    return ((ours - theirs).norm(dim=1) / theirs.norm(dim=1)).quantile(0.2)


@pytest.mark.parametrize("case", CASES)
def test_weights_and_logits(made, case):
    folder, twin = made(case)
    expected = load_file(twin / "model.safetensors")
    with open_checkpoint(folder) as checkpoint:
        assert set(checkpoint.names) == set(expected)
        quantised = [name for name in expected if isinstance(checkpoint.dtype(name), BlockFormat)]
        assert len(quantised) >= 2
        for name in quantised:
            weight = expected[name].mT if case == "mxfp4" else expected[name]
            assert torch.equal(checkpoint.read(name, weight.shape), weight), name
    model, exact, theirs = load_decoder(folder), load_decoder(folder, "float32"), logits_of(twin)
    assert relative_error(chain_logits(exact, TOKENS), theirs) < 2e-4
    # The integer kernels round their inputs. In a random model, attention magnifies that.
    alone = (torch.cat([chain_logits(one, [token]) for token in TOKENS[:10]]) for one in (model, exact))
    assert typical_error(*alone) < 0.04
    ours = chain_logits(model, TOKENS)
    assert typical_error(ours, theirs) < (2e-4 if case.startswith("fp8") else 0.1)
    assert torch.equal(chain_logits(load_decoder(folder, threads=2), TOKENS, chunk=3), ours)
    assert typical_error(chain_logits(load_decoder(folder, backend=ReferenceBackend()), TOKENS), ours) < 0.05


@pytest.mark.parametrize("case", ["fp8 ragged blocks", "awq", "gptq activation order", "mxfp4"])
@pytest.mark.usefixtures("forked_ranks")
def test_two_ranks_and_guesses(made, case):
    folder, twin = made(case)
    params = SamplingParams(temperature=1, seed=1, max_tokens=12, ignore_eos=True, logprobs=0, prompt_logprobs=0)
    with load(folder, tensor_parallel=2) as llm:
        [plain] = llm.generate(TOKENS, params)
    expected = logits_of(twin).log_softmax(1)[range(len(TOKENS) - 1), TOKENS[1:]]
    ours = torch.tensor([one[token].logprob for one, token in zip(plain.prompt_logprobs[1:], TOKENS[1:], strict=True)])
    assert (ours - expected).abs().median() < 0.12
    params = replace(params, prompt_logprobs=None)
    with load(folder) as llm:
        [alone] = llm.generate(TOKENS, params)
    with load(folder, Adversary([alone]), draft_tokens=6) as llm:
        [drafted] = llm.generate(TOKENS, params)
    assert drafted.stats.accepted_tokens
    assert (drafted.token_ids, drafted.logprobs) == (alone.token_ids, alone.logprobs)


def test_a_draft_model_keeps_its_stored_weights(made):
    folder, twin = made("gptq activation order")
    with load(twin, folder, draft_tokens=3) as llm:
        [reply] = llm.generate(TOKENS, SamplingParams(temperature=0, max_tokens=24, ignore_eos=True))
    assert reply.stats.accepted_tokens > 0.8 * reply.stats.steps
    with load(folder, weights="int4") as llm:
        assert "GPTQ4" in llm.settings


def test_a_table_of_ngrams_in_fp8(tmp_path):
    [settings] = families()["qwen4_exp_text"][0].samples.values()
    save_tiny_model(tmp_path / "whole", "qwen4_exp_text", **settings)
    twin = quantise(tmp_path / "whole", folder := tmp_path / "fp8", fp8(None, r".*o_proj\.weight"))
    for path in (folder / "model.safetensors", twin / "model.safetensors"):
        tensors = load_file(path)
        for name in [name for name in tensors if ".shard_" in name]:
            codes = (tensors[name] * 64).to(torch.float8_e4m3fn)
            scale = {name.partition("shard_")[0] + "weight_scale": torch.tensor([1 / 64])}
            tensors |= {name: codes} | scale if path.parent == folder else {name: codes.float() / 64}
        save_file(tensors, path)
    assert relative_error(chain_logits(load_decoder(folder), TOKENS), logits_of(twin)) < 2e-4
    load(folder).close()


def test_a_drafter_is_trained_for_a_quantised_head_and_embedding(made, tmp_path, monkeypatch):
    scores = itertools.count(1)  # One step teaches nothing, and only a drafter that improves is written.
    monkeypatch.setattr("sooner.train.lessons.FeatureLessons.score", lambda *_: next(scores))
    (data := tmp_path / "data.jsonl").write_text("".join(f'{{"prompt": "{word}"}}\n' for word in "abcdefgh"))
    flags = ["--out", tmp_path / "drafter", "--raw", "--max-tokens", 6, "--epochs", 1, "--kv-cache-gb", 0.01]
    folder, twin = made("several groups")
    assert execute([*map(str, ["train", folder, "--data", data, "--threads", 1, *flags])]) == 0
    start = load_file(tmp_path / "drafter.work/start/model.safetensors")
    ids = start["d2t"] + torch.arange(len(start["d2t"])) if "d2t" in start else slice(None)
    assert torch.equal(start["lm_head.weight"], load_file(twin / "model.safetensors")["lm_head.weight"][ids])
