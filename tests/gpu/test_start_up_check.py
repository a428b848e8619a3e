"""The check passes sound kernels, and finds faults in just the ones that a model runs."""

import json
import logging
import re
from contextlib import contextmanager, nullcontext
from dataclasses import replace

import pytest
import torch

from sooner import LLM, SamplingParams
from sooner.backends.base import Reach
from sooner.backends.gpu import attention
from sooner.backends.gpu.backend import TritonBackend
from sooner.backends.gpu.program import Program
from sooner.backends.gpu.states import GpuStateStore
from sooner.backends.gpu.store import GpuKvStore
from sooner.backends.reference import ReferenceBackend
from sooner.errors import DeviceError
from sooner.models import gpu_check
from sooner.models.architecture import Architecture
from sooner.models.layout import DecoderLayout
from sooner.models.registry import families
from sooner.models.trials import list_trials
from sooner.weights.opening import open_checkpoint
from sooner.weights.wanted import WantedMatrix
from support.simulated_device import DEVICE, SimulatedDevice
from support.tiny import save_tiny_model

SAMPLES = [(kind, name) for kind, (family, _) in families().items() for name in family.samples or ["plain"]]


@contextmanager
def laid_out(folder, kind, name=None, weights="auto", **settings):
    samples = families()[kind][0].samples
    save_tiny_model(folder, kind, dtype=torch.bfloat16, **samples.get(name or next(iter(samples), ""), {}) | settings)
    with open_checkpoint(folder) as checkpoint:
        yield DecoderLayout(Architecture.from_folder(folder), checkpoint, weights)


@pytest.fixture
def only(monkeypatch):
    """Spares the interpreter the other trials."""

    def keep(name):
        monkeypatch.setattr(gpu_check, "list_trials", lambda *given: [t for t in list_trials(*given) if t.name == name])

    return keep


@pytest.mark.parametrize(("kind", "weights"), [("gemma4_text", "int4"), ("qwen4_exp_text", "auto")])
def test_sound_kernels_pass(device, tmp_path, monkeypatch, kind, weights):
    simulated = SimulatedDevice(monkeypatch) if device.type == "cpu" else None
    with laid_out(tmp_path, kind, weights=weights) as layout, simulated or nullcontext():
        assert gpu_check.find_fault(TritonBackend(DEVICE if simulated else device), layout) is None


@pytest.mark.parametrize(("kind", "name"), SAMPLES)
def test_every_family_has_trials_that_run_when_its_matrices_are_cut(tmp_path, monkeypatch, kind, name):
    for limit in ("_MOST_OUTPUTS", "_MOST_INPUTS", "_MOST_OF_EXPERT"):
        monkeypatch.setattr(f"sooner.models.trials.{limit}", 32)
    with laid_out(tmp_path, kind, name) as layout:
        trials = list_trials(layout, 4)
        rig = gpu_check._Rig(ReferenceBackend(), layout, trials, 8)
        results = rig.run(rig.chain(0, 0, 8, outputs=8))
    assert all(result.isfinite().all() and result.any() for result in results)


def test_the_trials_of_a_big_model_are_few_and_small(tmp_path):
    class Unread(DecoderLayout):
        def __init__(self, architecture):
            builder = architecture.outline().builder
            self.architecture, self.shard = architecture, builder.shard
            self.caches, self.states, self.reader = builder.caches, builder.states, self

        def spec(self, wanted):
            return wanted.spec(torch.bfloat16)

    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen3_5_moe_text"}))
    trials = list_trials(layout := Unread(Architecture.from_folder(tmp_path)), 254)
    assert {"experts", "delta_rule", "convolve", "attention", "weigh"} <= {name for name, _ in trials}
    assert len(trials) < 25
    matrices = [one for _, arguments in trials for one in arguments if isinstance(one, WantedMatrix)]
    assert sum(layout.spec(one).bytes for one in matrices) < 150e6


@pytest.mark.parametrize(
    ("kind", "lost"), [("qwen3", {"key_norm": None}), ("gpt_oss", {"sinks": None}), ("gpt_oss", {"reach": Reach()})]
)
def test_a_fault_in_one_way_of_attending_is_found(backend, tmp_path, monkeypatch, only, kind, lost):
    attend = Program.attention
    monkeypatch.setattr(Program, "attention", lambda ops, *given: attend(ops, *given[:2], replace(given[2], **lost)))
    only("attention")
    with laid_out(tmp_path, kind) as layout:
        assert re.fullmatch(r"`attention` is \d+% off", gpu_check.find_fault(backend, layout))


@pytest.mark.parametrize(
    ("owner", "method", "name"), [(GpuKvStore, "move", "attention"), (GpuStateStore, "fold", "convolve")]
)
def test_a_fault_in_keeping_a_path_is_found(backend, tmp_path, monkeypatch, only, owner, method, name):
    monkeypatch.setattr(owner, method, lambda *_, **__: None)
    only(name)
    with laid_out(tmp_path, "lfm2") as layout:
        assert gpu_check.find_fault(backend, layout) == f"`{name}` gives a token other bits in another batch"


def test_failing_kernels_give_way_to_the_reference(shallow, monkeypatch, caplog):
    def crash(*_):
        raise RuntimeError("no compiler")

    monkeypatch.setattr(attention, "fold_runs", crash)
    with caplog.at_level(logging.WARNING, "sooner"):
        llm = LLM(shallow, backend="triton", kv_cache_gb=0.002)
    assert "failed their check" in caplog.text
    assert "no compiler" in caplog.text
    assert " on reference" in llm.settings
    assert len(llm.generate([1], SamplingParams(max_tokens=7, ignore_eos=True))[0].token_ids) == 7


def test_a_device_that_a_kernel_has_broken_is_not_given_to_the_reference(shallow, monkeypatch):
    def crash(*_, **__):
        monkeypatch.setattr(torch, "ones", crash)
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    monkeypatch.setattr(gpu_check, "_Rig", crash)
    with pytest.raises(DeviceError, match=r"a kernel broke it .*illegal memory access.*; use device=cpu"):
        LLM(shallow, backend="triton", kv_cache_gb=0.002)
