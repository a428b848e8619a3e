"""Tenants and calls share the batch, a step's time and prompt tokens, and the KV pages. The text stays the same."""

import random
from dataclasses import replace

import pytest

from sooner import SamplingParams
from sooner.engine.call import Call
from support.engines import Adversary
from support.simulation import Guesser, Simulation

LONG = SamplingParams(max_tokens=200, ignore_eos=True, seed=0)
SHORT = SamplingParams(max_tokens=4, ignore_eos=True, seed=1000)


def send(engine, params, tenant=None, prompt=(1, 2, 3)):
    call, requests = Call(tenant), [engine.prepare(list(prompt), one, stream=True) for one in params.split()]
    for request in requests:
        request.join(call)
        engine.add(request)
    return requests


def steps_until_done(stepper, request):
    for steps in range(2000):
        if request.reply:
            return steps
        stepper.step()
    raise AssertionError("it never ends")


def one_call(engine, count, tenant=None):
    return send(engine, replace(LONG, n=count), tenant)


def one_tenant(engine, count):
    return [request for _ in range(count) for request in send(engine, LONG, "other")]


@pytest.mark.parametrize("crowd", [one_call, one_tenant, lambda engine, count: one_call(engine, count, "other")])
@pytest.mark.parametrize("limits", [{"max_batch": 8}, {"max_batch": 64, "pages": 16}], ids=["places", "pages"])
def test_a_newcomer_does_not_wait_for_a_crowd(tiny_rig, crowd, limits):
    rig = tiny_rig(**limits)
    crowd(rig.engine, 40)
    for _ in range(5):
        rig.step()
    [newcomer] = send(rig.engine, SHORT, prompt=range(40))
    assert steps_until_done(rig, newcomer) == SHORT.max_tokens


def test_two_crowds_halve_the_batch_and_lone_requests_keep_their_places(tiny_rig):
    rig = tiny_rig(max_batch=8)
    first = one_call(rig.engine, 20)
    rig.step()
    one_call(rig.engine, 20)
    rig.step()
    assert [request in rig.engine.scheduler.running for request in first] == [True] * 4 + [False] * 16

    rig = tiny_rig(max_batch=8)
    lone = one_tenant(rig.engine, 8)
    rig.step()
    one_tenant(rig.engine, 1)
    rig.step()
    assert rig.engine.scheduler.running == lone


def test_with_one_place_tenants_alternate(tiny_rig):
    rig = tiny_rig(max_batch=1)
    crowd = send(rig.engine, replace(SHORT, n=9), "other")
    rig.step()
    steps_until_done(rig, *send(rig.engine, SHORT))
    assert sum(request.reply is not None for request in crowd) <= 2


@pytest.mark.parametrize("tenant", [None, "other"])
def test_a_short_prompt_is_read_beside_a_long_one_and_cannot_starve_it(tiny_rig, tenant):
    rig = tiny_rig(chunk_size=16)
    [long] = send(rig.engine, SHORT, tenant, prompt=[7] * 400)
    for step in range(1, 20):
        [short] = send(rig.engine, SHORT, prompt=[step] * 8)
        rig.step()
        assert (short.stats.output_tokens, long.computed) == (1, 8 * step)


def cpu(rows):
    return 1 + 0.3 * rows


def gpu(rows):
    return 1 + rows / 500


def chat_beside(crowd, count, cost, drafters):
    """The simulated time of a short chat, and the tokens that the crowd wrote meanwhile."""
    simulation = Simulation(cost, drafters)
    for batch in (2, 4, 8, 16, 64):  # The engine has served others before.
        simulation.run(batch, 10)
    others = crowd(simulation.engine, count)
    for _ in range(3):
        simulation.engine.step()
    started, before = simulation.clock.now, sum(one.stats.output_tokens for one in others)
    steps_until_done(simulation.engine, *send(simulation.engine, replace(SHORT, max_tokens=30, temperature=0)))
    return simulation.clock.now - started, sum(one.stats.output_tokens for one in others) - before


@pytest.mark.parametrize("crowd", [one_call, one_tenant])
@pytest.mark.parametrize("accuracy", [None, 0.0, 0.7])
def test_a_crowd_at_most_doubles_a_chats_steps(crowd, accuracy):
    (ordinary, alone), (crowded, together) = (
        chat_beside(crowd, count, cpu, [] if accuracy is None else [Guesser(accuracy, 0.7)]) for count in (1, 128)
    )
    assert crowded < 2 * ordinary
    assert together > 1.5 * alone


def test_where_rows_are_cheap_a_crowd_is_not_held_back():
    assert chat_beside(one_call, 64, gpu, [])[1] == 64 * 30


def test_a_tenants_calls_all_advance_while_it_is_held_back():
    engine = Simulation(cpu, []).engine
    crowd = one_tenant(engine, 20)
    steps_until_done(engine, *send(engine, replace(SHORT, max_tokens=100)))
    assert 0 < min(one.stats.output_tokens for one in crowd) < 50


def test_a_lone_call_fills_every_step_and_ends_in_order():
    simulation = Simulation(cpu, [])
    requests = send(simulation.engine, replace(SHORT, n=600), prompt=[1])
    while not simulation.engine.is_idle:
        simulation.engine.step()
        ended = [request.reply is not None for request in requests]
        assert ended == sorted(ended, reverse=True)
    assert simulation.model.rows[:4] == [224, 256, 256, 256]


@pytest.mark.parametrize("seed", range(3))
def test_the_text_stays_the_same_through_turns(tiny_rig, seed):
    rng = random.Random(seed)
    jobs = [
        (
            [rng.randrange(256) for _ in range(rng.choice([3, 20, 70]))],
            replace(LONG, n=rng.choice([1, 1, 5]), max_tokens=rng.randrange(1, 40), seed=10 * number, logprobs=1)
            if number % 3
            else replace(SHORT, n=3, seed=10 * number, prompt_logprobs=2),
        )
        for number in range(12)
    ]
    alone = tiny_rig().run_alone([(prompt, one) for prompt, params in jobs for one in params.split()])
    rig, requests = tiny_rig(Adversary(alone), draft_tokens=6, max_batch=5, pages=12, chunk_size=9), []
    for prompt, params in jobs:
        requests += send(rig.engine, params, rng.choice("ab"), prompt)
        for _ in range(rng.randrange(8)):
            rig.step()
    rig.drain()
    for request, expected in zip(requests, alone, strict=True):
        assert replace(request.reply, stats=expected.stats) == expected
    assert sum(request.stats.preemptions for request in requests) > 0
