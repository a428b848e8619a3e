"""Quantises a saved model as each method would, with the method's own library where that is installed."""

import json
import re
import shutil
import zlib
from functools import partial
from types import SimpleNamespace

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.entrypoints.convert.converters.autoawq import AutoAWQConverter
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import load_file, save_file
from torch.nn import functional
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

PROJECTIONS = r".*layers\..*(_proj|\.w\d)\w*\.weight"


def quantise(source, folder, *methods):
    """Each method is a pattern of names, a `quantization_config`, and a function from a name and its weights.

    That gives the stored tensors and the weights that they stand for. Returns a folder with those weights.
    """
    tensors, config = load_file(source / "model.safetensors"), json.loads((source / "config.json").read_text())
    stored, restored, settings = dict(tensors), dict(tensors), {}
    for pattern, own, pack in methods:
        groups = [*settings.get("config_groups", {}).values(), *own.get("config_groups", {}).values()]
        settings = own | settings | ({"config_groups": dict(enumerate(groups))} if groups else {})
        for name in filter(re.compile(pattern).fullmatch, tensors):
            weight = tensors[name]
            if stored.get(name) is weight and weight.shape[-1] % 32 == weight.shape[-2] % 8 == 0:
                packed, restored[name] = pack(name, stored.pop(name))
                stored |= packed
    for path, own in ((folder, stored), (twin := folder.with_name(f"{folder.name}-floats"), restored)):
        shutil.copytree(source, path)
        save_file({name: tensor.contiguous() for name, tensor in own.items()}, path / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    return twin


def compressed(format, pattern=PROJECTIONS, scale_type=torch.bfloat16, **weights):
    scheme = QuantizationScheme(targets=[f"re:{pattern}"], weights=QuantizationArgs(**weights), format=format)
    compressor, args = BaseCompressor.get_value_from_registry(format), scheme.weights

    def pack(name, weight):
        rows, inputs = weight.shape
        tile = args.block_structure or (rows if args.strategy == "tensor" else 1, args.group_size or inputs)
        high, low = (sign * functional.max_pool2d(sign * weight[None], tile, ceil_mode=True)[0] for sign in (1, -1))
        scale, zero = calculate_qparams(*(one[0] if args.strategy == "tensor" else one for one in (low, high)), args)
        given = {"weight": weight, "weight_scale": scale.to(scale_type).float(), "weight_zero_point": zero}
        state = compressor.compress(given, scheme)
        restored = compressor.decompress(state, scheme)["weight"]
        state |= {"weight_scale": scale.to(scale_type), "input_scale": torch.ones(1)}
        return {name.removesuffix("weight") + key: tensor for key, tensor in state.items()}, restored

    groups = {"group": scheme.model_dump(mode="json")}
    config = {"quant_method": "compressed-tensors", "format": format, "config_groups": groups, "ignore": ["lm_head"]}
    return pattern, config, pack


def compressed_in_activation_order():
    """Older releases wrote this. The library's packer is given the columns in the order of their groups."""
    pattern, config, pack_sorted = compressed("pack-quantized", num_bits=4, group_size=32, symmetric=False)
    config["config_groups"]["group"]["weights"]["actorder"] = "group"

    def pack(name, weight):
        order, stem = _order(name, weight.shape[1]), name.removesuffix("weight")
        state, restored = pack_sorted(name, weight[:, order.argsort()])
        codes = (state[f"{stem}weight_packed"][..., None] >> torch.arange(0, 32, 4) & 15).flatten(1)
        state |= {f"{stem}weight_packed": _words(codes[:, order], 4), f"{stem}weight_g_idx": (order // 32).int()}
        return state, restored[:, order]

    return pattern, config, pack


def fp8(block, pattern=PROJECTIONS, **settings):
    config = FineGrainedFP8Config(weight_block_size=block, **settings)
    quantiser = SimpleNamespace(quantization_config=config)

    def pack(name, weight):
        state = Fp8Quantize(quantiser).convert({name: weight})
        if len(state) == 1:  # It is not whole blocks.
            return state, weight
        restored = Fp8Dequantize(quantiser)._dequantize_one(*state.values(), torch.float32)
        if block is None and weight.ndim == 2:  # As in Ministral 3.
            state[f"{name}_scale_inv"] = state[f"{name}_scale_inv"].squeeze()
            state[name.removesuffix("weight") + "activation_scale"] = torch.ones(())
        return state, restored

    return pattern, json.loads(config.to_json_string(use_diff=False)), pack


def mxfp4():
    def pack(name, weight):
        experts, inputs, outputs = weight.shape
        draw = partial(torch.randint, generator=_generator(name), dtype=torch.uint8)
        blocks, scales = (
            draw(256, (experts, outputs, inputs // 32, 16)),
            draw(121, 124, (experts, outputs, inputs // 32)),
        )
        restored = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
        return {f"{name}_blocks": blocks, f"{name}_scales": scales}, restored

    return r".*experts\.\w+_proj", {"quant_method": "mxfp4"}, pack


def awq(group=32):
    args = QuantizationArgs(num_bits=4, group_size=group, symmetric=False)

    def pack(name, weight):
        codes, zeros, scales = _round(weight, 4, group, is_symmetric=False)
        words = (_words(one.T.unflatten(1, (-1, 4, 2)).mT.flatten(1), 4) for one in (codes, zeros))
        state = dict(zip(("m.qweight", "m.qzeros", "m.scales"), (*words, scales.T), strict=True))
        converted = AutoAWQConverter(group_size=group).process(state | {"m.scales": scales.T.float()})
        restored = BaseCompressor.get_value_from_registry("pack-quantized").decompress(
            {key[2:]: tensor for key, tensor in converted.items()}, QuantizationScheme(targets=[], weights=args)
        )
        return {name.removesuffix("weight") + key[2:]: tensor for key, tensor in state.items()}, restored["weight"]

    config = {"quant_method": "awq", "bits": 4, "group_size": group, "zero_point": True, "version": "GEMM"}
    return PROJECTIONS, config, pack


def gptq(bits=4, group=32, pattern=PROJECTIONS, *, sym=True, format="gptq", desc_act=False):
    """With `desc_act="apart"`, matrices that read the same inputs have different orders."""

    def pack(name, weight):
        inputs = weight.shape[1]
        size = inputs if group == -1 else group
        order = _order(name * (desc_act == "apart"), inputs) if desc_act else torch.arange(inputs)
        codes, zeros, scales = _round(weight[:, order.argsort()], bits, size, is_symmetric=sym)
        codes, groups = codes[:, order], order // size
        stored_zeros = _words(zeros.T, bits) - _words(torch.ones_like(zeros.T), bits) * (format == "gptq")
        state = {"qweight": _words(codes, bits).T, "qzeros": stored_zeros, "scales": scales.T, "g_idx": groups.int()}
        restored = (codes - zeros[:, groups]) * scales[:, groups].float()
        return {name.removesuffix("weight") + key: tensor for key, tensor in state.items()}, restored

    config = {"quant_method": "gptq", "bits": bits, "group_size": group, "sym": sym, "desc_act": bool(desc_act)}
    return pattern, config | {"checkpoint_format": format}, pack


def _round(weight, bits, group, *, is_symmetric):
    """Some asymmetric groups get the lowest and the highest zero point."""
    top = 2**bits - 1
    high, low = (sign * functional.max_pool1d(sign * weight, group, ceil_mode=True) for sign in (1, -1))
    scales = ((2 * torch.maximum(high, -low) if is_symmetric else high - low) / top).half()
    zeros = torch.full(high.shape, 2 ** (bits - 1)) if is_symmetric else (-low / scales).round().clamp(0, top).long()
    if not is_symmetric:
        zeros[2, 0], zeros[3, 0], zeros[7, 0] = 0, top, 0
    places = torch.arange(weight.shape[1]) // group
    return ((weight / scales[:, places]).round().long() + zeros[:, places]).clamp(0, top), zeros, scales


def _words(codes, bits):
    return (codes.long().unflatten(1, (-1, 32 // bits)) << torch.arange(0, 32, bits)).sum(2).int()


def _order(name, inputs):
    return torch.randperm(inputs, generator=_generator(name))


def _generator(name):
    return torch.Generator().manual_seed(zlib.crc32(name.encode()))
