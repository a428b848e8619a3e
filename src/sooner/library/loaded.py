"""An engine that a program owns, until it is closed or the program ends."""

import weakref
from contextlib import ExitStack
from typing import Any

from sooner.engine.engine import Engine
from sooner.errors import SoonerError
from sooner.loading.assembly import Assembly, assemble
from sooner.options import Options
from sooner.system import forks


class Loaded:
    def __init__(self, model: Any, options: Options) -> None:
        assembly = assemble(model, options)
        self.assembly: Assembly | None = assembly
        """None once it may no longer be used."""
        self.settings, self.default_params = assembly.settings, assembly.default_params
        self.tokenizer, self.max_model_len = assembly.engine.tokenizer, assembly.engine.max_model_len
        self.closing = ExitStack()
        self.closing.callback(assembly.close)
        self.shut_down = weakref.finalize(self, self.closing.close)
        self._inherited: Assembly | None = None
        forks.in_child(self, Loaded._disown)

    @property
    def engine(self) -> Engine:
        if self._inherited is not None:
            raise SoonerError(
                "this LLM belongs to the process that this one was forked from; make one here, or use threads"
            )
        if (assembly := self.assembly) is None:
            raise SoonerError("this LLM is closed; make another")
        return assembly.engine

    def _disown(self) -> None:
        """In a forked child. The engine's threads are missing, and its processes and draft store are the parent's."""
        self.shut_down.detach()
        self._inherited, self.assembly = self._inherited or self.assembly, None
