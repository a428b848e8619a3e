"""The playground in Chromium, behind a reverse proxy that can also play a server's part."""

import json
import os
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from support.proxy import Proxy
from support.scripted import CONTEXT, THINKING, THOUGHT, say

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
MARKUP = '<img src=x onerror="alert`broken`"><b>bold</b> </script>'
REPLAY = "Replay without speculation"
DESKTOP = {"width": 900, "height": 600}


@pytest.fixture(scope="module")
def tab():
    if not CHROMIUM and not os.environ.get("CI"):
        pytest.skip("needs Chromium")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-background-networking"])
        expect.set_options(timeout=30_000)
        yield browser.new_context(viewport=DESKTOP).new_page()
        browser.close()


class Chat:
    def __init__(self, page, proxy):
        self.page, self.proxy = page, proxy
        self.answer, self.replay = page.locator(".answer").last, page.locator(".replay").last
        self.content, self.note = self.answer.locator(".content"), self.answer.locator(".note")
        self.message = page.get_by_label("Message")

    def open(self, url=None):
        self.page.goto(url or self.proxy.url)
        expect(self.page.locator("#model")).to_have_text("own")

    def ask(self, question, fault=None, until="done"):
        self.proxy.faults += [fault] if fault else []
        self.message.fill(question)
        self.message.press("Enter")
        self.reaches(until)

    def reaches(self, state):
        expect(self.answer).to_have_attribute("data-state", state)

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def press(self, name, until=None):
        self.button(name).first.press("Enter")
        if until:
            self.reaches(until)

    def history(self):
        return [message["content"] for message in self.proxy.posts[-1]["messages"]]

    def shown(self):
        return [text for text in self.page.locator(".user, .answer .content").all_text_contents() if text]


@pytest.fixture
def chat(tab, agent):
    """Each has a port of its own, and so an empty store."""
    chat, faults = Chat(tab, Proxy(agent.address)), []
    chat.proxy.key = agent.key
    listeners = {
        "pageerror": lambda error: faults.append(error),
        "console": lambda line: "Content Security Policy" in line.text and faults.append(line.text),
        "request": lambda request: request.url.startswith(chat.proxy.url[:-1]) or faults.append(request.url),
    }
    for event, listener in listeners.items():
        tab.on(event, listener)
    chat.open()
    yield chat
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    chat.proxy.close()
    assert (faults, chat.proxy.strays) == ([], [])


def token(text, drafter=None, model="own"):
    return {"model": model, "choices": [{"delta": {"content": text}, "guesses": [{"text": text, "drafter": drafter}]}]}


def stream(*events, then="finish", speed=10, model="own"):
    def answer(relay):
        relay.begin(200, {"content-type": "text/event-stream"})
        metrics = {"speculative_decoding": {"tokens_per_second": speed}}
        last = {"model": model, "choices": [{"delta": {}, "finish_reason": "stop"}], "metrics": metrics}
        for event in [*events, *[last, "[DONE]"] * (then == "finish")]:
            relay.write(f"data: {event if isinstance(event, str) else json.dumps(event)}\n\n".encode())
        relay.hold() if then == "hold" else relay.write(b"")

    return answer


def html(status):
    def answer(relay):
        relay.begin(status, {"content-type": "text/html"})
        relay.write(b"<html><h1>Gateway</h1></html>")
        relay.write(b"")

    return answer


def test_reasoning_is_folded_and_text_stays_text(chat):
    chat.ask(MARKUP + say(THINKING + MARKUP))
    assert chat.shown() == [MARKUP + say(THINKING + MARKUP), MARKUP]
    reasoning = chat.answer.locator(".reasoning")
    assert (reasoning.text_content(), reasoning.is_visible()) == (THOUGHT, False)
    chat.answer.get_by_text("Reasoning").press("Enter")
    expect(reasoning).to_be_visible()
    assert chat.page.locator("main img, main b").count() == 0
    expect(chat.page.get_by_role("status")).to_have_text(MARKUP)

    chat.press(REPLAY)
    expect(chat.replay.locator(".note")).to_contain_text("Same text")
    first, replayed = chat.proxy.posts
    assert replayed == first | {"speculate": False, "model": "own"}


