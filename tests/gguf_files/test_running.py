import json
import random
from dataclasses import replace

import numpy as np
import pytest
import safetensors.torch
import torch

from sooner import ModelError, SamplingParams
from sooner.cli.main import execute
from sooner.models.generation import GenerationDefaults
from sooner.weights.opening import open_checkpoint
from support.decoders import chain_logits, load_decoder, random_tokens, relative_error
from support.engines import Adversary
from support.gguf_files import write_gguf
from support.gguf_models import FIXED, convert, save
from support.learned import load, record_drafts
from support.tiny import save_tiny_model

TOKENS = random_tokens(random.Random(0), 90)
PARAMS = SamplingParams(temperature=1, seed=1, max_tokens=20, ignore_eos=True, logprobs=0)
MIXED = ["Q4_0", "Q8_0", "Q5_0"]
RECURRENT = {"head_dim": 32, "linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_value_head_dim": 32}
RECURRENT |= {"linear_key_head_dim": 16, "layer_types": ["linear_attention", "full_attention"]}


def assert_same_logits(path, other):
    assert relative_error(*(chain_logits(load_decoder(one), TOKENS) for one in (path, other))) < 1e-4


def text_of(reply):
    return reply.token_ids, reply.logprobs


def test_the_file_alone_chats_as_its_folder_does(converted, tmp_path):
    folder, *model = converted()
    path = save(tmp_path / "sha256-0", *model)
    ours, theirs = (load(one).chat([{"role": "user", "content": "Hi"}], PARAMS)[0] for one in (path, folder))
    assert (ours.text, ours.logprobs) == (theirs.text, theirs.logprobs)


def test_the_settings_name_the_formats_and_nothing_is_rounded_again(converted, tmp_path, caplog):
    path = save(tmp_path / "model.gguf", *converted()[1:], ["Q8_0", "Q8_0", "Q5_0"])
    plain, smaller = load(path), load(path, weights="int4")
    assert " Q8_0+Q5_0 (" in plain.settings
    assert "weights=int4 leaves" in caplog.text
    assert text_of(plain.generate(TOKENS, PARAMS)[0]) == text_of(smaller.generate(TOKENS, PARAMS)[0])


def test_as_a_draft_model(converted, tmp_path):
    folder, *model = converted()
    [plain] = load(folder).generate(TOKENS, PARAMS)
    [drafted] = load(folder, save(tmp_path / "draft.gguf", *model, ["Q8_0"])).generate(TOKENS, PARAMS)
    assert text_of(drafted) == text_of(plain)
    assert drafted.stats.accepted_tokens > 10


@pytest.mark.parametrize("kind", ["qwen3_5_text", "granitemoe"])
@pytest.mark.usefixtures("forked_ranks")
def test_a_split_file_on_two_ranks(tmp_path, kind):
    save_tiny_model(tmp_path, kind, **RECURRENT if kind == "qwen3_5_text" else {"head_dim": 16})
    path = save(tmp_path / "model.gguf", *convert(tmp_path), MIXED, per_file=9)
    [alone] = load(path).generate(TOKENS[:2], PARAMS)
    with load(path, Adversary([alone]), tensor_parallel=2) as llm:
        [drafted], [plain] = (llm.generate(TOKENS[:2], replace(PARAMS, speculate=one)) for one in (True, False))
    assert text_of(drafted) == text_of(plain)
    first = alone.token_ids[0]
    assert drafted.logprobs[0][first].logprob == pytest.approx(alone.logprobs[0][first].logprob, abs=0.02)


@pytest.mark.parametrize("as_ollama", [False, True])
def test_the_mtp_head_guesses_as_from_safetensors(tmp_path, as_ollama):
    save_tiny_model(tmp_path, "qwen3_5_text", **RECURRENT)
    metadata, body = convert(tmp_path)
    stored, torch_rng = safetensors.torch.load_file(tmp_path / "model.safetensors"), torch.Generator().manual_seed(0)
    shapes = {f"layers.0.{name.split('.layers.1.')[1]}": one.shape for name, one in stored.items() if ".1." in name}
    shapes |= {f"{name}.weight": (64,) for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")}
    shapes["fc.weight"] = (64, 128)
    head = {f"mtp.{name}": torch.randint(-9, 9, shape, generator=torch_rng) / 32 for name, shape in shapes.items()}
    safetensors.torch.save_file({name: one.clone() for name, one in (stored | head).items()}, tmp_path / "whole")
    (tmp_path / "whole").replace(tmp_path / "model.safetensors")
    model = (metadata, body | {name: one.numpy() for name, one in head.items()}) if as_ollama else convert(tmp_path)
    guesses = []
    for path in (tmp_path, save(tmp_path / "model.gguf", *model)):
        trees = record_drafts(llm := load(path, "mtp:weights=float32", draft_tokens=3))
        llm.generate(TOKENS, PARAMS)
        guesses.append([list(tree.tokens) for tree in trees.values() if tree])
    assert guesses[0] == guesses[1] != []


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0},
        {"rope_type": "yarn", "beta_fast": 8.0, "truncate": False},
    ],
    ids=lambda rope: rope["rope_type"],
)
def test_scaled_positions(tmp_path, rope):
    rope = rope | {"rope_theta": 1e4, "factor": 8.0, "original_max_position_embeddings": 64}
    save_tiny_model(tmp_path, rope_parameters=rope)
    assert_same_logits(save(tmp_path / "model.gguf", *convert(tmp_path)), tmp_path)


