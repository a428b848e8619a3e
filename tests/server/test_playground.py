"""The playground, in Chromium."""

import os
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
MARKUP = '<img src=x onerror="alert`broken`"><b>bold</b> '


@pytest.fixture
def page():
    if not CHROMIUM and not os.environ.get("CI"):
        pytest.skip("needs Chromium")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-background-networking"])
        expect.set_options(timeout=60_000)
        yield browser.new_page()
        browser.close()


def test_chat_colours_and_replay(page, start):
    defaults = '{"structured_outputs": {"regex": "%s[a-z]{30}"}}' % MARKUP.replace('"', '\\"')  # noqa: UP031
    with start("--api-key", "k", "--draft-tokens", 8, "--override-generation-config", defaults, key="k") as server:
        requests, errors = [], []
        page.on("request", lambda request: requests.append(request))
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(server.url)
        expect(page.get_by_role("alert")).to_contain_text("API key")
        page.get_by_label("API key").fill("k")
        page.get_by_label("Message").fill(MARKUP)
        page.get_by_label("Message").press("Enter")

        expect(page.locator(".assistant .text")).to_have_text(re.compile(re.escape(MARKUP) + "[a-z]{30}"))
        page.get_by_role("button", name="Replay with speculation off").click()
        expect(page.locator(".verdict")).to_contain_text("Same text")
        fast, plain = page.locator(".figures").all_inner_texts()
        assert re.fullmatch(r"Speculation on: \d+ tokens in [\d.]+ s, [\d.]+ tokens/s, [2-9]\.\d\d tokens/step", fast)
        assert plain.endswith("1.00 tokens/step")
        guessed = page.locator(".assistant span[title=grammar]").first
        assert guessed.evaluate("span => getComputedStyle(span).backgroundColor") != "rgba(0, 0, 0, 0)"
        expect(page.locator("#legend")).to_contain_text("grammar")
        assert (page.locator("main img, main b").count(), errors) == (0, [])

        page.get_by_label("Message").fill("More")
        page.get_by_role("button", name="Send").click()
        expect(page.locator(".replay")).to_have_count(2)
        first, replayed, second = (request.post_data_json for request in requests if request.method == "POST")
        assert replayed == first | {"speculate": False}
        assert [message["role"] for message in second["messages"]] == ["user", "assistant", "user"]
        assert all(request.url.startswith(server.url) for request in requests)