def test_the_policy_allows_only_the_page_itself(agent):
    policy = agent.fetch("/")[2]["Content-Security-Policy"]
    sources = {source for rule in policy.split("; ") for source in rule.split()[1:] if "sha256-" not in source}
    assert policy.startswith("default-src 'none'")
    assert sources == {"'none'", "'self'", "data:", "'script'"}


def test_a_sub_path_works_without_its_last_slash(chat):
    chat.open(chat.proxy.url[:-1])
    chat.ask(say("Hello"))
    assert chat.content.text_content() == "Hello"


def test_the_history_after_stop_is_what_the_page_shows(chat, agent):
    whole = "word " * 150
    chat.ask("slowly " + say(whole), until="running")
    expect(chat.content).to_contain_text("word")
    chat.press("Stop", until="stopped")
    assert chat.note.text_content() == "Stopped."
    agent.wait_until_idle()

    chat.ask("Stopped before any text", stream(then="hold"), until="running")
    chat.message.press("Escape")
    chat.reaches("stopped")
    chat.ask("Next", stream(token("Yes")))
    assert chat.history() == chat.shown()[:-1]
    assert (len(chat.history()), whole.startswith(chat.history()[1]), chat.history()[1] != whole) == (4, True, True)


def test_a_server_that_dies_is_named_and_the_question_is_kept(chat, agent):
    chat.ask(say("Whole"), stream(token("Half"), then="hold"), until="running")
    expect(chat.content).to_have_text("Half")
    chat.proxy.close()
    chat.reaches("failed")
    assert "connection to the server was lost" in chat.note.text_content()

    chat.press("Try again", until="failed")
    assert ("cannot be reached" in chat.note.text_content(), chat.content.text_content()) == (True, "Half")

    chat.proxy = Proxy(agent.address, chat.proxy.server_port)
    chat.proxy.key = agent.key
    chat.press("Try again", until="done")
    assert (chat.history(), chat.shown(), chat.note.text_content()) == ([say("Whole")], [say("Whole"), "Whole"], "")


def test_each_failure_has_a_plain_message(chat):
    failures = {
        "A proxy in front of Sooner replied with error 502": html(502),
        "sign-in page": html(200),
        "a proxy, ended the answer before it was finished": stream(token("Half"), then="end"),
        "The server ended the answer before": stream(token("Half"), "[DONE]", then="end"),
        "problem: the server is stopping": stream({"error": {"message": "the server is stopping"}}, then="end"),
        "cannot read": stream("{broken", then="end"),
    }
    for message, fault in failures.items():
        chat.ask("Hi", fault, until="failed")
        assert message in chat.note.text_content()
    assert (chat.button("Try again").count(), chat.button(REPLAY).count()) == (1, 0)
    chat.press("Edit the question")
    assert (chat.message.input_value(), chat.page.locator(".user").count()) == ("Hi", len(failures) - 1)


def test_an_answer_at_its_limit_is_marked_and_goes_on(chat):
    chat.page.get_by_label("Token limit").fill("4")
    chat.ask(say("one two 3"), until="cut")
    assert (chat.content.text_content(), chat.note.text_content()) == ("one ", "Cut short at the token limit.")
    chat.press("Go on", until="cut")
    chat.press("Go on", until="done")
    assert (chat.history()[1:], chat.content.text_content()) == (["one two"], "one two 3")

    chat.press(REPLAY)
    expect(chat.replay.locator(".note")).to_contain_text("Same text")
    assert [post | {"speculate": False, "model": "own"} for post in chat.proxy.posts[:3]] == chat.proxy.posts[3:]
    chat.ask("Next", stream(token("Yes")))
    assert chat.history() == [say("one two 3"), "one two 3", "Next"]


def test_a_limit_within_the_reasoning_offers_more_tokens(chat):
    chat.page.get_by_label("Token limit").fill("14")
    chat.ask(say(THINKING + "Yes"), until="cut")
    assert "while still reasoning" in chat.note.text_content()
    chat.press("Try again with 28 tokens", until="done")
    assert (chat.answer.locator(".reasoning").text_content(), chat.content.text_content()) == (THOUGHT, "Yes")


