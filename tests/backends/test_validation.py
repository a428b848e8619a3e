"""Bad arguments raise before a kernel sees them."""

import numpy as np
import pytest
import torch

from sooner import _kernels
from sooner.backends.base import Reach, Segment
from sooner.backends.memory import map_zeros
from sooner.backends.variants import VARIANT_VARIABLE, choose_variant
from sooner.cache.pages import PAGE_TOKENS
from sooner.cache.paging import StateUse
from sooner.errors import OptionError
from sooner.models.base import KeptPath
from support.decoders import load_decoder
from support.tiny import VOCAB_SIZE, save_tiny_model

FLOAT32 = _kernels.Format.float32
NO_GATE, SILU = (_kernels.Activation.none, 0.0, 0.0), (_kernels.Activation.silu, 0.0, 0.0)
NO_NORM = ([], 0.0)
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
    for experts in (0, 4097):
        with pytest.raises(ValueError, match="number of experts"):
            _kernels.Matrix(choose_variant(), FLOAT32, 8, 8, NO_GATE, experts)
    matrix, rows = _kernels.Matrix(choose_variant(), FLOAT32, 8, 8, NO_GATE, 2), np.zeros((8, 32), np.uint8)
    memory = map_zeros(2 * matrix.bytes)
    with pytest.raises(ValueError, match="no memory"):
        matrix.pack(rows, FLOAT32, 0, 0, False, 1)
    for message, arguments in {
        "small": (memory[: matrix.bytes // 2], []),
        "aligned": (memory[4:], []),
        "bias": (memory, [0.0] * 8),
    }.items():
        with pytest.raises(ValueError, match=message):
            matrix.attach(*arguments)
    matrix.attach(memory, [])
    for message, arguments in [
        ("width", (_kernels.Format.float16, 0, 0, False, 1)),
        ("no such expert", (FLOAT32, 2, 0, False, 1)),
        ("no such expert", (FLOAT32, -1, 0, False, 1)),
        ("do not fit", (FLOAT32, 0, 1, False, 1)),
        ("gated", (FLOAT32, 0, 0, True, 1)),
        ("threads", (FLOAT32, 0, 0, False, 0)),
    ]:
        with pytest.raises(ValueError, match=message):
            matrix.pack(rows, *arguments)
    with pytest.raises(TypeError):
        matrix.pack(np.zeros((8, 64), np.uint8)[:, ::2], FLOAT32, 0, 0, False, 1)


def test_bad_stores():
    for layer in [(0, 8, False), (4097, 8, True), (1, 0, False), (1, 7, True)]:
        with pytest.raises(ValueError, match=r"out of range|even"):
            _kernels.KvStore([(FLOAT32, 1, 8, False), (FLOAT32, *layer)])
    with pytest.raises(ValueError, match="floating-point"):
        _kernels.KvStore([(_kernels.Format.int4, 1, 8, False)])
    memory, store = map_zeros(4096), _kernels.KvStore([(FLOAT32, 1, 8, False)])
    for bad in (memory[4:], memory[::2], memory.view(np.float32), np.frombuffer(bytes(4096), np.uint8), None):
        with pytest.raises((ValueError, TypeError)):
            store.attach(bad, False)
    with pytest.raises(ValueError, match="no layer"):
        store.attach(memory, True)


@pytest.fixture
def store():
    """Four pages, and two for the layer with a window."""
    store = _kernels.KvStore([(FLOAT32, 2, 4, False), (FLOAT32, 1, 8, True)])
    for windowed, pages in ((False, 4), (True, 2)):
        store.attach(map_zeros(pages * store.page_bytes(windowed)), windowed)
    return store


def test_window_pages_have_bounds_of_their_own(store):
    program, segment = _kernels.Program(choose_variant(), store), GOOD._replace(start=20, window_pages=[1, 0])
    program.run([segment], [], 1)
    for message, pages in [("outside", [0, 2]), ("outside", [-1, 0]), ("outside", []), ("too few", [0])]:
        with pytest.raises(ValueError, match=message):
            program.run([segment._replace(window_pages=pages)], [], 1)
    store.move([32], [0], False, 1)
    with pytest.raises(ValueError, match="outside"):
        store.move([32], [0], True, 1)
    with pytest.raises(ValueError, match="too small"):
        program.run([segment], [(program.add_value(24, False), np.zeros(24, np.float32))], 1)


CONVOLUTION, DELTA = (5, 3, 0, 0, 0, 0), (0, 0, 1, 2, 4, 3)


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ([], "number of states"),
        ([CONVOLUTION] * 16385, "number of states"),
        *[([DELTA, (5, taps, 0, 0, 0, 0)], "taps") for taps in (-1, 1, 65)],
        *[([(channels, 3, 0, 0, 0, 0)], "out of range") for channels in (0, 2**24 + 1)],
        *[([(*DELTA[:at], size, *DELTA[at + 1 :])], "out of range") for at in range(2, 6) for size in (0, 1026)],
        ([(0, 0, 2, 3, 4, 3)], "divide"),
        ([(0, 0, 1, 2, 5, 3)], "even"),
    ],
)
def test_bad_shapes_of_states(layers, message):
    with pytest.raises(ValueError, match=message):
        _kernels.StateStore(layers)


