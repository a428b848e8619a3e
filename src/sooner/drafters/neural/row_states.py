"""The hidden states that a network hands from a row to its children."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from sooner.backends.host_views import as_tensor, host_view
from sooner.backends.memory import upload
from sooner.drafters.neural.tree_builder import TreeBuilder

State = Any
"""A row of an array on the CPU, where PyTorch would take longer than a small network, and of a tensor elsewhere."""


def copy_states(states: torch.Tensor, rows: Sequence[int]) -> list[State]:
    view = host_view(states)
    return list(states[upload(rows, states.device)]) if view is None else [view[row].copy() for row in rows]


def keep_states(builders: Sequence[TreeBuilder], states: torch.Tensor) -> None:
    """Those of the pass that has just run."""
    view = host_view(states)
    rows = iter(states.clone() if view is None else view.copy())
    for builder in builders:
        for row in builder.level:
            builder.states[row] = next(rows)


def stack_states(states: list[State]) -> torch.Tensor:
    return as_tensor(np.array(states)) if isinstance(states[0], np.ndarray) else torch.stack(states)
