"""The draft store is saved as it goes, and engines that share a folder add to it."""

import errno
import gc
import itertools
import os
import subprocess
import sys
import threading
import time

import filelock
import numpy as np
import pytest
import safetensors.numpy
import torch
from hypothesis import given
from hypothesis import strategies as st

from sooner import LLM, DraftContext, DraftHost, DraftTree, FileError, Outcome, SamplingParams
from sooner.drafters import store as store_module
from sooner.drafters.recycle import RecycleDrafter
from sooner.drafters.store import DraftStore
from sooner.drafters.suffix import SuffixDrafter
from sooner.drafters.suffix.index import partition_of
from sooner.drafters.suffix.journal import SuffixJournal

VOCAB = 50
GREEDY = SamplingParams(temperature=0, max_tokens=30, ignore_eos=True)
IDLE_AFTER_ONE_ANSWER = """
import sys
from sooner import LLM, SamplingParams
from sooner.drafters import store

store.SAVE_SECONDS /= 400
llm = LLM(sys.argv[1], draft=["suffix", "recycle"], draft_tokens=8, draft_store=sys.argv[2], threads=1)
print(*llm.generate("Once", SamplingParams(temperature=0, max_tokens=30, ignore_eos=True))[0].token_ids, flush=True)
sys.stdin.read()
"""


class Learner:
    """An engine's drafters and store, without the model."""

    def __init__(self, folder, limit=1000, tokenizer="tokenizer"):
        self.suffix, self.recycle = SuffixDrafter(max_tokens=limit), RecycleDrafter(max_contexts=limit)
        for drafter in (self.suffix, self.recycle):
            drafter.attach(DraftHost(VOCAB))
        self.store = DraftStore(folder, tokenizer)
        self.store.load([self.suffix, self.recycle])

    def begin(self, salt=None):
        return DraftContext(0, [0], 1, SamplingParams(cache_salt=salt), max_nodes=4, max_depth=4)

    def write(self, context, tokens):
        for token in tokens:
            context.tokens.append(token)
            self.recycle.observe([Outcome(context, [token], DraftTree(), 0)], 20 * torch.eye(VOCAB)[[token]])
            self.suffix.draft([context])

    def answer(self, tokens, salt=None):
        self.write(context := self.begin(salt), tokens)
        self.suffix.release(context)
        return self

    def recycled(self, tokens, salt=None):
        context = self.begin(salt)
        context.tokens += tokens
        return self.recycle.draft([context])[0].tokens[:1]


def texts_of(state):
    return [state["tokens"][begin:end].tolist() for begin, end in itertools.pairwise(state["offsets"])]


def texts(folder):
    path = folder / "suffix.safetensors"
    return texts_of(safetensors.numpy.load_file(path)) if path.exists() else []


def versions(folder):
    return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in folder.rglob("*.safetensors")}


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def fill_disk(descriptor):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.fixture
def hurried(monkeypatch):
    monkeypatch.setattr(store_module, "SAVE_SECONDS", 0.01)


