"""Bad arguments raise before a kernel sees them."""

import numpy as np
import pytest
import torch

from sooner import _kernels
from sooner.backends.base import Reach, Segment
from sooner.backends.memory import map_zeros
from sooner.backends.variants import VARIANT_VARIABLE, choose_variant
from sooner.cache.pages import PAGE_TOKENS
from sooner.errors import OptionError
from sooner.models.base import KeptPath
from support.decoders import load_decoder
from support.tiny import VOCAB_SIZE, save_tiny_model

FLOAT32 = _kernels.Format.float32
GOOD = Segment(pages=[0, 3], start=0, tokens=[1, 2, 3], parents=[-1, 0, 0], outputs=3)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    save_tiny_model(folder)
    return load_decoder(folder, pages=4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"tokens": [1, 2, VOCAB_SIZE]}, "vocabulary"),
        ({"tokens": [-1, 2, 3]}, "vocabulary"),
        ({"tokens": [], "outputs": 0}, "needs tokens"),
        ({"parents": [-1, 0]}, "a parent for each"),
        ({"parents": [-1, 1, 0]}, "precede"),
        ({"parents": [-2, 0, 0]}, "precede"),
        ({"pages": [0, 4]}, "outside the cache"),
        ({"pages": [-1]}, "outside the cache"),
        ({"pages": []}, "too few pages"),
        ({"start": 30}, "too few pages"),
        ({"start": -1}, "start"),
        ({"start": 2**31 - 1}, "start"),
        ({"outputs": 4}, "outputs"),
        ({"outputs": -1}, "outputs"),
    ],
    ids=str,
)
def test_bad_segments(model, change, message):
    expected = model.forward([GOOD]).clone()
    with pytest.raises(ValueError, match=message):
        model.forward([GOOD._replace(pages=[1]), GOOD._replace(**change)])
    assert torch.equal(model.forward([GOOD]), expected)


@pytest.mark.parametrize("token", [2**32 + 1, 1.5, None])
def test_tokens_are_never_truncated(model, token):
    with pytest.raises(TypeError):
        model.forward([GOOD._replace(tokens=[1, 2, token])])


def test_an_empty_batch_and_a_path_outside_the_cache(model):
    with pytest.raises(ValueError, match="empty"):
        model.forward([])
    for page in (4, -1):
        with pytest.raises(ValueError, match="outside the cache"):
            model.keep([KeptPath([page], 0, [2])])


def test_bad_matrices():
    matrix, rows = _kernels.Matrix(choose_variant(), FLOAT32, 8, 8, False), np.zeros((8, 32), np.uint8)
    memory = map_zeros(2 * matrix.bytes)
    with pytest.raises(ValueError, match="no memory"):
        matrix.pack(rows, FLOAT32, 0, False, 1)
    for message, arguments in {
        "small": (memory[:64], []),
        "aligned": (memory[4:], []),
        "bias": (memory, [0.0]),
    }.items():
        with pytest.raises(ValueError, match=message):
            matrix.attach(*arguments)
    matrix.attach(memory, [])
    for message, arguments in {
        "width": (rows, _kernels.Format.float16, 0, False, 1),
        "do not fit": (rows, FLOAT32, 1, False, 1),
        "gated": (rows, FLOAT32, 0, True, 1),
        "threads": (rows, FLOAT32, 0, False, 0),
    }.items():
        with pytest.raises(ValueError, match=message):
            matrix.pack(*arguments)
    with pytest.raises(TypeError):
        matrix.pack(np.zeros((8, 64), np.uint8)[:, ::2], FLOAT32, 0, False, 1)


def test_bad_kv_memory():
    memory = map_zeros(4096)
    for bad in (memory[4:], memory[::2], memory.view(np.float32), np.frombuffer(bytes(4096), np.uint8), None):
        with pytest.raises((ValueError, TypeError)):
            _kernels.KvStore(FLOAT32, 1, 1, 8).attach(bad)


def test_bad_programs():
    store = _kernels.KvStore(FLOAT32, 1, 1, 8)
    store.attach(map_zeros(4 * store.page_bytes))
    program = _kernels.Program(choose_variant(), store, 1)
    qkv, narrow = program.add_value(24, False), program.add_value(8, False)
    for message, arguments in {
        "no such layer": (1, qkv, narrow, narrow, Reach(), [], []),
        "no such value": (0, 9, narrow, narrow, Reach(), [], []),
        "wrong width": (0, narrow, narrow, narrow, Reach(), [], []),
        "window": (0, qkv, narrow, narrow, Reach(-1), [], []),
        "norm": (0, qkv, narrow, narrow, Reach(), [1.0], []),
    }.items():
        with pytest.raises(ValueError, match=message):
            program.attention(*arguments, 0.0)
    with pytest.raises(ValueError, match="too small"):
        program.run([GOOD], [(qkv, np.zeros(24, np.float32))], 1)
    with pytest.raises(ValueError, match="do not fit"):
        program.place(narrow, qkv, 17, [], 0.0)


def test_an_unknown_variant(monkeypatch):
    monkeypatch.setenv(VARIANT_VARIABLE, "sse")
    with pytest.raises(OptionError, match=r"choose from .*portable"):
        choose_variant()


def test_python_and_the_kernels_agree_on_the_page():
    assert PAGE_TOKENS == _kernels.PAGE_TOKENS
