"""Every kind of drafter and of model through the engine. Without a GPU, a simulated one shows who would wait for it."""

import contextlib
import itertools
from dataclasses import replace

import pytest
import safetensors.torch
import torch
import transformers

from sooner import LLM, SamplingParams
from sooner.backends.gpu import backend
from sooner.models import footprint, gpu_check
from sooner.models.registry import families
from sooner.weights import room
from support.engines import Adversary
from support.learned import KINDS, record_drafts, save_drafter
from support.simulated_device import DEVICE, SimulatedDevice
from support.tiny import VOCAB_SIZE, save_tiny_model, tiny_settings

LINEAR, SLIDING, FULL = "linear_attention", "sliding_attention", "full_attention"
# The interpreter costs by the program, and so by the head and the tile.
SMALL = {"intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
RECURRENT = SMALL | {"linear_num_key_heads": 1, "linear_num_value_heads": 1, "linear_key_head_dim": 8}
RECURRENT |= {"linear_value_head_dim": 8, "num_hidden_layers": 2, "layer_types": [LINEAR, FULL]}
PROMPTS = [list(b"abcabcabcabcabcabc"), list(b"abcabcabcabcabcax")]
# So hot that the noise, which drafters share, makes some guesses of random weights right. The logprobs show each bit.
PARAMS = [SamplingParams(temperature=3, seed=seed, max_tokens=6, logprobs=1, ignore_eos=True) for seed in (0, 1)]


@pytest.fixture
def on_device(device):
    """Loads a model for the block. Also gives the names of the functions that have since waited for the device."""

    @contextlib.contextmanager
    def loaded(model, *drafts, **options):
        options = {"draft": ["none", *drafts], "kv_cache_gb": 0.002, "threads": 1, "max_batch": 2} | options
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(gpu_check, "find_fault", lambda *_: None)
            with SimulatedDevice(patch) if device.type == "cpu" else contextlib.nullcontext() as simulated:
                llm, waits = LLM(model, backend="triton", **options), simulated.waits if simulated else []
                waits.clear()
                yield llm, waits
        assert llm._engine.speculator.ensemble.faults == 0

    return loaded


def save_with_mtp(folder):
    save_tiny_model(folder, "qwen3_5_text", **RECURRENT)
    tensors, generator = safetensors.torch.load_file(folder / "model.safetensors"), torch.Generator().manual_seed(0)
    head = {f"layers.0.{name.partition('.layers.1.')[2]}": one for name, one in tensors.items() if ".layers.1." in name}
    norms = ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
    head |= {f"{name}.weight": torch.randn(64, generator=generator) / 4 for name in norms}
    head["fc.weight"] = torch.randn(64, 128, generator=generator) / 11
    tensors |= {f"mtp.{name}": one for name, one in head.items()}
    safetensors.torch.save_file({name: one.clone() for name, one in tensors.items()}, folder / "new")
    (folder / "new").replace(folder / "model.safetensors")
    return folder, "mtp:"


def save_with_assistant(folder):
    settings = families()["gemma4_text"][0].samples["shared"] | SMALL | {"final_logit_softcapping": None}
    settings |= {"num_hidden_layers": 2, "layer_types": [SLIDING, FULL], "num_kv_shared_layers": 0, "sliding_window": 5}
    save_tiny_model(folder / "target", "gemma4_text", **settings)
    settings |= {"num_kv_shared_layers": 2, "use_double_wide_mlp": False, "hidden_size_per_layer_input": 0}
    text = {"model_type": "gemma4_text", **tiny_settings("gemma4_text", **settings), "vocab_size_per_layer_input": 0}
    clusters = {"use_ordered_embeddings": True, "num_centroids": 37, "centroid_intermediate_top_k": 33}
    config = transformers.AutoConfig.for_model(
        "gemma4_assistant", text_config=text, backbone_hidden_size=64, **clusters
    )
    assistant, generator = transformers.AutoModelForCausalLM.from_config(config), torch.Generator().manual_seed(1)
    for name, tensor in assistant.state_dict().items():
        if name.endswith("token_ordering"):
            tensor.copy_(torch.randperm(VOCAB_SIZE, generator=generator))
        else:
            tensor.normal_(*(0, tensor.shape[-1] ** -0.5) if tensor.ndim > 1 else (1, 0.2), generator=generator)
    assistant.save_pretrained(folder / "assistant")
    return folder / "target", f"{folder / 'assistant'}:"


def save_experts(folder):
    mixture = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 24, "num_hidden_layers": 1}
    save_tiny_model(folder, "qwen3_moe", **SMALL, **mixture)
    return folder, f"{folder}:"


def save_with_ngrams(folder):
    [settings] = families()["qwen4_moe_text"][0].samples.values()
    save_tiny_model(folder, "qwen4_moe_text", **settings | RECURRENT | {"num_experts": 2, "hc_count": 2})
    return folder, f"{folder}:"


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    """By name: a model, and its drafter up to the settings."""
    saved = {"mtp": save_with_mtp, "assistant": save_with_assistant, "experts": save_experts}
    saved = {name: save(tmp_path_factory.mktemp(name)) for name, save in (saved | {"ngrams": save_with_ngrams}).items()}
    save_tiny_model(dense := tmp_path_factory.mktemp("dense"), num_hidden_layers=1, intermediate_size=64)
    for kind in KINDS:
        drafter = save_drafter(tmp_path_factory.mktemp(kind), kind, num_target_layers=None)
        saved[kind] = dense, f"{drafter}:layers=[0,0,1],"
    return saved | {"recurrent": (saved["mtp"][0], f"{saved['mtp'][0]}:")}


