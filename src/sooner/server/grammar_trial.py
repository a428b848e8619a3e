"""Compiles each new grammar in a process of its own first.

llguidance's own limits miss some: a long chain of references overflows its stack, and a long row of optional parts
takes all memory. Either would end the server. This file is also that process's program, so it imports little.
"""

import json
import resource
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache

from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

SECONDS = 5
MEMORY_BYTES = 2**30
STACK_BYTES = 8 * 2**20


class GrammarTrial:
    def __init__(self, vocab_size: int, added_tokens: Sequence[str]) -> None:
        self._vocabulary = (vocab_size, added_tokens)
        self._turns = threading.Semaphore(2)
        self.passes = lru_cache(maxsize=256)(self._passes)

    def _passes(self, source: str, cache_salt: str | None) -> bool:
        """A grammar that is merely wrong passes, and is explained when it is compiled.

        Verdicts are remembered by salt, or a quick one would tell that another tenant uses the same schema.
        """
        with self._turns:
            trial = subprocess.run(
                [sys.executable, "-P", __file__],
                input=json.dumps([source, *self._vocabulary]).encode(),
                capture_output=True,
                check=False,
                start_new_session=True,  # A Ctrl-C lets requests finish.
            )
        return trial.returncode >= 0


class _Bytes:
    """Quicker to index than the model's vocabulary, yet it has every id and name that a grammar may mention."""

    bos_token_id, eos_token_id = None, 256

    def __init__(self, vocab_size: int, names: list[str]) -> None:
        self.tokens = [bytes([byte]) for byte in range(256)] + [name.encode() for name in ("<end>", *names)]
        self.special_token_ids = list(range(256, len(self.tokens)))
        self.tokens += [b""] * (vocab_size - len(self.tokens))

    def __call__(self, text: bytes) -> list[int]:
        return list(text)


def _compile(source: str, vocab_size: int, names: list[str]) -> None:
    for kind, most in ((resource.RLIMIT_CPU, SECONDS), (resource.RLIMIT_DATA, MEMORY_BYTES), (resource.RLIMIT_CORE, 0)):
        with suppress(ValueError, OSError):  # The limit is lower already, or the system has none.
            resource.setrlimit(kind, (most, most))
    threading.stack_size(STACK_BYTES)
    vocabulary = LLTokenizer(TokenizerWrapper(_Bytes(vocab_size, names)))
    thread = threading.Thread(target=lambda: LLMatcher(vocabulary, source).compute_bitmask())
    thread.start()
    thread.join()


if __name__ == "__main__":
    _compile(*json.load(sys.stdin))