def test_a_full_context_is_named_and_a_new_chat_is_offered(chat, agent):
    chat.ask("x" * CONTEXT, until="full")
    assert "This message is longer than the model's context" in chat.note.text_content()
    chat.press("Edit the question")

    question = say("More than there is room for")
    used = agent.fetch("/tokenize", {"messages": [{"role": "user", "content": question}]})[1]["count"]
    chat.ask("x" * (CONTEXT - used - 4) + question, until="full")
    assert (chat.content.text_content()[:3], chat.button("Go on").count()) == ("Mor", 0)
    chat.ask("And then?", until="full")
    assert "This chat has filled the model's context" in chat.note.text_content()
    chat.press("Start a new chat")
    assert (chat.shown(), chat.message.input_value()) == ([], "And then?")


def test_a_double_click_sends_one_request(chat):
    chat.proxy.faults.append(stream(token("Half"), then="hold"))
    chat.message.fill("Hi")
    chat.button("Send").dblclick()
    expect(chat.content).to_have_text("Half")
    assert (len(chat.proxy.posts), chat.note.text_content()) == (1, "Writing…")
    chat.press("New chat")
    chat.ask("Anew", stream(token("Yes")))
    assert (chat.history(), chat.shown()) == (["Anew"], ["Anew", "Yes"])


def test_a_replay_is_in_view_and_its_verdict_is_true(chat):
    tokens = [token("line\n" * 40), token("end", "suffix")]
    chat.ask("Hi", stream(*tokens, speed=24))
    chat.ask("Later", stream(*tokens))
    replay = chat.page.locator(".replay").first
    verdicts = {
        "Same text, 2.4x faster with speculation.": stream(*tokens, speed=10),
        "Same text, 1.5x slower with speculation.": stream(*tokens, speed=36),
        "about the same speed": stream(*tokens, speed=24.5),
        "The texts differ": stream(tokens[0], token("other")),
        "error 504": html(504),
        "Writing…": stream(*tokens, then="hold"),
    }
    for verdict, fault in verdicts.items():
        chat.proxy.faults.append(fault)
        chat.press(REPLAY)
        expect(replay.locator(".note")).to_contain_text(verdict)
        expect(replay.locator(".note")).to_be_in_viewport()
        assert chat.history() == ["Hi"]


def test_a_drafter_keeps_its_colour_and_has_a_plain_name(chat):
    def colours(*drafters):
        chat.ask("Hi", stream(token("Own"), *(token(name, name) for name in drafters)))
        script = "all => all.map(span => [span.textContent, getComputedStyle(span).backgroundColor])"
        return dict(chat.content.locator("span").evaluate_all(script))

    first = colours("suffix", "recycle", "Small-1B")
    assert len(set(first.values()) - {"rgba(0, 0, 0, 0)"}) == 3
    legend = chat.page.locator("#legend span").all_text_contents()
    assert legend == ["earlier text", "the model's past choices", "the drafter Small-1B"]
    chat.press("New chat")
    chat.page.reload()
    assert colours("Small-1B", "recycle", "suffix") == first


def test_guesses_keep_their_places_around_reasoning(chat):
    drafters = {"<think>": None, "hm": "recycle", "</think>\n": None, "I ": None, "think": "suffix"}
    guesses = [{"text": text, "drafter": drafter} for text, drafter in drafters.items()]
    choice = {"delta": {"reasoning": "hm", "content": "I think"}, "guesses": guesses}
    chat.ask("Hi", stream({"model": "own", "choices": [choice]}))
    assert chat.answer.locator(".reasoning [title*=choices]").all_text_contents() == ["hm"]
    assert chat.content.locator("[title*=earlier]").all_text_contents() == ["think"]