def preempt_in_step(llm, number):
    scheduler, steps = llm._engine.scheduler, itertools.count(1)
    schedule = scheduler.schedule

    def preempting(seconds):
        if next(steps) == number:
            scheduler._preempt(scheduler.running[-1])
        return schedule(seconds)

    scheduler.schedule = preempting


@pytest.mark.parametrize("name", ["mtp", "experts", "assistant"])
def test_same_text_with_trees_prefix_hits_and_preemption(on_device, pairs, name):
    model, drafter = pairs[name]
    with on_device(model) as (llm, _):
        plain = llm.generate(PROMPTS, PARAMS)
    with on_device(model, Adversary(plain, 4), f"{drafter}weights=int8", draft_tokens=5, chunk_size=11) as (llm, waits):
        llm.generate(PROMPTS[0], replace(PARAMS[0], max_tokens=1))
        preempt_in_step(llm, 2)
        replies = llm.generate(PROMPTS, PARAMS)
    assert [(one.token_ids, one.logprobs) for one in replies] == [(one.token_ids, one.logprobs) for one in plain]
    stats = [reply.stats for reply in replies]
    assert 2 < sum(one.accepted_tokens for one in stats) < sum(one.drafted_tokens for one in stats)
    assert [one.cached_tokens for one in stats] == [16, 16]
    assert sum(one.preemptions for one in stats) == 1
    assert set(waits) <= {"_download", "on_host"}, "only tokens and the logprobs' rows are fetched"


@pytest.mark.parametrize("name", [*KINDS, "mtp", "assistant"])
def test_a_drafter_is_counted_as_the_gpu_keeps_it(on_device, pairs, monkeypatch, name):
    counted, bands, pack = [], [], backend.pack
    monkeypatch.setattr(footprint, "_LOGIT_BYTES", 0)
    monkeypatch.setattr(room, "check_weights_fit", lambda _, needed, *__: counted.append(needed))
    monkeypatch.setattr(backend, "pack", lambda *given: bands.extend((matrix := pack(*given)).bands) or matrix)
    model, drafter = pairs[name]
    with on_device(model, f"{drafter}weights=int8"):
        taken = sum(band.weights.nbytes + band.bias.nbytes for band in bands)
    assert taken <= counted[0] <= 1.1 * taken


@pytest.mark.parametrize("name", [*KINDS, "mtp", "assistant", "recurrent", "ngrams"])
def test_drafters_guess_as_on_the_reference(device, on_device, pairs, name):
    model, drafter = pairs[name]
    drafter, params = f"{drafter}weights=float32,tree=false", SamplingParams(temperature=1, seed=1, max_tokens=5)
    reference = LLM(
        model, backend="reference", device="cpu", draft=["none", drafter], draft_tokens=3, kv_cache_gb=0.002
    )
    expected = record_drafts(reference)
    with on_device(model, drafter, draft_tokens=3) as (llm, waits):
        trees, [reply] = record_drafts(llm), llm.generate([3, 4, 5], params)
    assert reply.token_ids == reference.generate([3, 4, 5], params)[0].token_ids
    assert trees.keys() == expected.keys()
    assert max(map(len, trees.values())) == 3
    for key, tree in trees.items():
        assert tree.tokens == expected[key].tokens
        assert tree.probs == pytest.approx(expected[key].probs, rel=1e-2)
    # To look up n-grams, the host needs each guess as soon as it is drawn.
    drafting = sum(map(len, trees.values())) if name == "ngrams" else len(trees)
    assert device.type == "cuda" or waits == ["_download"] * (1 + reply.stats.steps + drafting)


@pytest.mark.parametrize(
    ("options", "changes"),
    [
        ({"draft_tokens": 2}, {"repetition_penalty": 1.3, "prompt_logprobs": 1}),
        ({"draft_tokens": 2, "verifier": "rejection"}, {}),
        ({"draft_tokens": 2, "verifier": "block"}, {}),
    ],
)
def test_what_the_host_judges_is_fetched_first(on_device, pairs, options, changes):
    model, drafter = pairs["eagle"]
    with on_device(model, f"{drafter}weights=float32", **options) as (llm, _):
        [reply] = llm.generate([3, 4, 5], replace(PARAMS[0], max_tokens=3, **changes))
    assert reply.finish_reason == "length"
    assert reply.stats.drafted_tokens > 0


def test_the_simulated_device_is_as_strict_as_a_real_one(monkeypatch):
    with SimulatedDevice(monkeypatch) as simulated:
        here, there = torch.ones(2), torch.ones(2, device=DEVICE)
        for wrong in (lambda: there + here, (there * 2).numpy, lambda: here[there.long()]):
            with pytest.raises(AssertionError):
                wrong()
        assert not simulated.waits
        assert there[[0]].cpu().numpy() == here.to(DEVICE).sum().item() / 2
        assert len(simulated.waits) == 4
