"""Makes a batch's entries into requests, each with a digest by which its result can be recognised."""

import hashlib
import random
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from sooner.chat.entries import Entry, read_entry
from sooner.cli.flags import EngineFlags
from sooner.data import Record
from sooner.data.framing import Framing, as_messages
from sooner.errors import OptionError, RequestError
from sooner.finding import ollama
from sooner.finding.lookup import find_model
from sooner.options import Options
from sooner.sampling.params import SamplingParams
from sooner.weights.lora.adapter import find_adapted
from sooner.weights.opening import open_checkpoint

_SHAPING_OPTIONS = ("weights", "kv_cache_dtype", "tokenizer", "chat_template", "ignore_settings", "verifier")


class Question(NamedTuple):
    key: tuple[int, int]
    """The entry's number and the reply's, from 1."""
    record: Record
    entry: Entry | str
    """For one reply; or why there is none."""


@dataclass(frozen=True)
class Asking:
    model: str
    engine: EngineFlags
    params: SamplingParams
    framing: Framing
    thinking: bool | None = None

    def questions(self, records: Iterable[Record]) -> Iterator[Question]:
        for number, record in enumerate(records, 1):
            for reply, entry in enumerate(self.entries(record, number), 1):
                yield Question((number, reply), record, entry)

    def entries(self, record: Record, number: int) -> list[Entry | str]:
        """Seeds follow the entry's number, so that a resumed run gives the same text."""
        if record.error:
            return [record.error]
        try:
            entry = read_entry(record, self.framing, self.params)
        except (OptionError, RequestError) as error:
            return [str(error)]
        if self.thinking is not None and as_messages(entry.prompt) and "reasoning_effort" not in entry.shaping:
            entry = replace(entry, shaping={"enable_thinking": self.thinking} | entry.shaping)
        params = entry.params
        if params.seed is None and (seed := self.engine.get("seed")) is not None:
            params = replace(params, seed=random.Random(f"{seed} {number}").getrandbits(52))  # It fits JSON.
        return [replace(entry, params=one) for one in params.split()]

    def digest(self, record: Record, entry: Entry, max_tokens: int | None = None) -> str:
        """Defaults are left out, so that an option of a later release changes nothing.

        So is the entry's own limit, since an answer under a higher one only goes on. Format 1 had it in the digest.
        """
        params = _changed(vars(entry.params) | {"max_tokens": max_tokens}, SamplingParams())
        asked = (self._origin, record.id, record.category, entry.prompt, params, *entry.shaping.items())
        return hashlib.sha256(ascii(asked).encode()).hexdigest()[:16]

    @cached_property
    def _origin(self) -> object:
        options = [one for one in _changed(vars(Options(**self.engine)), Options()) if one[0] in _SHAPING_OPTIONS]
        base, found, adapter = find_adapted(self.model, self.engine.get("lora"), progress=False)
        options += [("lora", adapter.fingerprint())] if adapter else []
        path = find_model(base, progress=False, found=found)
        if manifest := ollama.manifest_of(base, path):  # Several of Ollama's models can share one file.
            options += [(kind, manifest.text(kind)) for kind in ("system", "messages", "params")]
        with open_checkpoint(path) as checkpoint:
            return checkpoint.fingerprint(), options


def _changed(given: dict[str, object], defaults: object) -> list[tuple[str, object]]:
    return sorted((name, value) for name, value in given.items() if value != getattr(defaults, name))
