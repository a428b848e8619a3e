"""Replicas on one KV store."""

import signal

from support.kv_store import PROMPT, STORED, answer, entries, prompt_of
from support.servers import Replicas


def test_replicas_read_the_store_and_write_it_before_they_stop(tiny, tmp_path):
    def cached(server, prompt):
        body = {"model": server.name, "prompt": prompt, "max_tokens": 2, "temperature": 0}
        return server.fetch("/v1/completions", body)[1]["usage"]["prompt_tokens_details"]["cached_tokens"]

    answer(tiny, tmp_path)
    before = len(entries(tmp_path))
    with Replicas(tiny, tmp_path / "log", "--kv-store", tmp_path) as server:
        assert (cached(server, PROMPT), cached(server, prompt_of(1))) == (STORED, 0)
    assert server.process.returncode == 128 + signal.SIGINT
    assert len(entries(tmp_path)) == before + STORED // 16
    assert answer(tiny, tmp_path, prompt_of(1)).stats.cached_tokens == STORED