@pytest.mark.parametrize("kind", ["llama", "qwen3_5_moe_text"])
def test_fused_queries_keys_and_values(converted, tmp_path, kind):
    folder, metadata, tensors = converted(kind)
    for suffix in {"weight", "bias"} & {name.removeprefix("blk.1.attn_q.") for name in tensors}:
        parts = [tensors.pop(f"blk.1.attn_{part}.{suffix}") for part in "qkv"]
        tensors[f"blk.1.attn_qkv.{suffix}"] = np.concatenate(parts)
    assert_same_logits(save(tmp_path / "model.gguf", metadata, tensors), folder)


def respelled(entries, spellings):
    """What is respelled as None is left out."""
    for old, new in spellings.items():
        assert any(old in name for name in entries), old
        entries = {name.replace(old, new or old): one for name, one in entries.items() if new or old not in name}
    return entries


@pytest.mark.parametrize(
    ("kind", "keys", "added", "names"),
    [
        (
            "gpt_oss",
            {"gpt-oss.": "gptoss.", "scaling.type": None, "yarn_truncate": None},
            {"general.architecture": "gptoss"},
            {"attn_output": "attn_out", "attn_sinks.weight": "attn_sinks", "post_attention_norm": "ffn_norm"},
        ),
        (
            "ministral3",
            {"yarn_log_multiplier": "mscale_all_dim", "attention.temperature_scale": "rope.scaling_beta"},
            {"mistral3.vision.block_count": 1, "mistral3.spatial_merge_size": 2},
            {},
        ),
        (
            "qwen3_5_moe_text",
            {},
            {"qwen35moe.attention.head_count_kv": [0, 2], "qwen35moe.ssm.v_head_reordered": True},
            {"ssm_dt.bias": "ssm_dt"},
        ),
        ("lfm2", {}, {"lfm2.feed_forward_length": 12288}, {"token_embd_norm": "output_norm"}),
    ],
    ids=lambda one: one if isinstance(one, str) else "",
)
def test_ollamas_spellings(converted, tmp_path, kind, keys, added, names):
    folder, metadata, tensors = converted(kind)
    tensors = respelled(tensors, names) | {"v.patch_embed.weight": np.ones((2, 2), np.float32)}
    assert_same_logits(save(tmp_path / "blob", respelled(metadata, keys) | added, tensors), folder)


def test_ollamas_gemma_3_leaves_its_scaling_unsaid(tmp_path):
    stretched = {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "max_position_embeddings": 131072}
    save_tiny_model(tmp_path, "gemma3_text", head_dim=24, **FIXED["gemma3_text"], **stretched)
    metadata, tensors = convert(tmp_path)
    metadata = respelled(metadata, {".rope.": None, "epsilon": None}) | {"gemma3.mm.tokens_per_image": 256}
    assert_same_logits(save(tmp_path / "blob", metadata, tensors), tmp_path)