def test_an_idle_engine_that_is_killed_has_saved_its_answer(model, tmp_path):
    command = [sys.executable, "-c", IDLE_AFTER_ONE_ANSWER, model, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        answer = list(map(int, process.stdout.readline().split()))
        eventually(lambda: texts(tmp_path) == [answer] and (tmp_path / "recycle.safetensors").exists())
        process.kill()
    with LLM(model, draft=["suffix", "recycle"], draft_tokens=8, draft_store=tmp_path, threads=1) as llm:
        assert llm.generate("Once", GREEDY)[0].stats.accepted_tokens > 20


def test_a_rolling_restart_keeps_what_each_engine_learned(model, tmp_path):
    old, new, idle = (LLM(model, draft=["suffix", "recycle"], draft_store=tmp_path, threads=1) for _ in range(3))
    answers = [llm.generate(prompt, GREEDY)[0].token_ids for llm, prompt in [(old, "Once"), (new, "Twice")]]
    old.close()
    new.close()
    before = versions(tmp_path)
    idle.close()
    assert versions(tmp_path) == before
    assert texts(tmp_path) == answers
    assert "sooner-draft-store" not in {thread.name for thread in threading.enumerate()}


def test_steps_go_on_during_a_save(model, tmp_path, hurried, monkeypatch):
    is_writing, may_end = threading.Event(), threading.Event()
    monkeypatch.setattr(os, "fsync", lambda descriptor: (is_writing.set(), may_end.wait(60)))
    with LLM(model, draft=["suffix", "recycle"], draft_store=tmp_path, threads=1) as llm:
        [first] = llm.generate("Once", GREEDY)
        assert is_writing.wait(60)
        [second] = llm.generate("Twice", GREEDY)
        assert not versions(tmp_path)
        may_end.set()
    assert texts(tmp_path) == [first.token_ids, second.token_ids]


def test_an_engine_may_be_collected_in_the_middle_of_its_own_save(model, tmp_path, hurried, monkeypatch):
    is_dropped = threading.Event()
    monkeypatch.setattr(os, "fsync", lambda descriptor: (is_dropped.wait(60), gc.collect()))
    llm = LLM(model, draft="suffix", draft_store=tmp_path, threads=1)
    llm.cycle = llm
    llm.generate("Once", GREEDY)
    eventually(lambda: list(tmp_path.glob(".suffix.*")))
    llm.generate("Twice", GREEDY)
    del llm
    is_dropped.set()
    eventually(lambda: [len(text) for text in texts(tmp_path)] == [30, 30])


def test_saves_and_restarts_add_no_copies_and_write_only_news(tmp_path):
    learner = Learner(tmp_path).answer([1, 2, 3]).answer([1, 2, 3])
    learner.store.save()
    before = versions(tmp_path)
    learner.store.save()
    Learner(tmp_path).store.close()
    assert versions(tmp_path) == before
    learner.answer([1, 2, 4]).store.close()
    restarted = Learner(tmp_path)
    for name in ("suffix", "recycle"):
        expected, found = (getattr(one, name).export_state() for one in (learner, restarted))
        assert all(np.allclose(expected[key], found[key]) for key in expected if key != "tokens" or name == "suffix")
    assert texts(tmp_path) == [[1, 2, 3], [1, 2, 3], [1, 2, 4]]


def test_an_answer_is_saved_while_it_is_written_and_replaced_as_it_grows(tmp_path):
    slow, other = Learner(tmp_path), Learner(tmp_path)
    slow.write(context := slow.begin(), [1, 2])
    slow.store.save()
    assert texts(tmp_path) == [[1, 2]]
    other.answer([1, 2], "tenant").answer([7, 8]).store.save()
    slow.write(context, [3])
    slow.store.save()
    slow.write(context, [4])
    slow.suffix.release(context)
    slow.store.save()
    assert texts(tmp_path) == [[1, 2], [7, 8], [1, 2, 3, 4]]
    partitions = Learner(tmp_path).suffix.export_state()["partitions"].tolist()
    assert partitions == list(map(partition_of, ["tenant", None, None]))


def test_recycled_contexts_merge_within_their_tenants(tmp_path):
    first, second = Learner(tmp_path), Learner(tmp_path)
    first.answer([1, 2], "a").answer([5, 6]).answer([5, 6]).answer([8, 9]).store.save()
    second.answer([1, 3], "b").answer([5, 7]).answer([8, 10]).store.save()
    merged = Learner(tmp_path)
    assert [merged.recycled([1], salt) for salt in ("a", "b", None)] == [[2], [3], []]
    assert (merged.recycled([5]), merged.recycled([8])) == ([6], [10])


def test_the_oldest_gives_way_at_the_size_limit(tmp_path):
    first, second = Learner(tmp_path, limit=6), Learner(tmp_path, limit=6)
    first.answer([1, 2]).answer([3, 4, 5]).store.save()
    second.answer([6, 7, 8, 9]).store.save()
    assert texts(tmp_path) == [[4, 5], [6, 7, 8, 9]]
    assert safetensors.numpy.load_file(tmp_path / "recycle.safetensors")["contexts"][:, 1].tolist() == [
        6,
        6,
        7,
        7,
        8,
        8,
    ]


@given(st.lists(st.tuples(st.sampled_from(["write", "stop", "collect", "save"]), st.integers(0, 3), st.integers(1, 2))))
def test_any_order_of_steps_saves_and_failures_stores_each_answer_once(events):
    journals, stored = [SuffixJournal(1000), SuffixJournal(1000)], None
    running, contexts, collected = {}, [], set()
    ending = [(action, engine, 0) for engine in (0, 1) for action in ("collect", "save")]
    for action, slot, token in events + ending:
        journal = journals[slot % 2]
        if action == "write":
            if slot not in running:
                contexts.append(running.setdefault(slot, DraftContext(0, [0], 1)))
                journal.start(running[slot])
            running[slot].tokens.append(token)
        elif action == "stop" and slot in running:
            journal.stop(running.pop(slot))
        elif action == "collect" and journal.collect():
            collected.add(journal)
        elif action == "save" and journal in collected:
            collected.remove(journal)
            stored = journal.merge(stored)
            journal.mark_saved()
    assert sorted(texts_of(stored) if stored else []) == sorted(context.tokens[1:] for context in contexts)


def test_a_full_disk_is_reported_once_and_costs_nothing_when_it_passes(tmp_path, hurried, monkeypatch, caplog):
    learner, attempts = Learner(tmp_path).answer([1, 2]), []
    with monkeypatch.context() as full:
        full.setattr(os, "fsync", lambda descriptor: fill_disk(attempts.append(descriptor)))
        learner.store.save_periodically()
        eventually(lambda: len(attempts) > 6)
        learner.answer([3, 4])
    eventually(lambda: texts(tmp_path) == [[1, 2], [3, 4]])
    learner.store.close()
    assert caplog.text.count("suffix.safetensors (No space left") == 1
    assert [Learner(tmp_path).recycled([token]) for token in (1, 3)] == [[2], [4]]


def test_no_more_waits_for_a_save_than_the_store_would_keep():
    journal = SuffixJournal(10)
    for token in range(100):
        journal.start(context := DraftContext(0, [token] * 5, 1))
        journal.stop(context)
    assert len(journal._unsaved) == 3


def test_a_frozen_engine_delays_a_save_and_does_not_hang_it(tmp_path, monkeypatch):
    monkeypatch.setattr(store_module, "LOCK_SECONDS", 0.01)
    learner = Learner(tmp_path).answer([1, 2])
    with filelock.FileLock(tmp_path / ".lock"), pytest.raises(FileError, match="another engine has held"):
        learner.store.save()
    learner.store.save()
    assert texts(tmp_path) == [[1, 2]]


def test_a_file_that_changed_since_the_start_is_never_overwritten(tmp_path):
    learner = Learner(tmp_path).answer([1, 2])
    Learner(tmp_path, tokenizer="another").answer([3, 4]).store.save()
    with pytest.raises(FileError, match="another tokenizer"):
        learner.store.save()
    assert texts(tmp_path) == [[3, 4]]
    for path in versions(tmp_path):
        path.write_bytes(b"damaged")
    learner.store.save()
    assert texts(tmp_path) == [[1, 2]]
    assert (tmp_path / "suffix.safetensors.set-aside-1").read_bytes() == b"damaged"


def test_a_long_corpus_is_stored_once(tmp_path):
    book, seen = list(range(VOCAB)) * 400, []
    for _ in range(3):
        learner = Learner(tmp_path, limit=100_000)
        learner.suffix.preload([book])
        learner.store.close()
        seen.append(versions(tmp_path))
    assert texts(tmp_path) == [book]
    assert seen[0] == seen[-1]
