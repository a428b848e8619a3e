"""How requests and resources are divided among replicas. No Ray is needed."""

import asyncio
import json
from collections import Counter
from contextlib import ExitStack

import pytest

from sooner import OptionError
from sooner.options import Options
from sooner.server.replicas import placement
from sooner.server.replicas.cluster import joining
from sooner.server.replicas.fleet import Fleet, local_variables
from sooner.server.replicas.placement import Demand, Placement
from sooner.server.replicas.reader import WINDOW_BYTES, Reader
from sooner.system import hardware

SYSTEM = {"role": "system", "content": "Answer with care. " * 300}


def demand(tenant=None, **body):
    return Demand.of_generation(json.dumps(body).encode(), tenant)


def place(where, asked, replicas="abc", held_by=None):
    """The request ends at once, unless it is held by an ExitStack."""
    with ExitStack() as brief:
        return where.place((held_by or brief).enter_context(where.ticket(asked)), replicas)


@pytest.mark.parametrize(
    ("field", "first", "more"),
    [
        ("prompt", "x" * 100, "y" * 5000),
        ("prompt", list(range(40)), [1] * 5000),
        ("messages", [{"role": "user", "content": "Hi"}], [{"role": "assistant", "content": "y" * 5000}]),
    ],
)
def test_a_continuation_follows_its_beginning_within_a_tenant_and_salt(field, first, more):
    for other in ({"tenant": "other"}, {"cache_salt": "other"}):
        where = Placement(100)
        home = place(where, demand(**{field: first}))
        assert place(where, demand(**{field: first + more})) == home
        assert place(where, demand(**{field: first + more}, **other)) != home


def test_other_apis_are_placed_by_what_stays_the_same_between_turns():
    marked = [{"type": "text", "text": "Hi", "cache_control": {"type": "ephemeral"}}]
    first, later = [{"role": "user", "content": "Hi"}], [{"role": "assistant", "content": "Hello"}]
    systems = [[{"type": "text", "text": f"x-anthropic-billing-header: cch={nonce};"}, *marked] for nonce in "ab"]
    for turn, following in (
        (
            demand(system=systems[0], messages=[{"role": "user", "content": marked}]),
            demand(system=systems[1], messages=first + later),
        ),
        (demand(instructions="Be kind.", input="Hi"), demand(instructions="Be kind.", input=first + later)),
        (demand(input_extra=[{"text": "a"}], input_prefix=""), demand(input_extra=[{"text": "a"}], input_prefix="b")),
    ):
        assert turn.replies == 1
        assert turn.prefixes == following.prefixes[:-1] != []


def test_conversations_with_one_system_prompt_spread_and_then_stay():
    where = Placement(100)
    chats = [[SYSTEM, {"role": "user", "content": f"Question {index}"}] for index in range(30)]
    with ExitStack() as running:
        homes = [place(where, demand(messages=chat), held_by=running) for chat in chats]
    assert sorted(Counter(homes).values()) == [10, 10, 10]
    assert [place(where, demand(messages=[*chat, {"content": "More"}])) for chat in chats] == homes


@pytest.mark.parametrize(("capacity", "n", "followers"), [(100, 1, 2), (1, 1, 1), (100, 2, 1)])
def test_a_busy_or_full_replica_is_passed_over(capacity, n, followers):
    where = Placement(capacity)
    with ExitStack() as running:
        homes = [place(where, demand(prompt="same", n=n), held_by=running) for _ in range(followers + 1)]
    assert homes.count(homes[0]) == followers


def test_a_request_counts_only_where_and_while_it_runs():
    where = Placement(1)
    with where.ticket(demand(prompt="same")) as ticket:
        assert (where.place(ticket, "a"), where.place(ticket, "b")) == ("a", "b")
        assert {place(where, demand(prompt=text), "ab") for text in "xyz"} == {"a"}
    where.place(ticket, "b")
    assert {place(where, demand(prompt=text), "ab") for text in "uv"} == {"a", "b"}


def test_old_prompts_are_forgotten(monkeypatch):
    monkeypatch.setattr(placement, "REMEMBERED_PREFIXES", 2)
    where = Placement(100)
    homes = [place(where, demand(prompt=text), "abcd") for text in ("one", "two", "three", "two", "one")]
    assert (homes[3] == homes[1], homes[4] == homes[0]) == (True, False)


@pytest.mark.parametrize(
    "body",
    [b"", b"\xff", b"3", b"[]", b"{}", b'{"prompt": []}', b'{"messages": {}}', b'{"prompt": "a", "n": Infinity}'],
)
def test_a_malformed_body_asks_for_nothing(body):
    assert Demand.of_generation(body, None) == Demand()


def test_every_reply_counts():
    assert [demand(prompt=prompt, n=3).replies for prompt in ("a", [1, 2], ["a", "b"], [[1], [2]])] == [3, 3, 6, 6]


@pytest.mark.parametrize("progress", [WINDOW_BYTES, None])
def test_a_replica_writes_only_so_far_ahead_of_a_client_that_is_there(progress):
    async def write():
        reader = Reader()
        await reader.make_room(2 * WINDOW_BYTES)
        writing, steps = asyncio.ensure_future(reader.make_room(1)), []
        for news in (1, progress):
            reader.note(news)
            await asyncio.sleep(0)
            steps.append(writing.done())
        return steps

    assert asyncio.run(write()) == [False, True]


def test_cores_and_gpus_are_shared_among_all_ranks(monkeypatch):
    monkeypatch.setattr(joining, "check_installed", lambda: None)
    monkeypatch.setattr(hardware, "physical_cores", lambda: 16)
    fleet = Fleet("model", Options(tensor_parallel=2), 4, None)
    assert fleet.share(uses_gpus=False) == (Options(tensor_parallel=2, threads=2, chunk_size=64), {"CPU": 4, "GPU": 0})
    assert fleet.share(uses_gpus=True) == (fleet.options, {"CPU": 2, "GPU": 2})
    monkeypatch.setattr(hardware, "available_memory", lambda: 10**10)
    with pytest.raises(OptionError, match="take 12 GB"):
        Fleet("model", Options(kv_cache_gb=3), 4, None).share(uses_gpus=False)
    with pytest.raises(OptionError, match="--threads and --kv-cache-gb"):
        Fleet("model", Options(threads=2), 4, "auto").share(uses_gpus=False)


@pytest.mark.parametrize(("visible", "expected"), [(None, ["0,1", "2,3"]), ("7,GPU-a,2,0,1", ["7,GPU-a", "2,0"])])
def test_local_replicas_get_gpus_of_their_own(monkeypatch, visible, expected):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible) if visible else monkeypatch.delenv(
        "CUDA_VISIBLE_DEVICES", False
    )
    assert [local_variables(number, 1, 2)["CUDA_VISIBLE_DEVICES"] for number in range(2)] == expected