def test_stop_tokens_and_sampling_defaults(tmp_path):
    def defaults(tokens, more, ignored=()):
        metadata = {"tokenizer.ggml.tokens": list(tokens), "tokenizer.ggml.token_type": list(tokens.values())}
        return GenerationDefaults.from_folder(write_gguf(tmp_path / "model.gguf", metadata | more), ignored)

    stated = {"tokenizer.ggml.eos_token_id": 0, "tokenizer.ggml.eos_token_ids": [1]}
    tokens = {"a": 3, "b": 3, "<|end|>": 3, "<eos>": 1, "</s>": 4, "<|tool_response>": 4}
    assert defaults(tokens, stated).rules.eos_token_ids == {0, 1, 2, 5}
    assert defaults({"<|end|>": 3, "<|return|>": 3, "<|call|>": 3}, {}).rules.eos_token_ids == {1, 2}
    sampling = {"temp": 0.6, "top_k": 20, "penalty_repeat": 1.05, "mirostat": 1}
    more = {f"general.sampling.{name}": one for name, one in sampling.items()} | {"tokenizer.ggml.suppress_tokens": [3]}
    found = defaults(tokens, more, ["mirostat"])
    assert found.sampling == {"temperature": 0.6, "top_k": 20, "repetition_penalty": 1.05}
    assert found.rules.sequence_bias == {(3,): -np.inf}


def test_the_fingerprint_follows_weights_types_and_metadata_but_not_the_path(converted, tmp_path):
    _, metadata, tensors = converted()
    tuned = tensors | {"token_embd.weight": tensors["token_embd.weight"].copy()}
    tuned["token_embd.weight"][-1] += 1
    models = [(metadata, tensors), (metadata, tensors), (metadata, tuned), (metadata, tensors, ["Q8_0"])]
    found = []
    for number, model in enumerate([*models, (metadata | {"llama.rope.freq_base": 5e3}, tensors)]):
        with open_checkpoint(save(tmp_path / f"{number}.gguf", *model)) as checkpoint:
            found.append(checkpoint.fingerprint())
    assert found[0] == found[1]
    assert len(set(found)) == 4


def test_a_batch_is_not_resumed_with_other_weights_or_another_modelfile(converted, tmp_path, stores):
    _, *model = converted()
    for tag, types, system in (("a", ["Q8_0"], b"Hi"), ("b", ["Q4_0"], b"Hi"), ("c", ["Q8_0"], b"Ho")):
        content = save(tmp_path / "model.gguf", *model, types).read_bytes()
        stores.pull(f"library/tiny/{tag}", model=content, system=system)
    (prompts := tmp_path / "prompts.jsonl").write_text('{"prompt": "a", "max_tokens": 2}')
    flags = ["--input", str(prompts), "--output", str(tmp_path / "replies.jsonl"), "--threads", "1"]
    assert [execute(["run", f"tiny:{tag}", *flags]) for tag in "aabc"] == [0, 0, 1, 1]


def test_a_drafter_is_trained_for_it(converted, tmp_path):
    _, metadata, tensors = converted()
    tensors["token_embd.weight"] = tensors["token_embd.weight"] * 40  # A token then follows from the one before it.
    target, rng = save(tmp_path / "model.gguf", metadata, tensors, MIXED), random.Random(0)
    prompts = ["".join(rng.choices("abcdefgh", k=4)) + rng.choice("?!.") for _ in range(40)]
    (data := tmp_path / "prompts.jsonl").write_text("\n".join(json.dumps({"prompt": prompt}) for prompt in prompts))
    flags = ["--raw", "--max-tokens", 16, "--temperature", 0, "--epochs", 4, "--threads", 1]
    flags += ["--batch-tokens", 128, "--learning-rate", 0.02, "--kv-cache-gb", 0.05]
    assert execute([*map(str, ["train", target, "--data", data, "--out", tmp_path / "out", *flags])]) == 0
    greedy = replace(PARAMS, temperature=0)
    plain, drafted = (load(target, *one).generate(prompts[:8], greedy) for one in ([], [tmp_path / "out"]))
    assert [*map(text_of, drafted)] == [*map(text_of, plain)]
    assert sum(one.stats.accepted_tokens for one in drafted) > sum(one.stats.steps for one in drafted)


def test_a_table_in_a_second_file(converted, tmp_path):
    folder, metadata, tensors = converted("gemma4_text")
    table = {(name := "per_layer_token_embd.weight"): tensors.pop(name)}
    path = save(tmp_path / "no-ple-model.gguf", metadata, tensors)
    save(tmp_path / "ple-other.gguf", metadata | {"general.name": "other"}, table)
    with pytest.raises(ModelError, match=r"lacks the table.*ple-\*\.gguf"):
        load(path)
    with pytest.raises(ModelError, match="only a vocabulary or a table"):
        load(save(tmp_path / "ple-F32.gguf", metadata, table))
    assert_same_logits(path, folder)
    save(tmp_path / "ple-zeros.gguf", metadata, {name: 0 * table[name]})
    with pytest.raises(ModelError, match="both hold a table"):
        load(path)
    assert_same_logits(path.rename(tmp_path / "no-ple-F32.gguf"), folder)