def test_bad_memory_for_states():
    states = _kernels.StateStore([CONVOLUTION, DELTA])
    for attach, floats in ((states.attach_states, states.slot_floats), (states.attach_trail, states.trail_floats)):
        memory = np.zeros(2 * floats, np.float32)
        with pytest.raises(ValueError, match="too small"):
            attach(memory[: floats - 1])
        for bad in (memory[::2], memory.astype(float), memory[None], np.frombuffer(bytes(memory), np.float32), None):
            with pytest.raises(TypeError):
                attach(bad)
    for use, message in ((StateUse(0), "outside the store"), (StateUse(0, trail=[0]), "outside the trail")):
        with pytest.raises(ValueError, match=message):
            states.fold(choose_variant(), [use], 1)


def attached_states():
    """With four slots and six rows of the trail, and the memory of both."""
    states = _kernels.StateStore([CONVOLUTION, DELTA])
    memory = np.random.default_rng(0).random(4 * states.slot_floats + 6 * states.trail_floats, np.float32)
    states.attach_states(memory[: 4 * states.slot_floats])
    states.attach_trail(memory[4 * states.slot_floats :])
    return states, memory


# Each follows a use of slot 0, with a snapshot in slot 1.
BAD_USES = [
    *[({"slot": slot}, "outside the store") for slot in (-1, 4)],
    *[({"slot": slot}, "write one state") for slot in (0, 1)],
    *[({"snapshots": [(1, slot)]}, "outside the store") for slot in (-1, 4)],
    *[({"snapshots": [(1, slot)]}, "write one state") for slot in (0, 1, 2)],
    *[({"snapshots": [(after, 3)]}, "misplaced") for after in (-(2**31), 0, 3)],
    ({"snapshots": [(1, 3), (1, 3)]}, "misplaced"),
    *[({"trail": [4, row]}, "outside the trail") for row in (-1, 6)],
]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        *BAD_USES,
        *[({"committed": count}, "can be text") for count in (-(2**31), -1, 5)],
        ({"tokens": [1, 2, 3]}, "can be text"),
        *[({"trail": rows}, "needs a row") for rows in ([4], [3, 4, 5])],
        *[({"trail": rows}, "share a row") for rows in ([4, 4], [4, 0])],
        *[({"parents": parents}, "follow all the text") for parents in ([-1, -1, 1, 1], [-1, 0, 1, 0])],
        ({"state": None}, "lacks its state"),
    ],
    ids=str,
)
def test_bad_uses_of_states(store, change, message):
    states, memory = attached_states()
    program = _kernels.Program(choose_variant(), store, states)
    program.convolve(x := program.add_value(5, False), 0, [1.0] * 15, [], False)
    bindings, before = [(x, np.ones(8 * _kernels.ROW_PADDING, np.float32))], memory.copy()
    first = Segment([0], 0, [1, 2, 3, 4], [-1, 0, 1, 1], 0, state=StateUse(0, 2, [(1, 1)], trail=[0, 1]))
    second = first._replace(state=StateUse(2, 2, [(2, 3)], trail=[4, 5]))
    if change.keys() <= set(StateUse._fields):
        change = {"state": second.state._replace(**change)}
    with pytest.raises(ValueError, match=message):
        program.run([first, second._replace(**change)], bindings, 1)
    assert np.array_equal(memory, before)
    program.run([first, second], bindings, 1)
    assert not np.array_equal(memory, before)


@pytest.mark.parametrize(("change", "message"), [*BAD_USES, ({}, "threads")], ids=str)
def test_bad_folds(change, message):
    states, memory = attached_states()
    first, second, before = StateUse(0, 0, [(1, 1)], trail=[0]), StateUse(2, 0, [(2, 3)], trail=[4, 5]), memory.copy()
    with pytest.raises(ValueError, match=message):
        states.fold(choose_variant(), [first, second._replace(**change)], 1 if change else 0)
    assert np.array_equal(memory, before)
    states.fold(choose_variant(), [first, second], 1)
    assert not np.array_equal(memory, before)


