"""Tries each kind of operation that a model runs on the GPU's kernels, before they are trusted with it.

Each gets random inputs of its own and a corner of the model's weights, so errors do not add up, and a fault has a name.
"""

from collections.abc import Iterable, Sequence
from functools import cache
from itertools import count
from typing import Any

import torch

from sooner.backends.base import Backend, MatrixSpec, Ops, Segment
from sooner.backends.blocks import Rows
from sooner.backends.eager import Weights
from sooner.backends.gpu.backend import TritonBackend
from sooner.backends.gpu.batch import SPLIT
from sooner.backends.reference import ReferenceBackend
from sooner.cache.pages import pages_for
from sooner.cache.paging import StateUse
from sooner.errors import SoonerError, one_line
from sooner.models.layout import DecoderLayout
from sooner.models.trails import Trails
from sooner.models.trials import Operand, Trial, list_trials
from sooner.sampling.device import DeviceSampler
from sooner.sampling.sampler import Draw, Sampler
from sooner.tree import DraftTree
from sooner.weights.compound import with_compounds
from sooner.weights.wanted import WantedMatrix

TOLERANCE = 0.1
"""Rounding stays far below this, and a wrong index far above."""
_PARENTS, _PATH = [-1, 0, 0, 2], [0, 2, 3]
_TOKENS = 3
_NOISE_STEP = 16
"""Each operand begins so many columns further into the noise."""


def find_fault(backend: TritonBackend, layout: DecoderLayout) -> str | None:
    # The prompt ends just before a run of attention does. The interpreter is too slow for that.
    length = SPLIT - 2 if backend.device.type == "cuda" else 4
    trials, end = list_trials(layout, length), length + len(_PATH) + 1
    try:
        ours, reference = (_Rig(one, layout, trials, end + 1) for one in (backend, ReferenceInFloats()))
        at_once = ours.run(ours.chain(0, 0, length, outputs=0), ours.chain(1, 0, end, outputs=end))
        expected, guessed = reference.run(reference.chain(0, 0, end, outputs=end)), ours.guess(length)
        for (name, _), actual, right, again in zip(trials, at_once, expected, guessed, strict=True):
            if not (error := _error(name, actual, right)) < TOLERANCE:
                return f"`{name}` is {error:.0%} off"
            if not torch.equal(actual[length:], again):
                return f"`{name}` gives a token other bits in another batch"
        return _sampling_fault(DeviceSampler(backend.guesses), backend.device)
    except SoonerError:
        raise
    except Exception as error:
        return f"{type(error).__name__}: {one_line(error)[:300]}"


class ReferenceInFloats(ReferenceBackend):
    """Beside quantised weights, `reference` rounds the inputs as the CPU's kernels do. A GPU's do not."""

    def load_matrix(self, spec: MatrixSpec, parts: Iterable[Rows], bias: torch.Tensor | None) -> Weights:
        return super().load_matrix(spec, parts, bias)._replace(format=None)


class _Rig:
    """All trials as one pass, with room for two texts. A token's inputs are the row of noise at its position."""

    def __init__(self, backend: Backend, layout: DecoderLayout, trials: Sequence[Trial], slots: int) -> None:
        widths = [one.width for _, arguments in trials for one in arguments if isinstance(one, Operand)]
        self.noise = torch.randn(
            slots, max(widths) + _NOISE_STEP * len(widths), generator=torch.Generator().manual_seed(0)
        )
        self._trials, self._pages = trials, pages_for(slots)
        self._load = cache(lambda wanted: layout.reader.load(wanted, backend))
        self._store = store = backend.kv_store(layout.caches, layout.states)
        store.allocate(2 * self._pages)  # Before there is a pass, which would capture a graph for every bucket.
        if store.states:
            store.states.allocate(2)
        self._trails = Trails(store.states) if store.states else None
        self._forward = backend.compile(lambda ops: self._record(with_compounds(ops)), store)

    def chain(self, text: int, start: int, end: int, outputs: int) -> Segment:
        """Its tokens are their positions."""
        segment = Segment.chain(range(text * self._pages, (text + 1) * self._pages), start, range(start, end), outputs)
        return segment._replace(state=StateUse(text, end - start))

    def guess(self, start: int) -> list[torch.Tensor]:
        """Goes on with the first text: along a path through a tree, and with the token after that."""
        end = start + len(_PATH)
        tokens = [start + _PATH.index(node) if node in _PATH else 0 for node in range(len(_PARENTS))]
        tree = self.chain(0, start, end, len(tokens))._replace(tokens=tokens, parents=_PARENTS, state=StateUse(0))
        in_tree = self.run(tree)
        if self._trails:
            self._trails.fold([(StateUse(0, len(_PATH)), _PATH)])
        for windowed in (False, True):
            self._store.move([start + node for node in _PATH], range(start, end), windowed=windowed)
        after = self.run(self.chain(0, end, end + 1, outputs=1))
        return [torch.cat([rows[_PATH], row]) for rows, row in zip(in_tree, after, strict=True)]

    def run(self, *segments: Segment) -> list[torch.Tensor]:
        rows = self.noise[[position for segment in segments for position in segment.tokens]]
        batch = [one._replace(tokens=[position % _TOKENS for position in one.tokens]) for one in segments]
        results = self._forward([*map(self._trails.prepare, batch)] if self._trails else batch, rows)
        return [result.to("cpu", copy=True) for result in results]

    def _record(self, ops: Ops[Any]) -> list[Any]:
        noise, offsets = ops.input(self.noise.shape[1]), count(0, _NOISE_STEP)

        def real(argument: Any) -> Any:
            if isinstance(argument, WantedMatrix):
                return self._load(argument)
            if not isinstance(argument, Operand):
                return argument
            if argument.rope:
                return ops.rotations(argument.rope)
            return ops.columns(noise, next(offsets), argument.width)

        return [ops.select_outputs(getattr(ops, name)(*map(real, arguments))) for name, arguments in self._trials]


def _error(name: str, actual: torch.Tensor, expected: torch.Tensor) -> float:
    """Of the worst row. But among keys that were rounded, a near tie can give a row another group."""
    sizes = expected.norm(dim=1)
    errors = (actual - expected).norm(dim=1) / sizes.clamp(min=float(sizes.mean()) or 1.0)
    return float(errors.median() if name == "sparse_attention" else errors.max())


def _sampling_fault(sampler: DeviceSampler, device: torch.device) -> str | None:
    logits = 3 * torch.randn(4, 128, generator=torch.Generator().manual_seed(0)).to(device)
    draws = [Draw(0), Draw(1, 2.0, key=2**63 + 1), Draw(2, 2.0, 20, 0.8, key=5), Draw(3, 2.0, min_p=0.3, key=6)]
    expected = Sampler().draw(logits, draws)
    tree = DraftTree([expected[0], expected[1] ^ 1, expected[1]], [-1, 0, 0], [1.0] * 3)
    if sampler.draw(logits, draws) != expected or sampler.walk(logits, [tree], draws) != [(2, expected[3])]:
        return "they draw other tokens than the CPU"
    return None
