"""The native index against a model that keeps everything and searches it by brute force."""

import random
from dataclasses import dataclass, field

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sooner.drafters.suffix import SuffixIndex

ORDERS = (16, 8, 4, 2, 1)
MAX_NODES, MIN_PROB = 12, 0.02


@dataclass(eq=False)
class Request:
    salt: str | None
    prompt: list[int]
    output: list[int] = field(default_factory=list)
    evicted: int = 0


@dataclass
class Voter:
    following: list[int]
    length: int
    weight: float


def common_suffix(a, b):
    length = 0
    while length < min(len(a), len(b), 128) and a[-1 - length] == b[-1 - length]:
        length += 1
    return length


def rank(length):
    """Lower ranks are sampled first."""
    return sum(length < order for order in ORDERS)


class Model:
    def __init__(self, max_tokens):
        self.max_tokens = max_tokens
        self.log = []

    def extend(self, request, tokens):
        for token in tokens:
            self.log.append((request, len(request.output)))
            request.output.append(token)
            if len(self.log) > self.max_tokens:
                self.log.pop(0)[0].evicted += 1

    def responses(self):
        return [request.output[request.evicted :] for request in dict.fromkeys(request for request, _ in self.log)]

    def voters(self, request, path):
        text = request.prompt + request.output
        context, written = text + path, len(request.output) + len(path)
        loops = MAX_NODES if common_suffix(text, context) == min(len(context), 128) else 1
        own, shared = [], []
        for place in reversed(range(len(text))):
            if length := common_suffix(text[:place], context):
                weight = 30 * (len(text) - place + 16) ** -0.32
                own.append((rank(length), Voter(text[place:] * loops, length, weight)))
        for other, offset in reversed(self.log):
            if other is request or other.salt != request.salt:
                continue
            length = common_suffix(other.output[other.evicted : offset], context)
            if length == written == offset:
                shared.append((-1 if written < 16 else rank(length), Voter(other.output[offset:], length + 2, 1)))
            elif length:
                shared.append((rank(length), Voter(other.output[offset:], length, 1)))

        own.sort(key=lambda found: found[0])
        shared.sort(key=lambda found: found[0])
        return [voter for _, voter in own[:16] + shared[:32]]


def next_tokens(voters):
    """Each token's chance, and the match length of its strongest voter."""
    votes = {}
    for voter in voters:
        votes.setdefault(voter.following[0], []).append((voter.weight * (voter.length + 0.2) ** 2.7, voter.length))
    if not votes:
        return {}
    every = [vote for cast in votes.values() for vote in cast]
    total = sum(vote for vote, _ in every) + max(every)[0] * 0.75 / max(every)[1] ** 3
    chances = {}
    for token, cast in votes.items():
        strongest, length = max(cast)
        chances[token] = (sum(vote for vote, _ in cast) - strongest * 2.4 * (length + 1.7) ** -1.25) / total, length
    return chances


def check_tree(model, request, tree):
    """Each node must be the likeliest on offer when it was taken, and nothing worth taking may be left."""
    offers, look_ups = {}, 0

    def offer(node, prob, path, voters):
        for token, (chance, length) in next_tokens(voters).items():
            offers[node, token] = (prob * chance, length, [*path, token], voters)

    offer(-1, 1.0, [], model.voters(request, []))
    for node, (token, parent, reported) in enumerate(zip(tree.tokens, tree.parents, tree.probs, strict=True)):
        best = max(offered[0] for offered in offers.values())
        prob, length, path, voters = offers.pop((parent, token))
        assert reported == pytest.approx(prob, rel=1e-4)
        assert reported == pytest.approx(best, rel=1e-4)
        assert reported >= MIN_PROB
        if length < 8 and look_ups < 12 and prob >= 2 * MIN_PROB:
            look_ups += 1
            voters = model.voters(request, path)
        else:
            going_on = [voter for voter in voters if voter.following[0] == token and len(voter.following) > 1]
            voters = [Voter(voter.following[1:], voter.length + 1, voter.weight) for voter in going_on]
        offer(node, prob, path, voters)
    assert len(tree) == MAX_NODES or all(offered[0] < MIN_PROB * 1.001 for offered in offers.values())


@settings(max_examples=80, deadline=None, derandomize=True)
@given(st.integers(0, 2**32), st.sampled_from([0, 1, 7, 40, 120]), st.integers(1, 5), st.booleans())
def test_drafts_and_eviction_agree_with_brute_force(seed, max_tokens, vocabulary, asynchronous):
    rng = random.Random(seed)
    phrase = rng.choices(range(vocabulary), k=25)

    def text():
        length = rng.randrange(25)
        return phrase[:length] if rng.random() < 0.4 else rng.choices(range(vocabulary), k=length // 3)

    model, active = Model(max_tokens), []
    with SuffixIndex(max_tokens, asynchronous=asynchronous) as index:
        for _ in range(40):
            action = rng.random()
            if not active or action < 0.2:
                active.append(Request(rng.choice([None, None, "tenant"]), text()))
                index.start(active[-1], active[-1].prompt, active[-1].salt, lazy=rng.random() < 0.5)
            elif action < 0.3:
                index.stop(active.pop(rng.randrange(len(active))))
            else:
                request, tokens = rng.choice(active), text()
                if action < 0.6:
                    index.extend([request], [tokens])
                else:
                    [tree] = index.draft([request], [tokens], max_nodes=MAX_NODES, min_prob=MIN_PROB).trees()
                    request.output += tokens
                    check_tree(model, request, tree)
                    del request.output[len(request.output) - len(tokens) :]
                model.extend(request, tokens)
        state = index.export_state()
    spans = zip(state["offsets"], state["offsets"][1:], strict=False)
    assert [state["tokens"][begin:end].tolist() for begin, end in spans] == model.responses()
