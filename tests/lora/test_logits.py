"""Each of PEFT's settings, and each kind of base, against PEFT."""

import copy
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from sooner import ModelError, SamplingParams
from sooner.backends.quantise import INT4, round_weights
from sooner.loading.sharing import Sharing
from sooner.models.registry import families
from support.decoders import relative_error
from support.engines import Adversary
from support.gguf_models import convert, save
from support.learned import load
from support.lora import TOKENS, logits_of, our_logits, save_adapter
from support.quantised import fp8, gptq, mxfp4, quantise
from support.tiny import save_tiny_wrapper

QUERIES = {"target_modules": ["q_proj"]}
TABLES = {"target_modules": ["embed_tokens", "lm_head", "up_proj"]}
SETTINGS = {
    "patterns": {"rank_pattern": {"k_proj": 40, r"1\.mlp\..*": 1}, "alpha_pattern": {"layers.0.mlp.up_proj": 20}},
    "rslora": {"use_rslora": True, "rank_pattern": {"v_proj": 9}},
    "some modules": {"target_modules": ["v_proj", "up_proj"], "layers_to_transform": [1]},
    "dora": {"use_dora": True},
    "dora on some": {"use_dora": True, "target_modules": ["k_proj", "gate_proj"]},
    "biases": {"bias": "all", **QUERIES},
    "tables": TABLES,
    "embedding": {"target_modules": ["embed_tokens"]},
    "embedding, kept tied": {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
    "saved embedding": {"modules_to_save": ["embed_tokens", "input_layernorm", "o_proj"], **QUERIES},
    "saved head": {"modules_to_save": ["lm_head"], **QUERIES},
    "saved embedding, kept tied": {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True, **QUERIES},
    "tokens": {"trainable_token_indices": [*{*TOKENS[:5]}], **QUERIES},
}


def error_of_change(ours, our_base, theirs, their_base):
    return float(((ours - our_base) - (theirs - their_base)).norm() / (theirs - their_base).norm())


@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize("name", SETTINGS)
def test_settings(base, tmp_path, name, is_tied):
    folder, module = base(attention_bias=True, mlp_bias=True, tie_word_embeddings=is_tied)
    expected = logits_of(save_adapter(module, tmp_path, **SETTINGS[name]))
    assert relative_error(logits_of(module), expected) > 0.02
    assert relative_error(our_logits(folder, lora=tmp_path), expected) < 2e-4


@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize("backend", ["auto", "reference", "transformers"])
def test_added_tokens(base, tmp_path, is_tied, backend):
    module = copy.deepcopy(base(tie_word_embeddings=is_tied)[1])
    module.resize_token_embeddings(270, mean_resizing=False)
    adapted, tokens = save_adapter(module, tmp_path, trainable_token_indices=[268, 269]), [*TOKENS, 268, 265, 269]
    assert relative_error(our_logits(tmp_path, tokens, backend=backend), logits_of(adapted, tokens)) < 2e-4


@pytest.mark.parametrize("backend", ["auto", "transformers"])
def test_beside_the_weights_and_with_a_copy_of_their_config(base, adapter, tmp_path, backend):
    shutil.copytree(adapter[0], tmp_path, dirs_exist_ok=True)
    shutil.copy(base()[0] / "config.json", tmp_path)
    assert relative_error(our_logits(tmp_path, backend=backend), logits_of(adapter[1])) < 2e-4
    shutil.copytree(base(seed=1)[0], tmp_path, dirs_exist_ok=True)
    expected = logits_of(transformers.AutoModelForCausalLM.from_pretrained(tmp_path))
    assert relative_error(our_logits(tmp_path, backend=backend, lora=tmp_path), expected) < 2e-4
    with pytest.raises(ModelError, match="holds both weights and an adapter; set lora=none"):
        our_logits(tmp_path, backend=backend)
    assert our_logits(tmp_path, backend=backend, lora="none").equal(our_logits(base(seed=1)[0], backend=backend))


def test_unsloths_notes_change_nothing(adapter, tmp_path):
    config = shutil.copytree(adapter[0], tmp_path / "noted") / "adapter_config.json"
    config.write_text(config.read_text().replace("{", '{"unsloth_training_method": "qlora",', 1))
    assert our_logits(config.parent).equal(our_logits(adapter[0]))


def test_a_wrappers_other_towers_are_passed_over(tmp_path):
    settings = next(iter(families()["gemma3_text"][0].samples.values())) | {"final_logit_softcapping": None}
    module = save_tiny_wrapper(tmp_path / "base", "gemma3", "gemma3_text", **settings)
    adapted = save_adapter(module, tmp_path / "adapter")
    assert any("vision_tower" in name for name in load_file(tmp_path / "adapter/adapter_model.safetensors"))
    assert relative_error(our_logits(tmp_path / "adapter"), logits_of(adapted)) < 2e-4


def test_experts_one_by_one(base, tmp_path):
    """As PEFT saved them while transformers had a module for each."""
    folder, module = base("mixtral", num_local_experts=3)
    adapted = save_adapter(module, tmp_path, target_modules=[], target_parameters=["experts.down_proj"])
    stored, apart = load_file(tmp_path / "adapter_model.safetensors"), {}
    for name, tensor in stored.items():
        for expert in range(3):
            own = tensor[3 * expert : 3 * expert + 3] if "lora_A" in name else tensor[:, expert::3]
            apart[name.replace("mlp.experts", f"block_sparse_moe.experts.{expert}.w2")] = own.contiguous().clone()
    save_file(apart, tmp_path / "adapter_model.safetensors")
    assert relative_error(our_logits(folder, lora=tmp_path), logits_of(adapted)) < 2e-4


@pytest.mark.parametrize(
    ("kind", "method"),
    [("phi3", fp8((32, 32))), ("llama", gptq(desc_act="apart")), ("gpt_oss", mxfp4())],
    ids=["fp8", "gptq", "mxfp4"],
)
@pytest.mark.parametrize("use_dora", [False, True])
def test_over_quantised_safetensors(base, tmp_path, kind, method, use_dora):
    folder, _ = base(kind, **{"head_dim": 16, "num_local_experts": 4} if kind == "gpt_oss" else {})
    module = transformers.AutoModelForCausalLM.from_pretrained(quantise(folder, tmp_path / "base", method))
    expected = logits_of(save_adapter(module, lora := tmp_path / "adapter", spread=1, use_dora=use_dora))
    assert relative_error(our_logits(tmp_path / "base", lora=lora, weights="float32"), expected) < 2e-4
    ours = our_logits(tmp_path / "base", lora=lora)
    assert error_of_change(ours, logits_of(module), expected, logits_of(module)) < (1e-3 if kind == "phi3" else 0.15)
    assert torch.equal(our_logits(tmp_path / "base", lora=lora, chunk=3, threads=2), ours)


@pytest.mark.parametrize("kind", ["llama", "phi3"])
def test_over_gguf(base, tmp_path, kind):
    """The converter reorders Llama's queries and keys."""
    folder, module = base(kind)
    expected = logits_of(save_adapter(module, lora := tmp_path / "adapter", spread=1))
    for name, types, tolerance in (("F32", (), 1e-3), ("Q8_0", ["Q8_0"], 0.1)):
        save(path := tmp_path / f"{name}.gguf", *convert(folder), types)
        assert error_of_change(our_logits(path, lora=lora), logits_of(module), expected, logits_of(module)) < tolerance


def test_a_change_below_the_weights_last_bit_is_kept(base, tmp_path, monkeypatch):
    monkeypatch.setenv("SOONER_KERNELS", "portable")  # It does not round the inputs to bfloat16.
    folder, module = base(dtype=torch.bfloat16, num_hidden_layers=1)
    module = copy.deepcopy(module).float()
    adapted = save_adapter(module, tmp_path, spread=2e-4, target_modules=["gate_proj", "up_proj", "down_proj"])
    ours = our_logits(folder, lora=tmp_path), our_logits(folder)
    assert error_of_change(*ours, logits_of(adapted), logits_of(module)) < 0.05


@pytest.mark.parametrize(("weights", "dtype"), [("int8", torch.int8), ("int4", INT4)])
def test_over_rounded_weights_with_guesses(base, adapter, weights, dtype):
    folder, params = base()[0], SamplingParams(temperature=1, seed=1, max_tokens=20, ignore_eos=True, logprobs=0)
    rounded = copy.deepcopy(adapter[1]).requires_grad_(False)
    for name, weight in rounded.named_parameters():
        if weight.ndim == 2 and "lora" not in name:
            weight.copy_(round_weights(weight, torch.int8 if "lm_head" in name else dtype)[:, : weight.shape[1]])
    with rounded.disable_adapter():
        without = logits_of(rounded)
    assert (
        error_of_change(our_logits(folder, lora=adapter[0], weights=weights), without, logits_of(rounded), without)
        < 0.2
    )
    with load(folder, lora=adapter[0], weights=weights) as llm:
        [plain] = llm.generate(TOKENS, params)
    with load(folder, Adversary([plain]), folder, lora=adapter[0], weights=weights, draft_tokens=8) as llm:
        [drafted] = llm.generate(TOKENS, params)
    assert drafted.stats.accepted_tokens
    assert (drafted.token_ids, drafted.logprobs) == (plain.token_ids, plain.logprobs)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("phi3", {"use_dora": True}),
        ("mixtral", {"target_modules": ["embed_tokens", "lm_head", "o_proj", "v_proj", "w1", "w2", "w3"]}),
    ],
)
@pytest.mark.usefixtures("forked_ranks")
def test_two_ranks(base, tmp_path, kind, settings):
    expected = logits_of(save_adapter(base(kind)[1], tmp_path, **settings))
    assert relative_error(our_logits(tmp_path, tensor_parallel=2), expected) < 2e-4


def test_engines_that_share_matrices_keep_their_adapters_apart(base, tmp_path):
    (folder, module), sharing = base(), Sharing()
    for seed in range(2):
        settings = {"target_modules": ["up_proj"], "modules_to_save": ["lm_head"], "seed": seed}
        expected = logits_of(save_adapter(module, lora := tmp_path / str(seed), **settings))
        assert relative_error(our_logits(folder, lora=lora, sharing=sharing), expected) < 2e-4
    assert relative_error(our_logits(folder, sharing=sharing), logits_of(module)) < 2e-4
