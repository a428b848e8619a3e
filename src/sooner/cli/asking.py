"""Makes a batch's entries into requests, each with a digest by which its result can be recognised."""

from __future__ import annotations

import hashlib
import random
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from sooner.cli.flags import EngineFlags
from sooner.data import Record
from sooner.data.prompts import Framing, own_params
from sooner.errors import OptionError
from sooner.options import Options
from sooner.replies import Reply
from sooner.sampling.params import SamplingParams

if TYPE_CHECKING:
    from sooner.llm import Job

_SHAPING_OPTIONS = ("weights", "tokenizer", "chat_template", "verifier")


class Question(NamedTuple):
    key: tuple[int, int]
    """The entry's number and the reply's, from 1."""
    record: Record
    job: Job


@dataclass(frozen=True)
class Asking:
    model: str
    engine: EngineFlags
    params: SamplingParams
    framing: Framing

    def questions(self, records: Iterable[Record]) -> Iterator[Question]:
        for number, record in enumerate(records, 1):
            for reply, job in enumerate(self._jobs(record, number), 1):
                yield Question((number, reply), record, job)

    def digest(self, question: Question) -> str:
        """Defaults are left out, so that an option of a later release changes nothing."""
        if isinstance(question.job, Reply):
            return ""
        (prompt, params), record = question.job, question.record
        asked = (self._origin, record.id, record.category, prompt, _changed(params, SamplingParams()))
        return hashlib.sha256(ascii(asked).encode()).hexdigest()[:16]

    def _jobs(self, record: Record, number: int) -> list[Job]:
        """Seeds follow the entry's number, so that a resumed run gives the same text."""
        if record.error:
            return [Reply(error=record.error)]
        try:
            prompt, params = self.framing.frame_record(record), own_params(record, self.params)
        except OptionError as error:
            return [Reply(error=str(error))]
        if params.seed is None and (seed := self.engine.get("seed")) is not None:
            params = replace(params, seed=random.Random(f"{seed} {number}").getrandbits(52))  # It fits JSON.
        return [(prompt, one) for one in params.split()]

    @cached_property
    def _origin(self) -> object:
        from sooner.models.checkpoint import Checkpoint
        from sooner.models.folder import find_model

        options = [one for one in _changed(Options(**self.engine), Options()) if one[0] in _SHAPING_OPTIONS]
        with Checkpoint(find_model(self.model, progress=False)) as checkpoint:
            return checkpoint.fingerprint(), options


def _changed(given: object, defaults: object) -> list[tuple[str, object]]:
    return sorted((name, value) for name, value in vars(given).items() if value != getattr(defaults, name))