def test_a_reload_keeps_the_chat_even_in_mid_answer(chat):
    chat.ask("First", stream(token("Old", model="former"), model="former"))
    chat.ask(say("Half and half"), stream(token("Half", "suffix"), then="hold"), until="running")
    expect(chat.content).to_have_text("Half")
    chat.message.fill("Unsent")
    chat.page.reload()
    expect(chat.page.locator("#model")).to_have_text("own")
    assert (chat.shown(), chat.message.input_value()) == (["First", "Old", say("Half and half"), "Half"], "Unsent")
    assert "Interrupted" in chat.note.text_content()
    assert chat.page.locator(".figures").first.text_content().endswith("by former")
    assert chat.button(REPLAY).count() == 0
    chat.press("Go on", until="done")
    assert chat.content.text_content() == "Half and half"


def test_another_tab_has_its_own_chat_and_survives_a_blocked_store(chat):
    chat.ask("Mine", stream(token("Yes")))
    with chat.page.context.new_page() as page:
        other = Chat(page, chat.proxy)
        other.open()
        assert other.shown() == []
        page.add_init_script("Object.defineProperty(window, 'sessionStorage', {get() { throw new Error('blocked') }})")
        other.open()
        other.ask("Theirs", stream(token("No")))
        expect(page.locator("#unsaved")).to_contain_text("a reload will lose this chat")
    chat.page.reload()
    assert chat.shown() == ["Mine", "Yes"]


def test_a_full_or_unreadable_store_is_reported(chat):
    chat.ask("Hi", stream(token("Yes")))
    chat.page.evaluate(
        """() => { for (let size = 1 << 23, name = 0; size; ) {
            try { sessionStorage.setItem(name++, "x".repeat(size)) } catch { size >>= 1 } } }"""
    )
    chat.ask("More", stream(token("Yes")))
    expect(chat.page.locator("#unsaved")).to_contain_text("a reload will lose this chat")
    chat.page.evaluate("sessionStorage.clear()")
    for damage in ("state.version++", "state.turns[0].answer.parts = 1"):
        chat.ask("Hi", stream(token("Yes")))
        chat.page.evaluate(f"""() => {{
            const name = sessionStorage.key(0), state = JSON.parse(sessionStorage[name]);
            {damage};
            sessionStorage[name] = JSON.stringify(state);
            Storage.prototype.setItem = Storage.prototype.removeItem = () => {{}};
        }}""")
        chat.page.reload()
        expect(chat.page.locator("#unsaved")).to_contain_text("could not be read")
        assert chat.shown() == []


def test_a_key_is_asked_for_checked_and_never_stored(chat, agent):
    chat.proxy.key = None
    chat.page.reload()
    error, key = chat.page.locator("#error"), chat.page.get_by_label("API key")
    expect(error).to_contain_text("needs an API key")
    for wrong in ("wrong", "ключ"):
        key.fill(wrong)
        chat.ask(say("In"), until="failed")
        assert "did not accept this API key" in chat.note.text_content()
    key.fill(agent.key)
    key.press("Enter")
    expect(chat.message).to_be_focused()
    chat.press("Try again", until="done")
    kept = chat.page.evaluate("JSON.stringify([sessionStorage, localStorage, document.cookie, location.href])")
    assert (say("In") in kept, agent.key in kept) == (True, False)


def test_waiting_is_told_apart_from_silence_on_a_phone(chat):
    with chat.page.context.browser.new_context(viewport={"width": 320, "height": 560}) as context:
        phone = Chat(context.new_page(), chat.proxy)
        phone.page.clock.install()
        phone.open()
        progress = {"model": "own", "choices": [], "prompt_progress": {"processed": 40, "total": 100}}
        phone.ask("x" * 300, stream(progress, then="hold"), until="running")
        expect(phone.note).to_have_text("Reading the chat: 40%")
        phone.page.clock.fast_forward(20_000)
        expect(phone.note).to_have_text(re.compile("silent for a while"))
        for part in (phone.note, phone.button("Stop"), phone.button("Send"), phone.button("New chat")):
            expect(part).to_be_in_viewport(ratio=1)
        assert phone.page.evaluate("[...document.querySelectorAll('html, main')].every(one => one.scrollWidth <= 320)")
