"""A model's own MTP head, against transformers' layer. A misread head would still give the right text."""

import random

import pytest
import safetensors.torch
import torch
from torch.nn import functional
from transformers.masking_utils import create_compression_mask
from transformers.modeling_layers import MtpLayer, MtpLayerHC

from sooner import LLM, ModelError, SamplingParams
from sooner.cli.main import execute
from sooner.cli.speculative_config import apply_speculative_config
from sooner.models.architecture import Architecture
from sooner.models.layout import DecoderLayout
from sooner.models.registry import families
from sooner.weights.opening import open_checkpoint
from support.decoders import random_tokens, relative_error
from support.engines import Adversary
from support.kv_store import assert_guesses_alike_after_a_hit
from support.learned import load, record_logits
from support.lora import save_adapter
from support.quantised import gptq, quantise
from support.tiny import save_tiny_model
from support.toy_language import fit, speed

PUBLISHED = {
    "enorm.": "pre_fc_norm_embedding.",
    "hnorm.": "pre_fc_norm_hidden.",
    "eh_proj.": "fc.",
    "e_proj.": "fc_embedding.",
    "h_proj.": "fc_hidden.",
    "mtp_block.": "layers.0.",
    "post_norm.": "norm.",
    "hyper_connection_mixer.": "hyper_connection_mixer.",
}
PROMPT = random_tokens(random.Random(0), 40)
PARAMS = SamplingParams(temperature=1, seed=1, max_tokens=30, ignore_eos=True)


class WithHead(torch.nn.Module):
    def __init__(self, folder, kind, **changes):
        super().__init__()
        [settings] = families()[kind][0].samples.values()
        self.folder, self.model = folder, save_tiny_model(folder, kind, **settings | changes)
        config, base = self.model.config, self.model.model
        self.head = self.make_head(config, base)
        generator = torch.Generator().manual_seed(1)
        for parameter in self.head.parameters():
            spread = parameter.shape[-1] ** -0.5 if parameter.ndim > 1 else 0.3
            torch.nn.init.normal_(parameter, 0, spread, generator=generator)

    def make_head(self, config, base):
        return MtpLayer(config, type(base.layers[0]), type(base.norm), config.layer_types.index("full_attention"))

    def read(self, states):
        return self.model.lm_head(states)

    def guess(self, states):
        return self.model.lm_head(states)

    def states(self, tokens):
        return self.model.model(tokens, use_cache=False).last_hidden_state

    def next_states(self, tokens, states):
        """Each token comes with the state before it."""
        embedded, positions = self.model.model.embed_tokens(tokens), torch.arange(tokens.shape[1])[None]
        rotations = self.model.model.rotary_emb(embedded, positions.expand(3, len(tokens), -1))
        return self.run_head(embedded, states, rotations, positions)

    def run_head(self, embedded, states, rotations, positions):
        mask = torch.full((embedded.shape[1],) * 2, -torch.inf).triu(1)[None, None]
        return self.head(embedded, states, rotations, mask, positions, None)

    @torch.no_grad()
    def logits_below(self, text, path):
        tokens = torch.tensor([[*text, *path]])
        states = self.states(tokens[:, : len(text) - 1])
        for end in range(len(text), tokens.shape[1] + 1):
            last = self.next_states(tokens[:, 1:end], states)[:, -1:]
            states = torch.cat([states, last], dim=1)
        return self.guess(last)[0, 0]

    def save(self):
        self.model.save_pretrained(self.folder)
        tensors = safetensors.torch.load_file(path := self.folder / "model.safetensors")
        for name, tensor in self.head.state_dict().items():
            own = next(one for one in PUBLISHED if name.startswith(one))
            tensors[f"mtp.{PUBLISHED[own]}{name.removeprefix(own)}"] = tensor
        safetensors.torch.save_file({name: one.clone() for name, one in tensors.items()}, path.with_name("new"))
        path.with_name("new").replace(path)
        return self.folder


class WithStreamsHead(WithHead):
    """Its states are the streams that the model's mixer, or the head's own, is given."""

    def make_head(self, config, base):
        norm, mixer = type(base.hyper_connection_mixer.hc_norm), type(base.hyper_connection_mixer)
        return MtpLayerHC(config, type(base.layers[0]), norm, mixer, config.layer_types.index("indexed_attention"))

    def read(self, states):
        return self.model.lm_head(self.model.model.hyper_connection_mixer(states))

    def guess(self, states):
        return self.model.lm_head(self.head.hyper_connection_mixer(states))

    def states(self, tokens):
        return streams_in(self.model.model, lambda: self.model.model(tokens, use_cache=False))

    def run_head(self, embedded, states, rotations, positions):
        mask = create_compression_mask(
            config=self.model.config, inputs_embeds=embedded, attention_mask=None, cache=None
        )
        return streams_in(self.head, lambda: self.head(embedded, states, rotations, mask, positions, None))


def streams_in(module, run):
    seen = []
    with module.hyper_connection_mixer.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs)):
        run()
    return seen[0]


def with_head(folder, kind, **changes):
    return (WithStreamsHead if kind.startswith("qwen4") else WithHead)(folder, kind, **changes)


