import random
import struct

import numpy as np
import pytest

from sooner import LLM, ModelError
from sooner.errors import OptionError
from sooner.models.generation import GenerationDefaults
from sooner.system import hardware
from sooner.weights.gguf.header import read_header
from sooner.weights.room import WORKING_BYTES
from support.decoders import chain_logits, load_decoder
from support.gguf_models import ARCHITECTURES, save
from support.learned import load

ONES = np.ones(16, np.float32)
YARN = {"llama.rope.scaling.type": "yarn", "llama.rope.scaling.factor": 4.0}


def without_none(entries):
    return {name: value for name, value in entries.items() if value is not None}


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"general.architecture": "rwkv7"}, "GGUF architecture 'rwkv7'.*qwen3"),
        ({"general.architecture": "clip"}, "mmproj"),
        ({"general.type": "adapter"}, "LoRA adapter in GGUF"),
        ({"llama.attention.causal": False}, "'llama.attention.causal' = False"),
        ({"llama.pooling_type": 1}, "pooling_type"),
        ({"llama.attention.scale": 0.5}, "attention.scale"),
        ({"llama.of_next_year": 3}, "of_next_year"),
        ({"prism.hadamard.version": 1}, "rotated basis"),
        ({"llama.rope.scaling.type": "longrope"}, "'longrope'"),
        (YARN | {"llama.rope.scaling.yarn_attn_factor": 1.5}, "yarn_attn_factor"),
        ({"llama.rope.dimension_count": 8}, "partial_rotary_factor"),
        ({"llama.attention.value_length": 8}, "value_length"),
        ({"llama.block_count": 1}, "blk.1.* lies beyond its 1 layers"),
        ({"llama.block_count": 3}, "lacks the tensor blk.2.attn_norm.weight and"),
        ({"llama.block_count": 2**31}, "block_count must be"),
        ({"llama.embedding_length": None}, "embedding_length must be"),
        ({"llama.feed_forward_length": 96}, r"blk.0.ffn_gate.weight gives shape \(128, 64\)"),
        ({"general.sampling.mirostat": 2}, "mirostat=2.*ignore_settings=mirostat"),
        ({"general.sampling.temp": -1.0}, "in its metadata, temperature"),
    ],
)
def test_metadata_is_refused_by_name(converted, tmp_path, keys, cause):
    _, metadata, tensors = converted()
    with pytest.raises(ModelError, match=cause):
        load(save(tmp_path / "model.gguf", without_none(metadata | keys), tensors))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"blk.0.attn_q.scale": ONES}, "the tensor 'blk.0.attn_q.scale'"),
        ({"blk.1.attn_q_norm.weight": ONES}, "the tensor blk.1.attn_q_norm.weight"),
        ({"output_norm.bias": ONES}, "the tensor output_norm.bias"),
        ({"cls.output.weight": ONES}, "the tensor 'cls.output.weight'"),
        ({"blk.1.ffn_up.weight": None}, "lacks the tensor blk.1.ffn_up.weight"),
        ({"blk.0.attn_v.weight": np.ones((32, 64), np.int8)}, "blk.0.attn_v.weight in I8"),
        ({"rope_freqs.weight": ONES}, "must list 8 numbers"),
    ],
)
def test_tensors_are_refused_by_name(converted, tmp_path, changes, cause):
    _, metadata, tensors = converted()
    with pytest.raises(ModelError, match=cause):
        load(save(tmp_path / "model.gguf", metadata, without_none(tensors | changes)))


@pytest.mark.parametrize(("number", "cause"), [(139, r"type 139 \(ik_llama.cpp's own\)"), (60, "type 60 ")])
def test_an_unknown_type(converted, tmp_path, number, cause):
    content = (path := save(tmp_path / "model.gguf", *converted()[1:])).read_bytes()
    at = content.index(b"token_embd.weight") + len("token_embd.weight") + 4 + 2 * 8
    path.write_bytes(content[:at] + struct.pack("<I", number) + content[at + 4 :])
    with pytest.raises(ModelError, match=f"'token_embd.weight' in {cause}"):
        load(path)


def test_transformers_does_not_take_over(converted, tmp_path):
    path = save(tmp_path / "model.gguf", *converted()[1:], ["Q8_0"])
    with pytest.raises(OptionError, match="backend=transformers runs no GGUF file"):
        LLM(path, backend="transformers")


def test_a_model_that_does_not_fit_is_told_the_files_that_would(converted, tmp_path, monkeypatch):
    _, metadata, tensors = converted()
    five_and_a_half_bits = sum(one.size for one in tensors.values() if one.ndim > 1) * 5.5 / 8
    monkeypatch.setattr(hardware, "available_memory", lambda: WORKING_BYTES + five_and_a_half_bits)
    with pytest.raises(ModelError, match=r"GB of memory.*use its Q4_K_M file \(0.3 GB\), its IQ4_XS"):
        load(save(tmp_path / "model.gguf", metadata, tensors))


def damage(chance, metadata, tensors):
    key = chance.choice([key for key in metadata if key.startswith(metadata["general.architecture"])])
    name = chance.choice(sorted(tensors))
    match chance.randrange(6):
        case 0 | 1:
            odd = [0, 1, 3, 2**31 - 1, -1, 1e30, float("nan"), "x", True, [1], [2, 0], [1.5], ["x"]]
            metadata[key] = chance.choice(odd)
        case 2:
            del metadata[key]
        case 3:
            del tensors[name]
        case 4:
            tensors[name] = chance.choice([tensors[name].ravel(), tensors[name][None], tensors[name][1:], ONES[:1]])
        case 5:
            tensors[name] = tensors[chance.choice(sorted(tensors))]


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_a_damaged_model_runs_or_gets_one_line(converted, tmp_path, kind):
    chance, messages = random.Random(kind), []
    for number in range(25):
        _, metadata, tensors = converted(kind)
        if number % 3:
            damage(chance, metadata, tensors)
        path = save(tmp_path / f"{number}.gguf", metadata, tensors, ["Q8_0"] * (number % 2))
        if not number % 3:
            content = bytearray(path.read_bytes())
            content[chance.randrange(min(one.offset for one in read_header(path).tensors.values()))] ^= 1 << number % 8
            path = path.with_suffix(".flipped")
            path.write_bytes(content)
        try:
            GenerationDefaults.from_folder(path)
            chain_logits(load_decoder(path), [1])
        except ModelError as error:
            messages.append(str(error))
    assert len(messages) > 5
    assert not any("\n" in message for message in messages)
