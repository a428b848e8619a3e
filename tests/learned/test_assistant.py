"""Gemma 4's assistant, against transformers'. A misread one would still give the right text."""

import json
import random
from dataclasses import replace

import pytest
import torch
import transformers
from torch.nn import functional

from sooner import LLM, ModelError, OptionError, SamplingParams
from sooner.cli.main import execute
from sooner.finding.stores import Stored
from sooner.loading.catalogue import describe
from sooner.loading.pairing import find_drafters
from sooner.models.registry import families
from support.decoders import random_tokens, relative_error
from support.engines import Adversary
from support.kv_store import assert_guesses_alike_after_a_hit
from support.learned import load, record_drafts, record_logits
from support.tiny import VOCAB_SIZE, save_tiny_model, tiny_settings
from support.toy_language import fit, speed

PROMPT = random_tokens(random.Random(0), 90)
PARAMS = SamplingParams(temperature=1, seed=1, max_tokens=40, ignore_eos=True, logprobs=0)
SLIDING, FULL = "sliding_attention", "full_attention"
CLUSTERED = {"use_ordered_embeddings": True, "num_centroids": 37, "centroid_intermediate_top_k": 9}


class Pair(torch.nn.Module):
    def __init__(self, folder, kind="gemma4_text", sample="shared", **outer):
        super().__init__()
        settings = families()[kind][0].samples[sample] | {"final_logit_softcapping": None}
        self.target, self.folder = folder / "target", folder / "assistant"
        self.model = save_tiny_model(self.target, kind, **settings)
        own = {"hidden_size": 48, "num_attention_heads": 2, "num_hidden_layers": 3, "num_kv_shared_layers": 3}
        own |= {"layer_types": [SLIDING, SLIDING, FULL], "use_double_wide_mlp": False, "enable_moe_block": False}
        own |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
        text = {"model_type": kind, **tiny_settings(kind, **settings | own)}
        config = transformers.AutoConfig.for_model(
            kind.replace("text", "assistant"), text_config=text, backbone_hidden_size=64, **outer
        )
        self.assistant = transformers.AutoModelForCausalLM.from_config(config).eval()
        generator = torch.Generator().manual_seed(1)
        for name, tensor in self.assistant.state_dict().items():
            if name.endswith("token_ordering"):
                tensor.copy_(torch.randperm(VOCAB_SIZE, generator=generator))
            else:
                tensor.normal_(*(0, tensor.shape[-1] ** -0.5) if tensor.ndim > 1 else (1, 0.2), generator=generator)

    def read(self, tokens):
        return self.model(tokens, output_hidden_states=True, return_shared_kv_states=True, use_cache=False)

    def guesses(self, read, length, paths):
        """The logits after each of the paths' tokens, the first of which follows `length` tokens that were read."""
        first = {FULL: 0, SLIDING: max(length + 1 - self.model.config.sliding_window, 0)}
        shared = {
            kind: [one[:, :, first[kind] : length] for one in both] for kind, both in read.shared_kv_states.items()
        }
        states = read.hidden_states[-1][:, length - 1 : length]
        for tokens in paths.T:
            inputs = torch.cat([self.model.get_input_embeddings()(tokens[:, None]), states], dim=2)
            step = self.assistant(inputs_embeds=inputs, position_ids=torch.tensor([[length]]), shared_kv_states=shared)
            states = step.last_hidden_state
            yield step.logits[:, 0]

    def save(self):
        self.model.save_pretrained(self.target)
        self.assistant.save_pretrained(self.folder)
        return self


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    return Pair(tmp_path_factory.mktemp("pair")).save()


@pytest.mark.parametrize(
    ("kind", "sample", "outer", "options"),
    [
        ("gemma4_text", "shared", CLUSTERED, {}),
        ("gemma4_text", "shared", CLUSTERED, {"tensor_parallel": 2}),
        ("gemma4_text", "experts", {"tie_word_embeddings": False}, {}),
        ("gemma4_unified_text", "dense", {}, {"backend": "reference"}),
    ],
)
@pytest.mark.usefixtures("forked_ranks")
def test_its_logits_are_the_oracles_over_steps_with_partly_accepted_trees(tmp_path, kind, sample, outer, options):
    pair = Pair(tmp_path, kind, sample, **outer).save()
    [plain] = load(pair.target).generate(PROMPT, PARAMS)
    drafts = Adversary([plain]), f"{pair.folder}:weights=float32"
    with load(pair.target, *drafts, draft_tokens=30, chunk_size=17, **options) as llm:
        seen = record_logits(llm)
        [reply] = llm.generate(PROMPT, PARAMS)
    assert reply.token_ids == plain.token_ids
    assert 5 < reply.stats.accepted_tokens < reply.stats.drafted_tokens
    assert len({len(text) for text, _, _ in seen}) > 4
    assert max(len(path) for _, path, _ in seen) > 1
    with torch.no_grad():
        read = pair.read(torch.tensor([PROMPT + plain.token_ids]))
        for text, path, logits in seen:
            *_, [expected] = pair.guesses(read, len(text) - 1, torch.tensor([[text[-1], *path]]))
            scored = expected > expected.min() if outer == CLUSTERED else expected.isfinite()
            assert torch.equal(logits.isfinite(), scored)
            assert relative_error(logits[scored], expected[scored]) < 5e-3


