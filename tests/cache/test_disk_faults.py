"""Whatever happens to the KV store's folder costs only time."""

import errno
import fcntl
import os
import resource
import shutil
import signal
import stat
import threading
import time
from contextlib import contextmanager
from dataclasses import replace

import pytest

from sooner import OptionError
from sooner.cache.disk.folder import LEDGER, SUBFOLDER, UNFINISHED, Folder
from sooner.models.registry import families
from support.kv_store import PARAMS, PROMPT, STORED, answer, bits, entries, place_of, prompt_of, start
from support.servers import ForkedServer, Replicas, Server, wait_until
from support.tiny import save_tiny_model

PAGES, ENTRY_BYTES = 13, 12288
"""Of a prompt with its answer, and of each on the disk."""


@pytest.fixture(scope="module")
def expected(model):
    return bits(answer(model, None))


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records]


def flip(path, place):
    content = bytearray(path.read_bytes())
    content[place] ^= 1
    path.write_bytes(content)


@contextmanager
def stalled_disk(monkeypatch):
    """Enter it before the engine starts."""
    may_go, tidy = threading.Event(), Folder.tidy
    monkeypatch.setattr(Folder, "tidy", lambda folder: may_go.wait() and tidy(folder))
    try:
        yield may_go.set
    finally:
        may_go.set()


