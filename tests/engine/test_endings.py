"""A run of accepted guesses ends, and streams, exactly as plain decoding does."""

from dataclasses import replace

import pytest
import torch

from sooner.errors import RequestError
from sooner.models.base import Model
from sooner.replies import Reply
from sooner.sampling.params import SamplingParams
from support.engines import Oracle
from support.tiny import EOS_TOKEN_ID, VOCAB_SIZE

PROMPT = [62]
GREEDY = SamplingParams(temperature=0, seed=0)
LETTERS = b"abcdefghijklmnopqrst"


class Reciter(Model):
    """Says its script after PROMPT, whatever the tokens so far. Takes chains only."""

    vocab_size, max_positions, page_bytes = VOCAB_SIZE, 512, 0

    def __init__(self, script):
        self._script = torch.tensor([*script, *[0] * 32])

    def allocate(self, pages, window_pages=0):
        pass

    def keep(self, paths):
        pass

    def forward(self, segments):
        [segment] = segments
        return torch.eye(VOCAB_SIZE)[self._script[segment.start : segment.start + segment.outputs]]


@pytest.fixture
def recite(tiny_rig):
    def run(script, draft_tokens, eos=(), **options):
        oracle = Oracle([Reply(seed=0, prompt_token_ids=PROMPT, token_ids=list(script))])
        rig = tiny_rig(oracle, model=Reciter(script), draft_tokens=draft_tokens, eos=eos)
        request = rig.add(PROMPT, replace(GREEDY, **{"max_tokens": len(script)} | options))
        rig.drain()
        reply = request.reply
        assert "".join(request.pieces) == reply.text
        assert [piece.token_id for piece in request.pieces] == reply.token_ids
        assert sum(piece.drafter is not None for piece in request.pieces) == reply.stats.accepted_tokens
        assert reply.stats.steps == -(-(len(reply.token_ids) - 1) // (draft_tokens + 1))
        return reply, list(request.pieces)

    return run


def ending(reply):
    return reply.text, reply.token_ids, reply.finish_reason, reply.stop_reason


@pytest.mark.parametrize("draft_tokens", [0, 4, 16])
@pytest.mark.parametrize("place", range(12))
def test_every_kind_of_stop_at_every_place(recite, place, draft_tokens):
    def end(script=LETTERS, **options):
        return ending(recite(script, draft_tokens, **options)[0])

    text, tokens = LETTERS.decode(), list(LETTERS)
    with_eos = [*tokens[:place], EOS_TOKEN_ID, *tokens[place:]]
    assert end(with_eos, eos=[EOS_TOKEN_ID]) == (text[:place], with_eos[: place + 1], "stop", None)
    assert end(with_eos, eos=[EOS_TOKEN_ID], ignore_eos=True) == (text, with_eos, "length", None)
    assert end(stop_token_ids=[tokens[place]]) == (text[:place], tokens[: place + 1], "stop", tokens[place])
    assert end(max_tokens=place + 1) == (text[: place + 1], tokens[: place + 1], "length", None)
    stop = text[place : place + 3]
    assert end(stop=stop) == (text[:place], tokens[: place + 3], "stop", stop)
    assert end(stop=stop, include_stop_str_in_output=True) == (text[: place + 3], tokens[: place + 3], "stop", stop)
    assert end(stop=stop, max_tokens=place + 2) == (text[: place + 2], tokens[: place + 2], "length", None)


@pytest.mark.parametrize("draft_tokens", range(1, 9))
def test_pieces_are_whole_characters(recite, draft_tokens):
    text = "한국어 🙂 é" * 2
    _, pieces = recite(text.encode(), draft_tokens)
    assert [piece for piece in pieces if piece] == list(text)


@pytest.mark.parametrize("pages", [7, 64])
def test_drafts_shrink_to_the_context_limit(tiny_rig, pages):
    jobs = [(list(range(length)), replace(GREEDY, seed=length, max_tokens=30)) for length in range(90, 100)]
    unlimited = tiny_rig().run(jobs)
    replies = tiny_rig(Oracle(unlimited), draft_tokens=20, max_model_len=100, pages=pages).run(jobs)
    for reply, expected in zip(replies, unlimited, strict=True):
        room = 100 - len(reply.prompt_token_ids)
        assert (reply.token_ids, reply.finish_reason) == (expected.token_ids[:room], "length")
        assert reply.stats.drafted_tokens == reply.stats.accepted_tokens
        # In the small pool, requests take pages from each other, and with them some chances to guess.
        assert reply.stats.accepted_tokens == max(room - 2, 0) or pages == 7


@pytest.mark.parametrize(
    ("prompt", "message"), [([1] * 100, "100 tokens"), ([], "empty"), ([1, VOCAB_SIZE], "id 259"), ([-1], "id -1")]
)
def test_bad_prompts_are_refused(tiny_rig, prompt, message):
    with pytest.raises(RequestError, match=message):
        tiny_rig(max_model_len=100).add(prompt, GREEDY)
