"""How ranks on GPUs end. A stand-in takes NCCL's place: its abort waits until no graph holds one of its calls."""

import threading
from types import SimpleNamespace

import pytest
import torch
from torch import distributed

from sooner.models.architecture import Architecture
from sooner.models.layout import DecoderLayout
from sooner.parallel import group as groups
from sooner.parallel import ranks
from sooner.parallel.sharded import DecoderShard
from sooner.weights.opening import open_checkpoint


@pytest.fixture
def nccl(monkeypatch):
    class Nccl:
        Options = SimpleNamespace
        on_abort = None

        def __init__(self, *_):
            pass

        def abort(self):
            Nccl.on_abort()

    monkeypatch.setattr(groups.c10d, "ProcessGroupNCCL", Nccl, raising=False)
    monkeypatch.setattr(groups.Group, "sum", lambda *_: None)
    return Nccl


def lone_group():
    return groups.Group(distributed.HashStore(), 0, 1, torch.device("cuda", 0), is_local=True)


def test_graphs_are_dropped_before_nccl_is_aborted(nccl, backend, shallow):
    group, left = lone_group(), []
    with open_checkpoint(shallow) as checkpoint:
        decoder = DecoderShard(DecoderLayout(Architecture.from_folder(shallow), checkpoint, "auto"), backend, group)
    decoder.allocate(4)
    assert decoder._forward._graphs
    nccl.on_abort = lambda: left.append(len(decoder._forward._graphs))
    group.abort()
    group.abort()  # A rank's death and the engine's end both ask.
    assert left == [0]


def test_an_abort_that_hangs_is_not_awaited(nccl, monkeypatch):
    monkeypatch.setattr(groups, "_SECONDS_TO_ABORT", 0.05)
    end, waits = threading.Event(), []
    nccl.on_abort = lambda: waits.append(end.wait(30))
    lone_group().abort()
    assert waits == []
    end.set()


def test_a_following_rank_aborts_too(nccl, monkeypatch):
    aborts = []
    nccl.on_abort = lambda: aborts.append(1)
    monkeypatch.setattr(ranks.rendezvous, "accept", lambda *_: vars(ranks._Job("", "", "", 1, "", "", "", "cuda:0", 1)))
    monkeypatch.setattr(ranks, "_serve", lambda *_: None)
    ranks.follow(distributed.HashStore(), 0, 0, is_local=True)
    assert aborts == [1]
