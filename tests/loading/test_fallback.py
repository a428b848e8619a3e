"""Under device=auto, a GPU that turns out too small or broken gives way to the CPU."""

import weakref

import pytest
import torch

from sooner import LLM, ModelError, OptionError, SamplingParams
from sooner.backends.reference import ReferenceBackend
from sooner.loading import assembly, models
from sooner.loading.sharing import Sharing
from sooner.models.devices import CPU
from sooner.options import GPU_CHUNK_SIZE, Options
from sooner.weights.room import GB, WORKING_BYTES
from support.tiny import VOCAB_SIZE, save_tiny_model

GPU = torch.device("cuda", 99)
"""No machine has it, so any use of it fails."""
OPTIONS = {"draft": "none", "threads": 1, "max_batch": 1}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    save_tiny_model(folder := tmp_path_factory.mktemp("model"), num_hidden_layers=1)
    return folder


@pytest.fixture
def free(monkeypatch):
    """What the GPU has free, each time that it is asked."""
    answers = []
    monkeypatch.setattr(assembly, "choose_device", lambda options, _: CPU if options.device == "cpu" else GPU)
    monkeypatch.setattr(models, "free_memory", lambda device: GB if device == CPU else answers.pop(0))
    return answers


@pytest.fixture
def loaded(monkeypatch):
    """Lets the GPU take weights, and gives a weak reference to each back end that it had."""
    references, make = [], models.make_backend

    def stand_in(device, *others):
        if device == CPU:
            assert not any(reference() for reference in references), "the GPU's weights are still held"
            return make(device, *others)
        references.append(weakref.ref(backend := ReferenceBackend()))
        return backend

    monkeypatch.setattr(models, "make_backend", stand_in)
    return references


def assert_runs_on_the_cpu(model, caplog, cause):
    llms, params = (
        [LLM(model, device=name, **OPTIONS) for name in ("auto", "cpu")],
        SamplingParams(max_tokens=4, seed=0),
    )
    assert cause in caplog.text.partition("running on the CPU")[2]
    assert len({(llm.settings, *llm.generate([1], params)[0].token_ids) for llm in llms}) == 1


def test_weights_that_leave_no_room_for_logits_are_not_even_read(model, free, loaded, caplog):
    free.append(WORKING_BYTES + 4 * GPU_CHUNK_SIZE * VOCAB_SIZE)
    assert_runs_on_the_cpu(model, caplog, "GB of memory")
    assert not loaded


def test_weights_that_leave_no_room_for_a_context_are_dropped(model, free, loaded, caplog):
    free += [GB, 0]
    assert_runs_on_the_cpu(model, caplog, "of KV cache")
    assert loaded


def test_a_gpu_that_cannot_compute(model, free, caplog):
    free.append(GB)
    assert_runs_on_the_cpu(model, caplog, "PyTorch cannot compute on it")


@pytest.mark.parametrize("options", [{"device": "cuda"}, {"backend": "triton"}])
def test_a_gpu_that_was_asked_for_is_not_left(model, free, options):
    free.append(0)
    with pytest.raises(ModelError, match="GB of memory"):
        LLM(model, **OPTIONS, **options)


def test_engines_that_must_run_alike_do_not_leave_it(model, free):
    free.append(0)
    with pytest.raises(ModelError, match="GB of memory"):
        assembly.assemble(model, Options(**OPTIONS), Sharing())


def test_a_pool_that_was_asked_for_and_does_not_fit_is_an_error(model, free, loaded):
    free += [GB, GB]
    with pytest.raises(OptionError, match="kv_cache_gb is 2"):
        LLM(model, **OPTIONS, kv_cache_gb=2)