@pytest.mark.parametrize("kind", ["qwen3_5_text", "qwen3_5_moe_text", "qwen4_moe_text"])
def test_its_logits_are_the_oracles_over_steps_with_partly_accepted_trees(tmp_path, kind):
    oracle = with_head(tmp_path, kind)
    [plain] = load(oracle.save()).generate(PROMPT, PARAMS)
    llm = load(tmp_path, Adversary([plain]), "mtp:weights=float32", draft_tokens=30, chunk_size=17)
    seen = record_logits(llm)
    [reply] = llm.generate(PROMPT, PARAMS)
    assert reply.token_ids == plain.token_ids
    assert 5 < reply.stats.accepted_tokens < reply.stats.drafted_tokens
    assert len({len(text) for text, _, _ in seen}) > 4
    assert max(len(path) for _, path, _ in seen) > 1
    for text, path, logits in seen:
        assert relative_error(logits, oracle.logits_below(text, path)) < 1e-3


def save_fitted(folder, kind):
    both = with_head(folder, kind, num_hidden_layers=2, full_attention_interval=2)
    with torch.no_grad():
        for name, parameter in both.model.named_parameters():
            if "norm" in name and "linear_attn" not in name:
                parameter.zero_()

    def loss_of(tokens):
        states = both.states(tokens[:, :-1])
        loss = functional.cross_entropy(both.read(states[:, 1:]).mT, tokens[:, 2:])
        for depth in (1, 2):
            states = both.next_states(tokens[:, depth:-1], states[:, :-1])
            loss += functional.cross_entropy(both.guess(states[:, 1:]).mT, tokens[:, depth + 2 :])
        return loss

    fit(both, loss_of)
    return both.save()


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    return save_fitted(tmp_path_factory.mktemp("fitted"), "qwen3_5_text")


def test_a_fitted_head_on_streams_guesses_right(tmp_path):
    assert speed(load(save_fitted(tmp_path, "qwen4_text"), "mtp:tree=false", draft_tokens=3)) > 3


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.usefixtures("forked_ranks")
def test_a_head_that_was_fitted_to_a_toy_language_guesses_right(fitted, ranks):
    assert speed(load(fitted, "mtp:tree=false", draft_tokens=3, tensor_parallel=ranks)) > 3


def test_auto_finds_it_and_other_names_leave_it_out(fitted):
    def drafters(**options):
        return LLM(fitted, threads=1, kv_cache_gb=0.1, **options).settings.partition("drafters: ")[2]

    assert drafters() == drafters(draft="mtp") == "prediction, suffix, recycle, mtp"
    assert drafters(draft="suffix") == "suffix"
    assert drafters(draft="mtp", verifier="rejection") == "mtp"
    apply_speculative_config({"method": "mtp", "num_speculative_tokens": 2}, flags := {})
    assert flags == {"draft": ["mtp"], "max_draft_tokens": 2}
    for model, draft in (("org/target/", "mtp"), ("org/target@main", "mtp"), ("org/assistant", "org/assistant")):
        apply_speculative_config({"method": "mtp", "model": model}, flags := {}, "org/target")
        assert flags == {"draft": [draft]}


def test_auto_leaves_it_out_where_only_the_model_fits(fitted, monkeypatch):
    with open_checkpoint(fitted) as checkpoint:
        room = DecoderLayout(Architecture.from_folder(fitted), checkpoint, "auto").bytes
    monkeypatch.setattr("sooner.weights.room.fits", lambda needed, available: needed <= room)
    assert LLM(fitted, kv_cache_gb=0.1).settings.endswith("recycle")
    with pytest.raises(ModelError, match="GB of memory"):
        LLM(fitted, draft="mtp")


def test_the_check_command_covers_it(fitted, capsys):
    assert execute(["check", str(fitted), "--max-tokens", "8", "--threads", "1", "--raw"]) == 0
    assert "\nmtp " in capsys.readouterr().out


def test_a_model_without_one_is_named(tmp_path):
    WithHead(tmp_path, "qwen3_5_text")
    assert "mtp" not in LLM(tmp_path, kv_cache_gb=0.1).settings.partition("drafters")[2]
    with pytest.raises(ModelError, match="holds no MTP head"):
        LLM(tmp_path, draft="mtp")


def test_a_head_that_does_not_fit_stops_only_those_who_ask_for_it(tmp_path, caplog):
    both = WithHead(tmp_path, "qwen3_5_text")
    both.head.mtp_block.mlp.up_proj = torch.nn.Linear(64, 8, bias=False)
    assert "mtp" not in LLM(both.save(), kv_cache_gb=0.1).settings.partition("drafters")[2]
    assert "without its MTP head: mtp.layers.0.mlp.up_proj.weight" in caplog.text
    with pytest.raises(ModelError, match=r"up_proj\.weight .* has shape"):
        LLM(tmp_path, draft="mtp")


def test_a_quantised_head_guesses_as_its_weights_do_beside_an_adapter(tmp_path):
    oracle = with_head(tmp_path / "whole", "qwen3_5_text")
    twin = quantise(oracle.save(), tmp_path / "quantised", gptq(desc_act="apart"))
    save_adapter(oracle.model, lora := tmp_path / "adapter", target_modules=["q_proj", "lm_head"])
    guesses = []
    for folder, weights in ((tmp_path / "quantised", "int8"), (twin, "float32")):
        llm = load(folder, f"mtp:weights={weights}", weights="float32", lora=lora)
        seen = record_logits(llm)
        llm.generate(PROMPT, PARAMS)
        guesses.append(seen[0][-1])
    assert 0 < relative_error(*guesses) < 0.05


@pytest.mark.parametrize("kind", ["qwen3_5_text", "qwen4_moe_text"])
def test_it_guesses_alike_after_a_hit_in_the_kv_store(tmp_path, kind):
    model = with_head(tmp_path / "model", kind, max_position_embeddings=512).save()
    assert_guesses_alike_after_a_hit(model, tmp_path, draft="auto", kv_cache_gb=0.05)
