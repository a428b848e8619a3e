"""Random arrivals, aborts and tiny pools."""

import gc
import random
from collections import Counter
from types import FunctionType, ModuleType

from sooner.drafters.base import DraftContext
from sooner.drafters.neural.draft_model import DraftModel
from sooner.sampling.params import SamplingParams
from sooner.speculation.draft_choices import read_draft_option
from support.decoders import load_decoder, random_tokens
from support.engines import Adversary

CONTEXT = 80


def random_jobs(rng):
    stem = random_tokens(rng, 50)
    return [
        (
            stem[: rng.choice([0, 16, 32, 33, 50])] + random_tokens(rng, rng.choice([1, 1, 15, 16, 25])),
            SamplingParams(
                temperature=rng.choice([0, 0.5, 1]),
                seed=seed,
                max_tokens=rng.choice([1, 2, 20, 40, None]),
                stop=rng.choice([(), "e", ["ab", "t"]]),
                stop_token_ids=random_tokens(rng, 6),
                cache_salt=rng.choice([None, None, "tenant"]),
                prediction=stem[: rng.choice([0, 20])],
                speculate=rng.random() < 0.9,
            ),
        )
        for seed in range(40)
    ]


def remembered_requests(drafters):
    seen, found, pending = set(), [], list(drafters)
    while pending:
        item = pending.pop()
        if id(item) not in seen and not isinstance(item, type | ModuleType | FunctionType):
            seen.add(id(item))
            found += [item] if isinstance(item, DraftContext) else []
            pending += gc.get_referents(item)
    return found


def drive(rig, rng, jobs, plain):
    """Checks each request's text after every step, and returns the replies."""
    arrivals, requests = [rng.choice(jobs) for _ in range(14)], []
    while arrivals or not rig.engine.is_idle:
        while arrivals and rng.random() < 0.3:
            requests.append(rig.add(*arrivals.pop()))
        if requests and rng.random() < 0.08:
            rig.engine.abort(rng.choice(requests))
        rig.step()
        for request in requests:
            expected = plain[request.context.seed]
            output = request.tokens[request.context.prompt_length :]
            assert output == expected.token_ids[: len(output)]
            assert expected.text.startswith("".join(piece for piece in request.pieces if not piece.reply))
    rig.drain()
    assert all("".join(request.pieces) == request.reply.text for request in requests)
    return [request.reply for request in requests]


def test_random_traffic(tiny_rig, tiny_folder):
    jobs, plain_rig = random_jobs(random.Random(0)), tiny_rig(max_model_len=CONTEXT)
    plain = plain_rig.run_alone(jobs)
    happened = Counter()
    for seed in range(60):
        rng = random.Random(seed)
        choices = [
            *read_draft_option(["auto", "ngram"]).drafters,
            Adversary(plain),
            DraftModel(load_decoder(tiny_folder, "int8"), "model"),
        ]
        drafters = [drafter for drafter in choices if rng.random() < 0.6]
        rig = tiny_rig(
            *drafters,
            draft_tokens=rng.choice([None, 1, 4, 30]),
            pages=rng.choice([5, 6, 8, 12]),
            chunk_size=rng.choice([3, 16, 224]),
            max_batch=rng.choice([1, 3, 8]),
            max_model_len=CONTEXT,
        )
        for reply in drive(rig, rng, jobs, plain):
            expected, stats = plain[reply.seed], reply.stats
            assert rig.trace(reply) == plain_rig.trace(expected)[: len(reply.token_ids)], seed
            if reply.finish_reason != "abort":
                for field in ("text", "token_ids", "finish_reason", "stop_reason"):
                    assert getattr(reply, field) == getattr(expected, field), seed
            happened.update([reply.finish_reason], preemption=stats.preemptions, hit=stats.cached_tokens)
            happened.update(stats.accepted_by)
        assert rig.faults == 0, seed
        assert remembered_requests(drafters) == [], seed
    assert [
        event
        for event in ("abort", "stop", "length", "preemption", "hit", "model", "Adversary")
        if happened[event] <= 10
    ] == [], happened