def test_a_program_without_states_has_no_recurrent_layers(store):
    program = _kernels.Program(choose_variant(), store)
    with pytest.raises(ValueError, match="no such layer"):
        program.convolve(program.add_value(5, False), 0, [1.0] * 15, [], False)


def empty_matrix(outputs, inputs, gate, experts):
    matrix = _kernels.Matrix(choose_variant(), FLOAT32, outputs, inputs, gate, experts)
    matrix.attach(map_zeros(matrix.bytes), [])
    return matrix


# Value w has w columns and a row for each token, and value PER_OUTPUT + w has a row for each output.
PER_OUTPUT, NO_VALUE = 100, 999
GOOD_CALLS = {
    "rotations": {"frequencies": [1.0] * 2, "long_frequencies": [1.0] * 2, "scale": 1.0, "out": 4},
    "experts": {
        "gate_up": empty_matrix(6, 8, SILU, 70),
        "down": empty_matrix(9, 6, NO_GATE, 70),
        "source": 8,
        "scores": 70,
        "out": 9,
        "norm": NO_NORM,
        "chosen": 64,
        "renormalises": True,
        "scales": [],
        "accumulate": False,
    },
    "place": {"source": 8, "out": 9, "width": 5, "from": 3, "to": 4, "norm": NO_NORM, "factor": 1.0, "adds": True},
    "multiply": {"x": 8, "partner": 8, "gate": SILU},
    "cap": {"x": 8, "limit": 1.0},
    "weigh": {"x": 8, "scores": 1},
    "convolve": {"x": 5, "layer": 0, "weights": [1.0] * 15, "bias": [1.0] * 5, "activates": True},
    "delta_rule": {
        "x": 20,
        "rates": 4,
        "out": 6,
        "layer": 1,
        "decay_rates": [1.0] * 2,
        "step_biases": [1.0] * 2,
        "norm": ([1.0] * 3, 0.0),
        "gate": SILU,
    },
    "attention": {
        "qkv": 24,
        "rotations": 4,
        "out": 8,
        "layer": 0,
        "heads": 2,
        "projections": _kernels.Projections.keys_and_values,
        "reach": Reach(),
        "norms": [[], [], []],
        "epsilon": 0.0,
        "scales": [1.0],
        "scale_period": 1,
        "sinks": [],
    },
}
ONLY_QUERIES = {"projections": _kernels.Projections.none, "qkv": PER_OUTPUT + 8}
BAD_CALLS = [
    ("rotations", {"long_frequencies": [1.0]}, "differ in length"),
    ("rotations", {"frequencies": [], "long_frequencies": []}, "out of range"),
    ("rotations", {"out": 5}, "wrong width"),
    ("rotations", {"out": PER_OUTPUT + 4}, "each token"),
    ("experts", {"down": empty_matrix(9, 6, NO_GATE, 69), "scores": 69}, "do not match"),
    ("experts", {"down": empty_matrix(9, 7, NO_GATE, 70)}, "do not match"),
    ("experts", {"down": _kernels.Matrix(choose_variant(), FLOAT32, 9, 6, NO_GATE, 70)}, "no memory"),
    ("experts", {"gate_up": empty_matrix(6, 8, SILU, 9), "down": empty_matrix(9, 6, NO_GATE, 9), "scores": 9}, "many"),
    ("experts", {"chosen": 65}, "too many"),
    ("experts", {"chosen": 0}, "too few"),
    ("experts", {"scales": [1.0] * 69}, "a scale"),
    ("experts", {"norm": ([1.0] * 9, 0.0)}, "norm"),
    *[("experts", {name: 7}, "wrong width") for name in ("source", "scores", "out")],
    ("experts", {"scores": PER_OUTPUT + 70}, "differ in rows"),
    ("experts", {"out": PER_OUTPUT + 9}, "differ in rows"),
    ("experts", {"scores": NO_VALUE}, "no such value"),
    *[("place", {name: column}, "do not fit") for name in ("from", "to") for column in (-1, 5, 2**31 - 1)],
    ("place", {"width": 0}, "out of range"),
    ("place", {"norm": ([1.0] * 8, 0.0)}, "norm"),
    ("place", {"out": PER_OUTPUT + 9}, "differ in rows"),
    ("place", {"source": -1}, "no such value"),
    ("multiply", {"partner": 9}, "wrong width"),
    ("multiply", {"partner": PER_OUTPUT + 8}, "differ in rows"),
    ("multiply", {"x": NO_VALUE}, "no such value"),
    ("multiply", {"gate": NO_GATE}, "activation"),
    *[("cap", {"limit": limit}, "positive") for limit in (0.0, -1.0, torch.nan)],
    ("cap", {"x": NO_VALUE}, "no such value"),
    *[("attention", {"layer": layer}, "no such layer") for layer in (-1, 2)],
    *[("attention", {"heads": heads}, "divide") for heads in (-2, 3, 2**30)],
    *[("attention", {name: 9}, "wrong width") for name in ("qkv", "rotations", "out")],
    *[("attention", {name: -2}, "no such value") for name in ("qkv", "rotations", "out")],
    ("attention", {"out": -1}, "no such value"),
    ("attention", {"layer": 1}, "wrong width"),
    ("attention", {"projections": _kernels.Projections.keys_as_values}, "wrong width"),
    ("attention", {"projections": _kernels.Projections.none, "heads": 0}, "queries or keys"),
    ("attention", {"qkv": PER_OUTPUT + 24, "rotations": -1, "out": PER_OUTPUT + 8}, "each token"),
    ("attention", ONLY_QUERIES | {"rotations": -1}, "differ in rows"),
    ("attention", ONLY_QUERIES | {"out": PER_OUTPUT + 8}, "differ in rows"),
    *[("attention", {"reach": reach}, "negative") for reach in (Reach(-1), Reach(0, -1))],
    *[("attention", {"norms": [[1.0] * (3 + (at != bad)) for at in range(3)]}, "norm") for bad in range(3)],
    ("attention", {"scales": []}, "need a scale"),
    ("attention", {"scale_period": 0}, "need a scale"),
    ("attention", {"sinks": [0.0]}, "a sink"),
    ("weigh", {"scores": 3}, "wrong width"),
    ("weigh", {"scores": PER_OUTPUT + 1}, "differ in rows"),
    *[("weigh", {name: NO_VALUE}, "no such value") for name in ("x", "scores")],
    *[(name, {"layer": layer}, "no such layer") for name in ("convolve", "delta_rule") for layer in (-1, 3)],
    ("convolve", {"layer": 1}, "another kind"),
    ("convolve", {"x": 4}, "wrong width"),
    ("convolve", {"x": PER_OUTPUT + 5}, "each token"),
    ("convolve", {"x": NO_VALUE}, "no such value"),
    *[("convolve", {"weights": [1.0] * count}, "a weight") for count in (0, 14, 16)],
    *[("convolve", {"bias": [1.0] * count}, "bias") for count in (4, 6)],
    ("delta_rule", {"layer": 0}, "another kind"),
    *[("delta_rule", {name: 21}, "wrong width") for name in ("x", "rates", "out")],
    *[("delta_rule", {name: -1}, "no such value") for name in ("x", "rates", "out")],
    *[("delta_rule", {name: PER_OUTPUT + at}, "each token") for name, at in (("x", 20), ("rates", 4), ("out", 6))],
    ("delta_rule", {"layer": 2, "x": 16, "out": 4, "norm": ([1.0] * 2, 0.0)}, "of its own"),
    *[("delta_rule", {name: [1.0]}, "its rates") for name in ("decay_rates", "step_biases")],
    *[("delta_rule", {"norm": norm}, "norm") for norm in (NO_NORM, ([1.0] * 6, 0.0))],
    ("delta_rule", {"gate": NO_GATE}, "activation"),
]


@pytest.mark.parametrize(("name", "change", "message"), BAD_CALLS, ids=[f"{one[0]}: {one[2]}" for one in BAD_CALLS])
def test_bad_operations(store, name, change, message):
    program = _kernels.Program(choose_variant(), store, _kernels.StateStore([CONVOLUTION, DELTA, (0, 0, 1, 2, 4, 2)]))
    for value in range(2 * PER_OUTPUT):
        program.add_value(value % PER_OUTPUT or 1, value >= PER_OUTPUT)
    getattr(program, name)(*GOOD_CALLS[name].values())
    with pytest.raises(ValueError, match=message):
        getattr(program, name)(*(GOOD_CALLS[name] | change).values())


def test_an_unknown_variant(monkeypatch):
    monkeypatch.setenv(VARIANT_VARIABLE, "sse")
    with pytest.raises(OptionError, match=r"choose from .*portable"):
        choose_variant()


def test_python_and_the_kernels_agree_on_the_page():
    assert PAGE_TOKENS == _kernels.PAGE_TOKENS
