import random
import time

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from sooner.finding.lookup import find_model
from sooner.text.detokenizer import Detokenizer
from sooner.text.tokenizer import Tokenizer

seeded = settings(deadline=None, derandomize=True, suppress_health_check=[HealthCheck.function_scoped_fixture])
texts = st.lists(st.sampled_from(["a", "b", " ", "\n", "é", "한", "🙂", "\ufffd", "</s>"])).map("".join)


@pytest.fixture
def bytewise(byte_folder):
    return Tokenizer.from_folder(byte_folder)


@pytest.fixture
def sentencepiece(sentencepiece_folder):
    return Tokenizer.from_folder(sentencepiece_folder)


@pytest.fixture(scope="module")
def real():
    return Tokenizer.from_folder(find_model("HuggingFaceTB/SmolLM2-135M-Instruct", weights=False))


def stream(detokenizer, ids):
    pieces = [*map(detokenizer.push, ids), detokenizer.finish()]
    assert "".join(pieces) == detokenizer.text
    return pieces


@pytest.mark.parametrize("skip", [True, False])
def test_any_ids_decode_as_the_tokenizer_does(real, skip):
    generator = random.Random(0)
    ids = [*range(-2, real.vocab_size + 2), *generator.choices(range(300), k=5000)]
    streamed = stream(Detokenizer(real, [], skip_special_tokens=skip), ids)
    assert "".join(streamed) == real.decode(ids, skip_special_tokens=skip)


@seeded
@given(prompt=texts, reply=texts, spaced=st.booleans(), skip=st.booleans())
def test_sentencepiece_replies_continue_their_prompt(sentencepiece, prompt, reply, spaced, skip):
    prompt_ids = sentencepiece.encode(prompt)
    ids = sentencepiece.encode(reply, add_special_tokens=False) if spaced else [3 + byte for byte in reply.encode()]
    before, whole = (sentencepiece.decode(part, skip_special_tokens=skip) for part in (prompt_ids, prompt_ids + ids))
    assert before + "".join(stream(Detokenizer(sentencepiece, prompt_ids, skip_special_tokens=skip), ids)) == whole


def test_only_a_chats_answer_loses_its_first_space(sentencepiece):
    reply, messages = sentencepiece.encode("ab a", add_special_tokens=False), [{"role": "assistant", "content": "b"}]
    prompts = [
        sentencepiece.outlined_chat(messages, {}),
        sentencepiece.outlined_chat(messages, {"continue_final_message": True}),
        sentencepiece.encode("<s>b</s>"),
    ]
    assert ["".join(stream(Detokenizer(sentencepiece, ids), reply)) for ids in prompts] == ["ab a", " ab a", " ab a"]


def test_releases_whole_characters_at_once(bytewise):
    assert stream(Detokenizer(bytewise, [97]), "é🙂".encode() + b"\xe2") == ["", "é", "", "", "", "🙂", "", "\ufffd"]


def test_completes_a_character_that_the_prompt_began(bytewise):
    encoded = "a🙂b".encode()
    assert stream(Detokenizer(bytewise, encoded[:4]), encoded[4:]) == ["🙂", "b", ""]


def test_holds_back_only_what_could_begin_a_stop(bytewise):
    detokenizer = Detokenizer(bytewise, b"a", stop=["aab"])
    assert stream(detokenizer, b"abaaaxa") == ["", "ab", "", "", "a", "aax", "", "a"]
    assert detokenizer.stopped is None


def test_the_earliest_stop_in_a_token_wins(real):
    [token] = real.encode(" information")
    detokenizer = Detokenizer(real, [], stop=["mat", "format", "for"])
    assert stream(detokenizer, [token, token]) == [" in", "", ""]
    assert detokenizer.stopped == "for"


@seeded
@given(text=st.text("ab é"), stops=st.lists(st.text("ab é", min_size=1, max_size=4), max_size=3), include=st.booleans())
def test_stops_agree_with_searching_the_whole_text(real, text, stops, include):
    ids = real.encode(text)
    expected, hit = text, None
    for count in range(len(ids) + 1):
        seen = real.decode(ids[:count])
        if hits := [(seen.find(stop), stop) for stop in stops if stop in seen]:
            start, hit = min(hits)
            expected = seen[:start] + (hit if include else "")
            break
    detokenizer = Detokenizer(real, [], stop=stops, include_stop=include)
    assert ("".join(stream(detokenizer, ids)), detokenizer.stopped) == (expected, hit)


@pytest.mark.parametrize("token", [ord("a"), 0x80, 0xF0, 258])
def test_a_push_costs_the_same_however_much_came_before(bytewise, token):
    def cost(length):
        detokenizer = Detokenizer(bytewise, [token] * length, stop=["aab"])
        for _ in range(length):
            detokenizer.push(token)
        times = []
        for _ in range(200):
            start = time.perf_counter()
            detokenizer.push(token)
            times.append(time.perf_counter() - start)
        return min(times)

    assert cost(50_000) < 5 * cost(10)
