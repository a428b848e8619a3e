"""A model's own MTP head, against transformers' layer. A misread head would still give the right text."""

import random

import pytest
import safetensors.torch
import torch
from torch.nn import functional
from transformers.modeling_layers import MtpLayer

from sooner import LLM, ModelError, SamplingParams
from sooner.cli.main import execute
from sooner.cli.speculative_config import apply_speculative_config
from sooner.models.architecture import Architecture
from sooner.models.layout import DecoderLayout
from sooner.models.registry import families
from sooner.replies import tokens_per_step
from sooner.weights.opening import open_checkpoint
from support.decoders import random_tokens, relative_error
from support.engines import Adversary
from support.learned import learned_of, load
from support.tiny import save_tiny_model

PUBLISHED = {
    "enorm.": "pre_fc_norm_embedding.",
    "hnorm.": "pre_fc_norm_hidden.",
    "eh_proj.": "fc.",
    "mtp_block.": "layers.0.",
    "post_norm.": "norm.",
}
PROMPT = random_tokens(random.Random(0), 40)
PARAMS = SamplingParams(temperature=1, seed=1, max_tokens=30, ignore_eos=True)


class WithHead(torch.nn.Module):
    def __init__(self, folder, kind, **changes):
        super().__init__()
        [settings] = families()[kind][0].samples.values()
        self.folder, self.model = folder, save_tiny_model(folder, kind, **settings | changes)
        config, base = self.model.config, self.model.model
        self.head = MtpLayer(config, type(base.layers[0]), type(base.norm), config.layer_types.index("full_attention"))
        generator = torch.Generator().manual_seed(1)
        for parameter in self.head.parameters():
            spread = parameter.shape[-1] ** -0.5 if parameter.ndim > 1 else 0.3
            torch.nn.init.normal_(parameter, 0, spread, generator=generator)

    def states(self, tokens):
        return self.model.model(tokens, use_cache=False).last_hidden_state

    def next_states(self, tokens, states):
        """Each token comes with the state before it."""
        embedded, positions = self.model.model.embed_tokens(tokens), torch.arange(tokens.shape[1])[None]
        rotations = self.model.model.rotary_emb(embedded, positions.expand(3, len(tokens), -1))
        mask = torch.full((tokens.shape[1],) * 2, -torch.inf).triu(1)[None, None]
        return self.head(embedded, states, rotations, mask, positions, None)

    @torch.no_grad()
    def logits_below(self, text, path):
        tokens = torch.tensor([[*text, *path]])
        states = self.states(tokens[:, : len(text) - 1])
        for end in range(len(text), tokens.shape[1] + 1):
            last = self.next_states(tokens[:, 1:end], states)[:, -1:]
            states = torch.cat([states, last], dim=1)
        return self.model.lm_head(last)[0, 0]

    def save(self):
        self.model.save_pretrained(self.folder)
        tensors = safetensors.torch.load_file(path := self.folder / "model.safetensors")
        for name, tensor in self.head.state_dict().items():
            own = next(one for one in PUBLISHED if name.startswith(one))
            tensors[f"mtp.{PUBLISHED[own]}{name.removeprefix(own)}"] = tensor
        safetensors.torch.save_file({name: one.clone() for name, one in tensors.items()}, path.with_name("new"))
        path.with_name("new").replace(path)
        return self.folder


@pytest.mark.parametrize("kind", ["qwen3_5_text", "qwen3_5_moe_text"])
def test_its_logits_are_the_oracles_over_steps_with_partly_accepted_trees(tmp_path, kind):
    oracle = WithHead(tmp_path, kind)
    [plain] = load(oracle.save()).generate(PROMPT, PARAMS)
    llm, seen = load(tmp_path, Adversary([plain]), "mtp:weights=float32", draft_tokens=30, chunk_size=17), []
    drafter = learned_of(llm)
    expand = drafter._expand

    def recording(level, logits, lookahead):
        paths = [(one.context.tokens[:], one.tree.tokens_to(node)) for one, nodes in level.items() for node in nodes]
        seen.append((*paths[-1], logits[-1].clone()))
        expand(level, logits, lookahead)

    drafter._expand = recording
    [reply] = llm.generate(PROMPT, PARAMS)
    assert reply.token_ids == plain.token_ids
    assert 5 < reply.stats.accepted_tokens < reply.stats.drafted_tokens
    assert len({len(text) for text, _, _ in seen}) > 4
    assert max(len(path) for _, path, _ in seen) > 1
    for text, path, logits in seen:
        assert relative_error(logits, oracle.logits_below(text, path)) < 1e-3


def sentences(rng, count, length):
    """Each letter follows from the two before it, so a guess needs both the token and the state."""
    rows = [[rng.randrange(7), rng.randrange(1, 7)] for _ in range(count)]
    for row in rows:
        while len(row) < length:
            row.append((row[-1] + 4 * row[-2]) % 7)
    return torch.tensor(rows) + ord("a")


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    both = WithHead(tmp_path_factory.mktemp("fitted"), "qwen3_5_text", num_hidden_layers=2, full_attention_interval=2)
    with torch.no_grad():
        for name, parameter in both.model.named_parameters():
            if "norm" in name and "linear_attn" not in name:
                parameter.zero_()
    optimiser, rng = torch.optim.Adam(both.parameters(), lr=0.004), random.Random(0)
    for _ in range(150):
        tokens = sentences(rng, 16, 16)
        states, loss = both.states(tokens[:, :-1]), 0
        for depth in range(3):
            states = both.next_states(tokens[:, depth:-1], states[:, :-1]) if depth else states
            loss += functional.cross_entropy(both.model.lm_head(states[:, 1:]).mT, tokens[:, depth + 2 :])
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    return both.save()


def speed(llm):
    prompts = sentences(random.Random(1), 4, 4).tolist()
    replies = llm.generate(prompts, SamplingParams(temperature=0, max_tokens=12))
    assert [one.prompt_token_ids + one.token_ids for one in replies] == sentences(random.Random(1), 4, 16).tolist()
    return tokens_per_step([reply.stats for reply in replies])


@pytest.mark.parametrize("ranks", [1, 2])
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
