"""Settings that are not honoured, and tensors that contradict them."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from sooner import ModelError
from support.learned import load
from support.quantised import awq, compressed, fp8, gptq, quantise
from support.tiny import save_tiny_model

QUERIES = "model.layers.0.self_attn.q_proj"
W4 = compressed("pack-quantized", num_bits=4, group_size=32, symmetric=False)


def compressed_with(**weights):
    return W4[1] | {"config_groups": {"group": {"weights": W4[1]["config_groups"]["group"]["weights"] | weights}}}


def changed(model, tmp_path, method, **changes):
    quantise(model, folder := tmp_path / "quantised", method)
    tensors = load_file(folder / "model.safetensors")
    for suffix, change in changes.items():
        if (tensor := change(tensors.pop(f"{QUERIES}.{suffix}", None))) is not None:
            tensors[f"{QUERIES}.{suffix}"] = tensor.contiguous()
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ({"quant_method": "modelopt"}, "modelopt"),
        ({"group_size": 64, "bits": 4}, "MLX"),
        (["fp8"], "an unnamed method"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fmt='e5m2'"),
        ({"quant_method": "fp8", "expert_dtype": "fp4"}, "expert_dtype='fp4'"),
        ({"quant_method": "fp8", "weight_block_size": [128]}, r"weight_block_size=\[128\]"),
        ({"quant_method": "awq", "version": "gemv"}, "version='gemv'"),
        ({"quant_method": "awq", "group_size": 16}, "group_size=16"),
        ({"quant_method": "gptq", "bits": 3}, "bits=3"),
        ({"quant_method": "gptq", "dynamic": {"+:.*q_proj": {"bits": 2}}}, "bits=2"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "checkpoint_format='marlin'"),
        ({"quant_method": "gptq", "rotation": "hadamard"}, "rotation"),
        (W4[1] | {"format": "nvfp4-pack-quantized"}, "nvfp4"),
        (W4[1] | {"format": "dense"}, "format='dense'"),
        (W4[1] | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config"),
        (W4[1] | {"transform_config": {"config_groups": {"R1": {}}}}, "transform_config"),
        (compressed_with(num_bits=6), "num_bits=6"),
        (compressed_with(type="codebook"), "type='codebook'"),
        (compressed_with(strategy="tensor_group"), "strategy='tensor_group'"),
    ],
)
@pytest.mark.parametrize("is_nested", [False, True])
def test_settings_are_refused_by_name(model, tmp_path, settings, named, is_nested):
    config, own = json.loads((model / "config.json").read_text()), {"quantization_config": settings}
    (tmp_path / "config.json").write_text(json.dumps(config | ({"text_config": own} if is_nested else own)))
    with pytest.raises(ModelError, match=f"{named}.*which is not supported"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("method", "suffix", "change", "cause"),
    [
        (fp8((16, 32)), "weight_scale_inv", lambda old: None, "lacks the tensor"),
        (fp8((16, 32)), "weight_scale_inv", lambda old: old.T, "fit none"),
        (fp8((16, 32)), "weight", lambda old: torch.full(old.shape, torch.nan).to(old.dtype), "NaN"),
        (fp8((16, 32)), "weight", lambda old: old.float(), "weight_scale_inv, which .* leaves unused"),
        (fp8((16, 32)), "weight", lambda old: old.view(torch.float8_e5m2), "F8_E5M2"),
        (W4, "weight_zero_point", lambda old: None, "fit none"),
        (W4, "weight_zero_point", lambda old: old[1:], "weight_zero_point has shape"),
        (W4, "weight_shape", lambda old: old * 2**40, "does not fit its codes"),
        (W4, "weight_global_scale", lambda old: torch.ones(1), "leaves unused"),
        (awq(), "qzeros", lambda old: None, "fit none"),
        (awq(), "scales", lambda old: old.int(), "stored as I32"),
        (gptq(), "qzeros", lambda old: old + 1, "not that of symmetric weights"),
        (gptq(), "g_idx", lambda old: old + 2**30, "names a group"),
        (gptq(), "qweight", lambda old: old[:0], "has shape"),
        (gptq(), "bias", lambda old: torch.ones(64), "leaves unused"),
    ],
)
def test_tensors_that_do_not_fit(model, tmp_path, method, suffix, change, cause):
    with pytest.raises(ModelError, match=cause) as refusal:
        load(changed(model, tmp_path, method, **{suffix: change}))
    assert QUERIES in str(refusal.value)


def test_autogptqs_biases_of_zeros_are_passed_over(model, tmp_path):
    with load(changed(model, tmp_path, gptq(), bias=lambda old: torch.zeros(64))) as llm:
        assert "GPTQ4" in llm.settings


def test_experts_in_activation_order(tmp_path):
    save_tiny_model(tmp_path / "whole", "mixtral", num_local_experts=3)
    quantise(tmp_path / "whole", tmp_path / "ordered", gptq(desc_act="apart"))
    with pytest.raises(ModelError, match=r"experts\.0\.gate_proj quantised in activation order"):
        load(tmp_path / "ordered")


def test_transformers_runs_none(model, tmp_path):
    with pytest.raises(ModelError, match=r"quantised with awq.*native decoder"):
        load(changed(model, tmp_path, awq()), backend="transformers")
