"""How far a run has come, and the checkpoint that holds it."""

import pickle
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch

from sooner.errors import FileError, one_line
from sooner.system.files import replacing

FORMAT = 2
"""1 has no mark, and does not say which weights were kept."""


@dataclass
class History:
    step: int = 0
    steps: int = 0
    """As many of the planned ones as there is time for."""
    planned_steps: int = 0
    seconds: float = 0.0
    """Of the whole job, over all its runs."""
    losses: list[float] = field(default_factory=list)
    acceptance: dict[int, float] = field(default_factory=dict)
    """The held-out score, by step."""
    kept_score: float = 0.0
    """Of the weights in the drafter's folder. 0 if there are none."""
    kept_step: int = 0
    """Theirs. 0 if they are from before training began anew."""


class Checkpoint:
    def __init__(self, work: Path) -> None:
        self._path = work / "checkpoint.pt"

    def save(self, history: History, state: Mapping[str, Any]) -> None:
        with replacing(self._path) as file:
            try:
                torch.save({"format": FORMAT, "history": asdict(history), **state}, file)
            except RuntimeError as error:  # PyTorch's writer hides a full disk behind an error of its own.
                raise error.__context__ or error from None

    def read_history(self) -> History:
        if not self._path.exists():
            return History()
        with self.opened(torch.device("meta")) as state:
            history = History(**state["history"])
        if "format" not in state and (best := max(history.acceptance, key=history.acceptance.__getitem__)):
            history.kept_step, history.kept_score = best, history.acceptance[best]
        return history

    @contextmanager
    def opened(self, device: torch.device) -> Iterator[dict[str, Any]]:
        try:
            state = torch.load(self._path, map_location=device, weights_only=True)
            if (version := state.get("format", 1)) > FORMAT:
                raise FileError(f"{self._path} has format {version}, and this release reads {FORMAT}; upgrade Sooner")
            yield state
        except (OSError, RuntimeError, EOFError, KeyError, pickle.UnpicklingError) as error:
            raise FileError(f"cannot read {self._path} ({one_line(error)[:100]}); delete it to train afresh") from None