@pytest.mark.parametrize("verifier", ["match", "rejection"])
def test_drafts_are_equal_alone_batched_and_cached_while_windows_move(pair, verifier):
    prompts, params = (
        [PROMPT, PROMPT[:33], PROMPT[:1]],
        [replace(PARAMS, seed=seed, max_tokens=70) for seed in range(3)],
    )
    llm = load(pair.target, pair.folder, verifier=verifier, draft_tokens=9, chunk_size=7)
    assert llm._engine.scheduler.paging.window_pool
    trees = record_drafts(llm)
    for prompt, own in zip(prompts, params, strict=True):
        llm.generate(prompt, replace(own, cache_salt=str(own.seed)))
    alone = dict(trees)
    assert len([tree for tree in alone.values() if tree]) > 60
    for cached in (0, 80):
        trees.clear()
        replies = llm.generate(prompts, params)
        assert (replies[0].stats.cached_tokens, trees) == (cached, alone)
    if verifier == "match":
        assert [one.logprobs for one in replies] == [
            one.logprobs for one in load(pair.target).generate(prompts, params)
        ]


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    pair, rng = Pair(tmp_path_factory.mktemp("fitted"), "gemma4_unified_text", "dense"), random.Random(0)

    def loss_of(tokens):
        read, length = pair.read(tokens[:, :-1]), rng.randrange(3, 13)
        loss = functional.cross_entropy(read.logits[:, 1:].mT, tokens[:, 2:])
        for depth, logits in enumerate(pair.guesses(read, length, tokens[:, length : length + 3]), 1):
            loss += functional.cross_entropy(logits, tokens[:, length + depth]) / 3
        return loss

    with torch.no_grad():
        for name, parameter in pair.named_parameters():
            if name.endswith("q_norm.weight"):  # Gemma's scores are not scaled, and sharp attention is slow to learn.
                parameter.fill_(0.25)
    fit(pair, loss_of, steps=300)
    return pair.save()


def test_one_that_was_fitted_to_a_toy_language_guesses_right(fitted):
    assert speed(load(fitted.target, f"{fitted.folder}:tree=false", draft_tokens=3)) > 3


def test_the_check_command_covers_it(pair, capsys):
    flags = ["--draft", pair.folder, "--max-tokens", 8, "--threads", 1, "--kv-cache-gb", 0.1]
    assert execute([*map(str, ["check", pair.target, *flags])]) == 0
    assert "First guesses of assistant that pass" in capsys.readouterr().out


def test_misuse_is_named(pair, target):
    with pytest.raises(ModelError, match="drafts for Gemma 4, not Llama"):
        load(target, pair.folder)
    with pytest.raises(ModelError, match="is a drafter, not a language model"):
        LLM(pair.folder)
    with pytest.raises(OptionError, match="layers and rope_theta are for"):
        load(pair.target, f"{pair.folder}:layers=[1]")


@pytest.mark.parametrize(
    ("outer", "inner", "cause"),
    [
        ({"backbone_hidden_size": 128}, {}, "hidden size of 128, not 64"),
        ({}, {"num_key_value_heads": 1}, "KV heads"),
        ({}, {"enable_moe_block": True}, "enable_moe_block"),
        ({}, {"num_hidden_layers": 1, "layer_types": [FULL]}, "KV heads|has shape"),
        ({"use_ordered_embeddings": True, "num_centroids": 64}, {}, "must divide its vocabulary"),
        (CLUSTERED, {}, "lacks the tensor masked_embedding"),
    ],
)
def test_a_misfit_is_named(pair, tmp_path, outer, inner, cause):
    config = json.loads((pair.folder / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | outer | {"text_config": config["text_config"] | inner}))
    (tmp_path / "model.safetensors").symlink_to(pair.folder / "model.safetensors")
    with pytest.raises(ModelError, match=cause):
        load(pair.target, tmp_path)


def test_it_is_listed_as_a_drafter_of_its_target(pair, target):
    entries = [describe(Stored(path.name, "Hub", path, 1)) for path in (pair.target, target, pair.folder)]
    assert list(find_drafters(entries, entries[2:]).values()) == [["assistant"], []]


def test_it_guesses_alike_after_a_hit_in_the_kv_store(pair, tmp_path):
    assert_guesses_alike_after_a_hit(pair.target, tmp_path, draft=["none", pair.folder])
