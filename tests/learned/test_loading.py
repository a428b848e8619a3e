"""Layouts are recognised, and whatever does not fit is named."""

import json
from pathlib import Path

import pytest
import safetensors.torch
import torch

from sooner import LLM, ModelError, OptionError, SamplingParams
from support.learned import GEOMETRY, KINDS, learned_of, load, random_tensors, record_drafts, save_drafter
from support.tiny import save_tiny_model


def drafts(target, drafter):
    llm = load(target, drafter)
    trees = record_drafts(llm)
    llm.generate("a prompt", SamplingParams(temperature=0, seed=0, max_tokens=5))
    assert all(trees.values())
    return trees


def test_the_layouts_of_eagle_agree(target, tmp_path):
    tensors = random_tensors("eagle")
    expected = drafts(target, save_drafter(tmp_path / "original", "eagle"))
    renamed = dict.fromkeys(tensors) | {
        name.replace("midlayer", "layers.0"): tensor for name, tensor in tensors.items()
    }
    deepspec = save_drafter(
        tmp_path / "deepspec",
        "eagle",
        renamed,
        architectures=["Qwen3Eagle3Model"],
        target_layer_ids=[1, 3, 4],
        num_hidden_layers=40,
    )
    pickled = save_drafter(tmp_path / "pickled", "eagle")
    (pickled / "model.safetensors").unlink()
    torch.save(tensors, pickled / "pytorch_model.bin")
    assert drafts(target, deepspec) == drafts(target, pickled) == expected
    for setting in ("layers=[1,3,4]", "rope_theta=500"):
        assert drafts(target, f"{pickled}:{setting}") != expected