DAMAGE = {
    "content": lambda path, other: flip(path, -5000),
    "format": lambda path, other: flip(path, 8),
    "truncated": lambda path, other: os.truncate(path, 5000),
    "empty": lambda path, other: os.truncate(path, 0),
    "zeros": lambda path, other: path.write_bytes(bytes(path.stat().st_size)),
    "another entry": lambda path, other: shutil.copy(other, path),
    "link": lambda path, other: (path.unlink(), path.symlink_to(other)),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_is_reported_once_and_mended(model, expected, tmp_path, caplog, damage):
    answer(model, tmp_path)
    for path in (files := entries(tmp_path))[5:]:
        DAMAGE[damage](path, files[0])
    for cached in (5 * 16, STORED):
        reply = answer(model, tmp_path)
        assert (reply.stats.cached_tokens, bits(reply)) == (cached, expected)
    [warning] = warnings_in(caplog)
    assert "damaged" in warning


@pytest.mark.parametrize("kind", ["gemma3_text", "qwen3_5_text"])
def test_any_entry_of_windows_or_states_may_be_damaged(tmp_path, kind):
    save_tiny_model(model := tmp_path / "model", kind, **next(iter(families()[kind][0].samples.values())))
    first = answer(model, tmp_path, PROMPT[:100])
    turn = PROMPT[:100] + first.token_ids + PROMPT[:60]
    expected, cached = bits(answer(model, tmp_path, turn)), set()
    for path in [path for path in entries(tmp_path) if place_of(path) in (2, 8, 10)]:
        flip(path, -1)
        reply = answer(model, tmp_path, turn)
        assert bits(reply) == expected
        cached.add(reply.stats.cached_tokens)
    assert len(cached - {0, 176}) > 0, "it never went on from an earlier window or snapshot"
    assert answer(model, tmp_path, turn).stats.cached_tokens == 176


def test_only_the_owner_can_read(model, tmp_path):
    before = os.umask(0)
    try:
        answer(model, store := tmp_path / "store")
        (store / SUBFOLDER).chmod(0o755)
        answer(model, store)
    finally:
        os.umask(before)
    modes = {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in [store, *store.rglob("*")]}
    assert modes == {(True, 0o700), (False, 0o600)}


def test_another_users_folder_is_refused(model, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    with pytest.raises(OptionError, match="a folder of your own"):
        start(model, tmp_path)


def test_the_least_recently_used_text_goes_from_its_end(model, tmp_path):
    (tmp_path / SUBFOLDER).mkdir()
    others = [tmp_path / f"{'0' * 64}-0.kv", tmp_path / SUBFOLDER / "notes.txt"]
    for path in others:
        path.write_bytes(bytes(10**6))
        os.utime(path, (0, 0))

    def cached(seed):
        reply = answer(model, tmp_path, prompt_of(seed), kv_store_gb=34 * ENTRY_BYTES / 1e9)
        assert len(entries(tmp_path)) <= 34
        return reply.stats.cached_tokens

    assert [cached(seed) for seed in (1, 2, 1, 3, 1)] == [0, 0, STORED, 0, STORED]
    left = len(entries(tmp_path)) - 2 * PAGES
    assert cached(2) == 16 * left > 0
    assert all(path.exists() for path in others)


def test_a_limit_below_one_text_keeps_its_start(model, expected, tmp_path, caplog):
    answer(model, tmp_path)
    start(model, tmp_path, kv_store_gb=6.5 * ENTRY_BYTES / 1e9).close()
    assert list(map(place_of, entries(tmp_path))) == list(range(5))
    for cached in (5 * 16, 6 * 16):
        caplog.clear()
        reply = answer(model, tmp_path, kv_store_gb=6.5 * ENTRY_BYTES / 1e9)
        assert (reply.stats.cached_tokens, bits(reply)) == (cached, expected)
        [warning] = warnings_in(caplog)
        assert "raise kv_store_gb" in warning


def test_two_engines_share_entries_and_one_limit(model, expected, tmp_path, caplog):
    limit = {"kv_store_gb": 60 * ENTRY_BYTES / 1e9}
    with start(model, tmp_path, **limit) as one, start(model, tmp_path, **limit) as other:
        one.generate(PROMPT, PARAMS)
        wait_until(lambda: len(entries(tmp_path)) == PAGES)
        [reply] = other.generate(PROMPT, PARAMS)
        assert (reply.stats.cached_tokens, bits(reply)) == (STORED, expected)
        for seed in range(1, 6):
            for llm in (one, other):
                llm.generate([prompt_of(seed), prompt_of(seed + 10 * (llm is one))], PARAMS)
    assert 3 * PAGES <= len(entries(tmp_path)) <= 60
    assert not [warning for warning in warnings_in(caplog) if "too small" not in warning]
    assert answer(model, tmp_path, prompt_of(15)).stats.cached_tokens == STORED


def test_an_engine_that_is_frozen_with_the_lock_holds_up_nobody(model, expected, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("sooner.cache.disk.folder.LOCK_SECONDS", 0.05)
    answer(model, tmp_path, PROMPT[:100])
    with (tmp_path / SUBFOLDER / LEDGER).open() as ledger:
        fcntl.flock(ledger, fcntl.LOCK_EX)
        reply = answer(model, tmp_path)
    assert (reply.stats.cached_tokens, bits(reply)) == (96, expected)
    [warning] = warnings_in(caplog)
    assert "another engine" in warning


def test_writes_that_fail_leave_nothing_and_are_taken_up_again(model, expected, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("sooner.cache.disk.folder.PAUSE_SECONDS", 0)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with start(model, tmp_path) as llm:
        writer = llm._engine.scheduler.disk._writer
        resource.setrlimit(resource.RLIMIT_FSIZE, (ENTRY_BYTES // 2, limits[1]))
        try:
            [reply] = llm.generate(PROMPT, PARAMS)
            wait_until(lambda: writer._done == PAGES)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert (bits(reply), os.listdir(tmp_path / SUBFOLDER)) == (expected, [LEDGER])
        llm.generate(PROMPT, PARAMS)
    assert len(entries(tmp_path)) == PAGES
    [warning] = warnings_in(caplog)
    assert "cannot write" in warning


def test_on_a_small_disk_old_texts_make_room_and_some_stays_free(model, tmp_path, monkeypatch):
    usage, total = shutil.disk_usage(tmp_path), 20 * ENTRY_BYTES
    free = lambda: total - len(entries(tmp_path)) * ENTRY_BYTES  # noqa: E731
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(total=total, free=free()))
    assert [answer(model, tmp_path, prompt_of(seed)).stats.cached_tokens for seed in (1, 2, 2)] == [0, 0, STORED]
    assert free() > 0


def test_a_read_only_disk_is_still_read(model, expected, tmp_path, monkeypatch, caplog):
    answer(model, tmp_path)
    flip(entries(tmp_path)[7], -1)

    def refuse(*_, **__):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    real_open = os.open
    monkeypatch.setattr(os, "open", lambda path, flags, *more: (refuse if flags & 3 else real_open)(path, flags, *more))
    for name in ("mkdir", "unlink", "utime"):
        monkeypatch.setattr(os, name, refuse)
    for store, cached, warnings in ((tmp_path, 7 * 16, 2), (tmp_path / "absent", 0, 1)):
        caplog.clear()
        reply = answer(model, store)
        assert (reply.stats.cached_tokens, bits(reply), len(caplog.records)) == (cached, expected, warnings)


def test_a_deleted_folder_fills_again(model, expected, tmp_path):
    with start(model, store := tmp_path / "store") as llm:
        llm.generate(PROMPT, PARAMS)
        wait_until(lambda: llm._engine.scheduler.disk._writer._done == PAGES)
        shutil.rmtree(store)
        llm.generate(PROMPT, PARAMS)
    reply = answer(model, store)
    assert (reply.stats.cached_tokens, bits(reply)) == (STORED, expected)


@pytest.mark.parametrize("copies", [100, 4, 0])
def test_pages_that_are_reused_before_the_disk_gets_to_them(model, expected, tmp_path, monkeypatch, copies):
    """The pool holds one text. What does not fit in the bounded copies is left out, never stored wrongly."""
    with stalled_disk(monkeypatch) as resume, start(model, tmp_path, kv_cache_gb=0.00015, max_model_len=224) as llm:
        monkeypatch.setattr("sooner.cache.disk.writer.MOST_COPIED_BYTES", copies * llm._engine.model.page_bytes)
        for prompt in (PROMPT, prompt_of(1), prompt_of(2)):
            llm.generate(prompt, PARAMS)
        assert not entries(tmp_path)
        resume()
        wait_until(lambda: llm._engine.scheduler.disk._writer._done == 3 * PAGES)
        assert len(entries(tmp_path)) == min(3 * PAGES, PAGES + copies)
        [reply] = llm.generate(PROMPT, PARAMS)
    assert (reply.stats.cached_tokens, bits(reply)) == (STORED * (copies == 100), expected)


def test_a_disk_that_hangs_does_not_keep_the_engine_from_closing(model, expected, tmp_path, monkeypatch):
    monkeypatch.setattr("sooner.cache.disk.writer.STUCK_SECONDS", 0.05)
    with stalled_disk(monkeypatch):
        assert bits(answer(model, tmp_path)) == expected


def test_others_step_during_a_slow_read_which_may_be_aborted_or_interrupted(model, expected, tmp_path, monkeypatch):
    answer(model, tmp_path, long := prompt_of(1, 480))
    readv = os.readv
    monkeypatch.setattr(os, "readv", lambda *arguments: time.sleep(0.03) or readv(*arguments))
    with start(model, tmp_path) as llm:
        engine = llm._engine
        engine.add(decoding := engine.prepare([1, 2], replace(PARAMS, max_tokens=400)))
        engine.add(aborted := engine.prepare(long, PARAMS))
        for count in (1, 2):
            engine._step_seconds = 0
            engine.step()
            assert (decoding.stats.output_tokens, aborted.computed) == (count, 0)
        engine.abort(aborted)
        engine.step()
        engine.scheduler.paging.audit([decoding])
        engine.add(engine.prepare(long, PARAMS))
        monkeypatch.setattr(os, "readv", lambda *arguments: signal.raise_signal(signal.SIGINT) or readv(*arguments))
        with pytest.raises(KeyboardInterrupt):
            engine.step()
        monkeypatch.undo()
        replies = llm.generate([long, PROMPT], PARAMS)
    assert (replies[0].stats.cached_tokens, bits(replies[1])) == (464, expected)


def test_a_killed_writers_leftovers_are_cleared(model, tmp_path, caplog):
    answer(model, tmp_path, PROMPT[:100])
    (tmp_path / SUBFOLDER / UNFINISHED).write_bytes(b"half an entry")
    (tmp_path / SUBFOLDER / LEDGER).write_bytes(b"not a number, and longer than one")
    assert [answer(model, tmp_path).stats.cached_tokens for _ in range(2)] == [96, STORED]
    assert not (tmp_path / SUBFOLDER / UNFINISHED).exists()
    assert not caplog.records


def test_a_server_finds_each_keys_own_prompts_after_sigterm(model, tmp_path):
    def cached(server, key):
        body = {"model": server.name, "prompt": PROMPT, "max_tokens": 2, "temperature": 0}
        _, reply, _ = server.fetch("/v1/completions", body, Authorization=f"Bearer {key}")
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    ann, bob = "ann's-long-secret-key", "bob's-long-secret-key"
    with Server(model, tmp_path / "log", "--kv-store", tmp_path, "--api-key", ann, "--api-key", bob, key=ann) as server:
        assert cached(server, ann) == 0
        server.process.terminate()
        server.process.wait(60)
    with ForkedServer(
        model, tmp_path / "log", "--kv-store", tmp_path, "--api-key", bob, "--api-key", ann, key=ann
    ) as server:
        assert (cached(server, bob), cached(server, ann)) == (0, STORED)


def test_replicas_read_the_store_and_write_it_before_they_stop(model, tmp_path):
    def cached(server, prompt):
        body = {"model": server.name, "prompt": prompt, "max_tokens": 2, "temperature": 0}
        return server.fetch("/v1/completions", body)[1]["usage"]["prompt_tokens_details"]["cached_tokens"]

    answer(model, tmp_path)
    before = len(entries(tmp_path))
    with Replicas(model, tmp_path / "log", "--kv-store", tmp_path) as server:
        assert (cached(server, PROMPT), cached(server, prompt_of(1))) == (STORED, 0)
    assert server.process.returncode == 128 + signal.SIGINT
    assert len(entries(tmp_path)) == before + STORED // 16
    assert answer(model, tmp_path, prompt_of(1)).stats.cached_tokens == STORED
