"""Takes docs/playground.png from a real answer and its replay. It shows speeds, so run it on a quiet machine."""

import argparse
import shutil
from pathlib import Path

import harness
from playwright.sync_api import expect, sync_playwright

QUESTION = "Write a Python class Point with x, y and z, and methods to add, subtract and scale points. Only the code."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `sooner serve`.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--question", default=QUESTION)
    parser.add_argument("--out", type=Path, default=Path(__file__).parents[1] / "docs" / "playground.png")
    options, flags = parser.parse_known_args()
    expect.set_options(timeout=300_000)
    with harness.serving(options.model, *flags) as url, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 920, "height": 480})
        page.goto(url)
        page.get_by_label("Temperature").fill("0")
        page.get_by_label("Message").fill(options.question)
        page.get_by_role("button", name="Send").click()
        page.get_by_role("button", name="Replay without speculation").click(timeout=300_000)
        expect(page.locator(".replay")).to_have_attribute("data-state", "done")
        hidden = page.locator("main").evaluate("main => main.scrollHeight - main.clientHeight")
        page.set_viewport_size({"width": 920, "height": 480 + hidden})
        page.screenshot(path=options.out)
        print(*page.locator(".figures, .replay .note").all_text_contents(), sep="\n")


if __name__ == "__main__":
    main()