@pytest.mark.parametrize(
    ("kind", "settings", "layers", "assumed"),
    [
        ("eagle", {}, (2, 4, 5), "rope_theta=10000, layers=[2,4,5]"),
        ("eagle", {"rope_theta": 9, "eagle_aux_hidden_state_layer_ids": [0, 3, 8]}, (0, 3, 8), None),
        ("eagle", {"rope_theta": 9, "eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 3, 4]}}, (2, 4, 5), None),
        (
            "eagle",
            {"rope_theta": 9, "eagle_config": {"eagle_aux_hidden_state_layer_ids": [2, 4, 5]}},
            (2, 4, 5),
            "layers=[2,4,5]",
        ),
        ("dflash", {}, (1, 4, 7), None),
        ("dspark", {}, (1, 4, 7), None),
    ],
)
def test_layer_ids_and_what_is_assumed(target, tmp_path, caplog, kind, settings, layers, assumed):
    llm = load(target, save_drafter(tmp_path, kind, **settings))
    assert learned_of(llm).network.config.feature_layers == layers
    assert f"hidden states {list(layers)}" in llm.settings
    assert (f"assumes {assumed};" in caplog.text) if assumed else not caplog.text


def test_deepspecs_dflash_predicts_from_the_anchor(target, tmp_path):
    heads = {name: None for name in random_tensors("dspark") if "head." in name and "lm_head" not in name}
    drafter = learned_of(
        load(target, save_drafter(tmp_path, "dspark", heads, markov_rank=0, enable_confidence_head=False))
    )
    assert (drafter.network.kind, drafter.depth) == ("DFlash", 5)


def test_an_eagle_without_a_head_uses_the_models(target, tmp_path, caplog):
    stored = safetensors.torch.load_file(target / "model.safetensors")
    head = stored.get("lm_head.weight", stored["model.embed_tokens.weight"])
    with_head, without = (
        save_drafter(tmp_path / name, "eagle", {"lm_head.weight": own, "d2t": None, "t2d": None}, draft_vocab_size=None)
        for name, own in (("with", head), ("without", None))
    )
    assert drafts(target, without) == drafts(target, with_head)
    assert caplog.text.count("that it shares the model's lm_head") == 1


def test_norm_output_has_two_meanings(target, tmp_path, caplog):
    plain = drafts(target, save_drafter(tmp_path / "plain", "eagle"))
    assert drafts(target, save_drafter(tmp_path / "specforge", "eagle", norm_output=True)) == plain
    assert "SpecForge's meaning" in caplog.text
    norms = {f"fc_norm.{part}.weight": torch.ones(64) for part in range(3)}
    raw, normed = (
        drafts(target, save_drafter(tmp_path, "eagle", norms, fc_norm=True, norm_output=on)) for on in (False, True)
    )
    assert raw != normed


def test_the_layouts_of_dspark_agree(target, tmp_path):
    keys = ("mask_token_id", "target_layer_ids", "markov_rank", "markov_head_type", "confidence_head_with_markov")
    nested = {key: KINDS["dspark"][key] for key in keys}
    nested |= {"projector_type": "dspark", "attention_mode": "gqa", "confidence_head_alpha": 1.0, "unset": None}
    specforge = dict.fromkeys(keys) | {"dflash_config": nested, "enable_confidence_head": None}
    counted = {"num_target_layers": 3, "target_num_hidden_layers": 8}
    expected = drafts(target, save_drafter(tmp_path / "deepspec", "dspark"))
    for name, settings in (("specforge", specforge), ("counted", counted)):
        assert drafts(target, save_drafter(tmp_path / name, "dspark", **settings)) == expected


@pytest.mark.parametrize("kind", KINDS)
def test_every_missing_tensor_is_named(target, tmp_path, kind):
    for name in random_tensors(kind).keys() - {"t2d", "embed_tokens.weight", *["lm_head.weight"] * (kind == "dspark")}:
        with pytest.raises(ModelError, match=f"lacks the tensor .*{name.removeprefix('midlayer.')}"):
            load(target, save_drafter(tmp_path, kind, {name: None}))


@pytest.mark.parametrize(
    ("kind", "tensors", "settings", "phrase"),
    [
        ("eagle", {"fc.weight": torch.zeros(64, 384)}, {}, "384 features, but 3 layers of hidden size 64"),
        ("eagle", {}, {"target_hidden_size": 128}, "hidden size of 128, not 64"),
        ("eagle", {}, {"vocab_size": 32000}, "vocabulary of 32000, not 259"),
        ("eagle", {"d2t": 2 * torch.arange(130)}, {}, "d2t that does not map"),
        ("eagle", {"d2t": torch.zeros(130).long()}, {}, "disagree"),
        (
            "eagle",
            {"midlayer.hidden_norm.weight": None},
            {"draft_vocab_size": None},
            "EAGLE-1 or EAGLE-2 is not supported",
        ),
        ("eagle", {}, {"speculators_model_type": "peagle"}, "peagle is not supported"),
        ("eagle", {}, {"hidden_act": "gelu"}, "activation 'gelu'"),
        ("eagle", {}, {"eagle_config": {"use_aux_hidden_state": False}}, "use_aux_hidden_state=false"),
        ("eagle", {}, {"rope_scaling": "yarn"}, "RoPE parameters must be an object"),
        ("eagle", {}, {"draft_vocab_size": "130"}, "draft_vocab_size must be"),
        ("dspark", {}, {"markov_rank": "12"}, "markov_rank must be"),
        ("dspark", {}, {"target_num_hidden_layers": 36}, "layer count of 36, not 8"),
        ("dspark", {}, {"dflash_config": {"attention_mode": "mla"}}, "attention_mode='mla'"),
        ("dspark", {}, {"dflash_config": {"markov_head_type": "rnn"}}, "rnn head is not supported"),
        ("dflash", {}, {"dflash_config": {"projector_type": "domino"}}, "projector_type='domino'"),
        ("dflash", {}, {"num_target_layers": 36}, "layer count of 36, not 8"),
        ("dflash", {"layers.0.attention_conv.weight": torch.zeros(1)}, {}, "layers.0.attention_conv.weight"),
        ("dflash", {}, {"dflash_config": {"markov_depth": 2}}, "dflash_config.markov_depth"),
        ("dflash", {}, {"architectures": ["DFlyDraftModel"]}, "dfly is not supported"),
        ("dflash2", {}, {"conv_group_size": 24}, "conv_group_size must divide"),
        ("dflash2", {"layers.1.mlp_conv.base_kernel": None}, {}, "lacks the tensor layers.1.mlp_conv.base_kernel"),
        ("dspark", {}, {"target_layer_ids": [1, 9, 17]}, "the model has 8 layers"),
        ("dspark", {}, {"markov_head_type": "rnn"}, "rnn head is not supported"),
        ("dspark", {}, {"mask_token_id": 151669}, "mask_token_id 151669"),
        ("dspark", {}, {"block_size": "big"}, "block_size must be"),
    ],
)
def test_refusals(target, tmp_path, kind, tensors, settings, phrase):
    with pytest.raises(ModelError, match=phrase) as error:
        load(target, save_drafter(tmp_path, kind, tensors, **settings))
    assert "; " in str(error.value)


def test_a_pickles_code_is_not_run(target, tmp_path):
    class Touching:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    (tmp_path / "config.json").write_text(json.dumps(GEOMETRY | KINDS["eagle"]))
    torch.save({"fc.weight": Touching()}, tmp_path / "pytorch_model.bin")
    with pytest.raises(ModelError, match="more than tensors"):
        load(target, tmp_path)
    assert not (tmp_path / "ran").exists()


def test_drafters_in_the_wrong_place(target, drafter):
    with pytest.raises(ModelError, match="is a drafter, not a language model"):
        LLM(drafter)
    with pytest.raises(ModelError, match="needs the native decoder"):
        load(target, drafter, backend="transformers")
    with pytest.raises(OptionError, match="layers and rope_theta are for"):
        load(target, f"{target}:layers=[1]")


def test_two_drafters_in_half_precision_and_nan(tmp_path, caplog):
    save_tiny_model(target := tmp_path / "target", num_hidden_layers=8, dtype=torch.bfloat16)
    halves = {
        name: tensor.half() if tensor.is_floating_point() else tensor
        for name, tensor in random_tensors("eagle").items()
    }
    eagle, broken = save_drafter(tmp_path / "eagle", "eagle", halves), save_drafter(tmp_path / "broken", "dflash")
    tensors = safetensors.torch.load_file(broken / "model.safetensors")
    save_drafter(broken, "dflash", {"norm.weight": tensors["norm.weight"] * torch.nan})
    params = SamplingParams(seed=1, max_tokens=60)
    [reply], [plain] = (load(target, *drafts).generate("hi", params) for drafts in ([eagle, broken], []))
    assert (reply.token_ids, list(reply.stats.accepted_by)) == (plain.token_ids, ["eagle"])
    assert "broken gave logits that are not finite" in caplog.text
