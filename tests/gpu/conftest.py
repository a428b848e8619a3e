"""These tests run on a GPU where there is one, and otherwise in Triton's interpreter."""

import os
from dataclasses import replace

import pytest
import torch

from support.tiny import save_tiny_model


def quicken_interpreter():
    """It patches the whole language anew for each call within a kernel, and makes checks that nothing reads."""
    from triton.runtime.interpreter import InterpretedFunction, interpreter_builder

    interpreter_builder.options = replace(interpreter_builder.options, sanitize_overflow=False)
    first_call = InterpretedFunction.__call__

    def call(function, *arguments, **named):
        if rewritten := function.rewritten_fn.get(function.fn):
            return rewritten(*arguments, **named)
        return first_call(function, *arguments, **named)

    InterpretedFunction.__call__ = call


if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
    quicken_interpreter()


@pytest.fixture(scope="session")
def device():
    return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


@pytest.fixture(scope="session")
def backend(device):
    from sooner.backends.gpu.backend import TritonBackend

    return TritonBackend(device)


@pytest.fixture(scope="session")
def sampler(backend):
    from sooner.sampling.device import DeviceSampler

    return DeviceSampler(backend.guesses)


@pytest.fixture(scope="session")
def shallow(tmp_path_factory):
    """One layer in bfloat16, since the interpreter is slow."""
    save_tiny_model(folder := tmp_path_factory.mktemp("shallow"), dtype=torch.bfloat16, num_hidden_layers=1)
    return folder
