"""The native index against a model that keeps everything and searches it by brute force."""

import math
import random
from collections import defaultdict
from dataclasses import dataclass, field

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sooner.drafters.suffix import SuffixIndex

ORDERS = (16, 8, 4, 2, 1)
MAX_NODES, MIN_PROB = 12, 0.02
END = -1


@dataclass(eq=False)
class Request:
    salt: str | None
    prompt: list[int]
    output: list[int] = field(default_factory=list)
    evicted: int = 0
    has_ended: bool = False
    copy: tuple[int, int] | None = None
    """The place that was to be copied next, and the tokens written since the text parted from it."""
    claims: dict = field(default_factory=dict)
    """By the text that they continue: tokens with their chances and features."""


@dataclass
class Voter:
    following: list[int]
    length: int
    weight: float
    source: str
    place: int = 0

    @property
    def vote(self):
        return self.weight * (self.length + 0.2) ** 2.7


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
        self.factors = defaultdict(lambda: defaultdict(lambda: 1.0))

    def write(self, request, tokens):
        for token in tokens:
            request.output.append(token)
            if request.copy:
                source, strayed = request.copy
                if not strayed and (request.prompt + request.output)[source] == token:
                    request.copy = source + 1, 0
                else:
                    request.copy = (source, strayed + 1) if strayed < 32 else None

    def share(self, request, count):
        for offset in range(len(request.output) - count, len(request.output)):
            self.log.append((request, offset))
            if len(self.log) > self.max_tokens:
                self.log.pop(0)[0].evicted += 1

    def factors_of(self, request):
        return self.factors[request.salt if self.max_tokens else request]

    def calibrate(self, request, chance, features):
        odds = chance * math.prod(self.factors_of(request)[feature] for feature in features)
        return odds / (odds + 1 - chance)

    def learn(self, request):
        text, factors = request.prompt + request.output, self.factors_of(request)
        if request.has_ended and len(text) > min(map(len, request.claims), default=0):
            text.append(END)
        for place, written in enumerate(text):
            for token, chance, features in request.claims.get(tuple(text[:place]), ()):
                error = (token == written) - self.calibrate(request, chance, features)
                for feature, rate in zip(features, (0.06, 0.06, 0.2, 0.2), strict=True):
                    factors[feature] = min(max(factors[feature] * math.exp(rate * error), 1 / 16), 16)
        request.claims = {}

    def responses(self):
        return [request.output[request.evicted :] for request in dict.fromkeys(request for request, _ in self.log)]

    def voters(self, request, path):
        text = request.prompt + request.output
        context, written = text + path, len(request.output) + len(path)
        loops = MAX_NODES if common_suffix(text, context) == min(len(context), 128) else 1
        own, shared = [], []
        window = range(request.copy[0], min(request.copy[0] + 32, len(text))) if request.copy else ()
        resumed = [place for place in window if text[place - 1] == context[-1]][:8]
        for place in [*resumed, *(place for place in reversed(range(len(text))) if place not in resumed)]:
            length, weight = common_suffix(text[:place], context), 30 * (len(text) - place + 16) ** -0.32
            if place in resumed:
                weight *= 1 + 32 / (4 + place - window[0])
                own.append((-1, Voter(text[place:] * loops, length + 2, weight, "resumed", place)))
            elif length:
                own.append((rank(length), Voter(text[place:] * loops, length, weight, "own", place)))
        for other, offset in reversed(self.log):
            if other is request or other.salt != request.salt:
                continue
            length = common_suffix(other.output[other.evicted : offset], context)
            following = other.output[offset:] + [END] * other.has_ended
            if length == written == offset:
                shared.append((-1 if written < 16 else rank(length), Voter(following, length + 2, 1, "shared")))
            elif length:
                shared.append((rank(length), Voter(following, length, 1, "shared")))

        own.sort(key=lambda found: found[0])
        shared.sort(key=lambda found: found[0])
        return [voter for _, voter in own[:16] + shared[:32]]


def strongest_of(voters):
    return max(voters, key=lambda voter: voter.vote)


def next_tokens(voters, previous):
    """Each token with its chance by the votes, its features, and the match length of its strongest voter."""
    if not voters:
        return
    leader = strongest_of(voters)
    total = sum(voter.vote for voter in voters) + leader.vote * 0.75 / leader.length**3
    for token in dict.fromkeys(voter.following[0] for voter in voters):
        backers = [voter for voter in voters if voter.following[0] == token]
        best = strongest_of(backers)
        chance = (sum(voter.vote for voter in backers) - best.vote * 2.4 * (best.length + 1.7) ** -1.25) / total
        features = (
            (best.source, min(best.length.bit_length(), 7), min(len(backers).bit_length(), 4)),
            (frozenset(voter.source for voter in backers), int(7.5 * math.sqrt(chance))),
            ("token", token, best.length >= 8),
            ("previous", previous, best.length >= 8),
        )
        yield token, chance, features, best.length


def check_tree(model, request, tree):
    """Each node must be the likeliest on offer when it was taken, and nothing worth taking may be left."""
    offers, look_ups = {}, 0

    def offer(node, prob, path, voters):
        context = request.prompt + request.output + path
        found = next_tokens(voters, context[-1] if context else None)
        claims = [claim for claim in found if claim[0] != END and 2 * prob * claim[1] >= MIN_PROB]
        request.claims[tuple(context)] = [claim[:3] for claim in claims]
        chances = [model.calibrate(request, chance, features) for _, chance, features, _ in claims]
        for (token, _, _, length), chance in zip(claims, chances, strict=True):
            offers[node, token] = (prob * chance / max(sum(chances), 1), length, [*path, token], voters)

    model.learn(request)
    voters = model.voters(request, [])
    if voters and (leader := strongest_of(voters)).source != "shared" and leader.length >= 12:
        request.copy = leader.place, 0
    offer(-1, 1.0, [], voters)
    for node, (token, parent, reported) in enumerate(zip(tree.tokens, tree.parents, tree.probs, strict=True)):
        best = max(offered[0] for offered in offers.values())
        prob, length, path, voters = offers.pop((parent, token))
        assert reported == pytest.approx(prob, rel=1e-4)
        assert reported == pytest.approx(best, rel=1e-4)
        assert reported >= MIN_PROB
        going_on = [voter for voter in voters if voter.following[0] == token and len(voter.following) > 1]
        voters = [Voter(voter.following[1:], voter.length + 1, voter.weight, voter.source) for voter in going_on]
        if length < 8 and look_ups < 12 and prob >= 2 * MIN_PROB:
            look_ups += 1
            voters = [voter for voter in voters if voter.following[0] == END] + model.voters(request, path)
        if node + 1 < MAX_NODES:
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
                request = active.pop(rng.randrange(len(active)))
                index.stop(request)
                request.has_ended = True
                model.learn(request)
            else:
                request, tokens = rng.choice(active), text()
                model.write(request, tokens)
                if action < 0.6:
                    index.extend([request], [tokens])
                else:
                    [tree] = index.draft([request], [tokens], max_nodes=MAX_NODES, min_prob=MIN_PROB).trees()
                    check_tree(model, request, tree)
                model.share(request, len(tokens))
        state = index.export_state()
    spans = zip(state["offsets"], state["offsets"][1:], strict=False)
    assert [state["tokens"][begin:end].tolist() for begin, end in spans] == model.responses()
