import asyncio
import inspect
import multiprocessing
import threading

import pytest

from sooner import LLM, AsyncLLM, ModelError, Reply, RequestError, SamplingParams, SoonerError
from sooner.engine.engine import Engine
from sooner.library import loaded
from support.scripted import THINKING, THOUGHT, say

SHORT = {"seed": 1, "max_tokens": 30, "ignore_eos": True}
LONG = {"max_tokens": 4000, "ignore_eos": True}
OPTIONS = {"threads": 1, "kv_cache_gb": 0.02, "draft": "none", "max_batch": 4}


@pytest.fixture(scope="module")
def shared(reasoner):
    """Each test uses it on a loop of its own. The first call loads it."""
    yield (llm := AsyncLLM(reasoner, **OPTIONS))
    asyncio.run(llm.close())


@pytest.fixture
def added(monkeypatch):
    requests, add = [], Engine.add
    monkeypatch.setattr(Engine, "add", lambda engine, request: (requests.append(request), add(engine, request)))
    return requests


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, 60))


async def until(condition):
    while not condition():
        await asyncio.sleep(0.002)


def texts(replies):
    return [reply.text for reply in replies]


@pytest.mark.parametrize("name", ["generate", "chat", "stream", "generate_each", "close"])
def test_the_methods_take_the_same_arguments(name):
    assert inspect.signature(getattr(AsyncLLM, name)).parameters == inspect.signature(getattr(LLM, name)).parameters


def test_concurrent_calls_share_a_batch_and_give_the_same_text(shared, llm, monkeypatch):
    sizes, step = [], Engine._run
    expected = texts(llm.chat("a", **SHORT) + llm.generate("b", **SHORT))

    async def main():
        async for _ in shared.stream("c", **LONG):
            monkeypatch.setattr(Engine, "_run", lambda one, chunks: (sizes.append(len(chunks)), step(one, chunks))[1])
            return await asyncio.gather(shared.chat("a", **SHORT), shared.generate("b", **SHORT))

    assert texts(reply for [reply] in run(main())) == expected
    assert max(sizes) >= 2


def test_a_stream_has_the_parts_of_a_reply(shared, script):
    async def main():
        return [piece async for piece in shared.stream([{"role": "user", "content": say(THINKING + "Hi")}])]

    pieces = run(main())
    assert "".join(piece.reasoning for piece in pieces) == pieces[-1].reply.reasoning == THOUGHT
    assert "".join(piece.content for piece in pieces) == "Hi"


def test_generate_each_keeps_order_and_reads_a_bounded_way_ahead(shared, llm):
    params, passed_on = SamplingParams(seed=1, max_tokens=2), Reply(error="unreadable")
    jobs = iter([("a", params), passed_on, ("", params), *[("b", params)] * 100])

    async def main():
        replies = shared.generate_each(jobs)
        return [await anext(replies) for _ in range(4)]

    replies = run(main())
    assert texts(replies[::3]) == texts(llm.generate(["a", "b"], params))
    assert (replies[1], replies[2].finish_reason) == (passed_on, "error")
    assert len(list(jobs)) > 60


@pytest.mark.parametrize("how", ["cancel", "break", "cancel a stream", "cancel each"])
def test_leaving_stops_the_work(shared, added, how):
    async def read():
        if how == "cancel":
            await shared.chat("a", **LONG)
        each = how == "cancel each"
        async for _ in shared.generate_each([("a", SamplingParams(**LONG))]) if each else shared.stream("a", **LONG):
            if how == "break":
                break

    async def main():
        task = asyncio.create_task(read())
        await until(lambda: added and added[0].stats.output_tokens)
        if how != "break":
            task.cancel()
        await until(lambda: added[0].reply)

    run(main())
    assert added[0].reply.finish_reason == "abort"


def test_errors_are_as_in_the_other_class(shared, tmp_path):
    async def main():
        with pytest.raises(RequestError, match="empty"):
            await shared.generate("")
        assert [reply.finish_reason for reply in await shared.generate(["", "a"], **SHORT)] == ["error", "length"]
        assert await shared.generate([]) == []
        with pytest.raises(ModelError):
            async with AsyncLLM(tmp_path):
                pass

    run(main())


def test_the_defaults_can_be_set(shared, monkeypatch):
    run(shared.generate([]))
    monkeypatch.setattr(shared, "default_params", SamplingParams(max_tokens=2, ignore_eos=True))
    assert len(run(shared.generate("a"))[0].token_ids) == 2


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_is_refused_and_can_close_it(shared):
    async def in_child():
        with pytest.raises(SoonerError, match="forked"):
            await shared.generate("a")
        await asyncio.wait_for(shared.close(), 10)

    run(shared.generate([]))
    child = multiprocessing.get_context("fork").Process(target=lambda: run(in_child()))
    child.start()
    child.join()
    assert child.exitcode == 0
    assert run(shared.generate("a", **SHORT))[0].finish_reason == "length"


def test_loading_leaves_the_loop_free_and_a_cancelled_load_is_closed(reasoner, monkeypatch):
    has_begun, may_go_on, is_closed = threading.Event(), threading.Event(), threading.Event()
    assemble, close = loaded.assemble, Engine.close
    monkeypatch.setattr(loaded, "assemble", lambda *given: (has_begun.set(), may_go_on.wait(20), assemble(*given))[2])
    monkeypatch.setattr(Engine, "close", lambda engine: (close(engine), is_closed.set()))
    llm = AsyncLLM(reasoner, **OPTIONS)

    async def main():
        task = asyncio.create_task(llm.__aenter__())
        await until(has_begun.is_set)
        with pytest.raises(SoonerError, match="not loaded yet"):
            _ = llm.tokenizer
        task.cancel()
        await asyncio.wait([task])
        may_go_on.set()
        await until(is_closed.is_set)

    run(main())


def test_closing_ends_the_calls_in_flight(reasoner, added):
    async def main():
        async with AsyncLLM(reasoner, **OPTIONS) as llm:
            assert llm.default_params.top_k == 3
            task = asyncio.create_task(llm.generate("a", **LONG))
            await until(lambda: added)
        for use in (task, llm.generate("a")):
            with pytest.raises(SoonerError, match="closed"):
                await use

    run(main())
