"""The manual's examples run as they are printed, on tiny models that stand under the names they use."""

import itertools
import json
import re
import shlex
from pathlib import Path

import pytest
import torch
import transformers
import typer

from sooner import LLM
from sooner.cli import main, serve
from sooner.drafters.ngram import NgramDrafter
from sooner.models.registry import families
from sooner.verifiers import RejectionVerifier
from support.gguf_models import convert, save
from support.lora import save_adapter
from support.servers import ForkedServer
from support.tiny import save_tiny_model

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
MODELS = (
    *("MODEL", "SMALL_MODEL", "DRAFTER", "Qwen/Qwen3-8B", "openai/gpt-oss-20b"),
    *("HuggingFaceTB/SmolLM2-1.7B-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"),
)
LOCAL_URL = re.compile(r"http://127\.0\.0\.1:\d+")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.S | re.M)


def commands(page):
    """The words after `sooner`, and whether another program starts it."""
    for line in "".join(blocks(page, "sh")).splitlines():
        if found := re.search(r"\bsooner ((?:run|serve|bench|replay|check|train|list) .*)", line):
            yield shlex.split(found[1], comments=True), found.start() > 0


def pages_with(examples):
    return pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    save_tiny_model(folder / "llama", max_position_embeddings=256)
    save_tiny_model(folder / "other", "phi", max_position_embeddings=256)
    save_adapter(transformers.AutoModelForCausalLM.from_pretrained(folder / "llama"), folder / "adapter")
    return folder


@pytest.fixture(scope="module")
def url(models):
    with ForkedServer(models / "llama", models / "log", "--served-model-name", "*") as server:
        yield server.url


@pytest.fixture
def workspace(models, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sooner.system.hardware.physical_cores", lambda: 1)
    others = dict.fromkeys(("openai-community/gpt2", "distilbert/distilgpt2"), "other") | {"my-adapter": "adapter"}
    for name, kind in (dict.fromkeys(MODELS, "llama") | others).items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).symlink_to(models / kind)
    entries = "".join(json.dumps({"prompt": word, "response": "Yes.", "max_tokens": 8}) + "\n" for word in "abcd")
    for name in ("prompts.jsonl", "traces.jsonl", "question.txt"):
        Path(name).write_text(entries)
    save(Path("model-Q4_K_M.gguf"), *convert(models / "llama"))
    Path("reviews.csv").write_text("customer,review\nAnn,Good\n")
    Path("schema.json").write_text('{"type": "boolean"}')


@pages_with(lambda page: blocks(page, "python"))
def test_python(page, workspace, url):
    import openai
    import pydantic

    import sooner.compat
    import sooner.sampling

    model = transformers.AutoModelForCausalLM.from_pretrained("MODEL")
    tokenizer = transformers.AutoTokenizer.from_pretrained("MODEL")
    with LLM("MODEL", max_model_len=16) as llm:
        names = {
            **{name: getattr(one, name) for one in (sooner, sooner.compat, sooner.sampling) for name in one.__all__},
            **dict.fromkeys(("model", "small_model", "target", "drafter"), model),
            **{"openai": openai, "llm": llm, "tokenizer": tokenizer, "ids": [1, 2], "logits": torch.zeros(2, 9)},
            **{"inputs": tokenizer("Hi", return_tensors="pt"), "messages": [{"role": "user", "content": "Hi"}]},
            **{"Person": pydantic.create_model("Person", age=int), "MyVerifier": RejectionVerifier},
            "MyDrafter": NgramDrafter,
        }
        for block in blocks(page, "python"):
            exec(LOCAL_URL.sub(url, block), names)


@pages_with(lambda page: list(commands(page)))
def test_commands(page, workspace, url, monkeypatch, capsys):
    """A server goes as far as listening. Commands that need other programs or machines are only parsed."""
    listener = serve.Listener
    monkeypatch.setattr(serve, "Listener", lambda host, port, *keys: listener(host, 0, *keys))
    monkeypatch.setattr(listener, "serve", lambda *_: None)
    scores = itertools.count(1)  # A random model teaches nothing, and only a drafter that improves is written.
    for lessons in ("lessons.FeatureLessons", "distillation.Distillation"):
        monkeypatch.setattr(f"sooner.train.{lessons}.score", lambda *_: next(scores) / 100)
    for words, is_launched in commands(page):
        words = [LOCAL_URL.sub(url, word) for word in words if word not in ("<", "question.txt")]
        if is_launched or "--replicas" in words:
            typer.main.get_command(main.app).commands[words[0]].make_context(words[0], words[1:])
            continue
        with open("question.txt") as question:
            monkeypatch.setattr("sys.stdin", question)
            assert main.execute(words) == 0, (words, capsys.readouterr().err)


@pages_with(None)
def test_links_and_make_targets_exist(page):
    text = re.sub(r"^```python.*?^```", "", page.read_text(), flags=re.S | re.M)
    for file, heading in re.findall(r"\]\((?!https://)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / file if file else page
        assert target.exists()
        if heading:
            titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert heading in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
    rules = (ROOT / "Makefile").read_text() + (ROOT / "tests/native/native.mk").read_text()
    assert [name for name in re.findall(r"(?:`|^)make ([a-z-]+)", text, re.M) if f"\n{name}:" not in rules] == []


def test_the_tests_that_are_cited_exist():
    cited = re.findall(r"`(\w+)/(\w+)`: ((?:`\w+`(?:, )?)+)", (ROOT / "docs/contributing.md").read_text())
    assert len(cited) > 20
    for folder, file, names in cited:
        source = (ROOT / "tests" / folder / f"test_{file}.py").read_text()
        assert [name for name in re.findall(r"\w+", names) if f"def test_{name}(" not in source] == []


def test_the_table_of_models_is_the_registry():
    rows = re.findall(r"^\| ([^|]+) \| (`[^|]+) \|.*\|.*\|$", (ROOT / "docs/models.md").read_text(), re.M)
    types = {}
    for kind, (family, _) in families().items():
        types.setdefault(family.name, set()).update([kind, *family.wrappers])
    assert {name: set(re.findall(r"\w+", listed)) for name, listed in rows[1:]} == types


def test_the_family_that_is_shown_is_the_whole_file():
    assert blocks(ROOT / "docs/contributing.md", "py") == [(ROOT / "src/sooner/models/families/mixtral.py").read_text()]
