"""What `make test-wheel` or `make test-lowest` installed, used from outside the checkout."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest

from sooner import LLM, SamplingParams
from support.gguf_models import convert, save
from support.servers import Server
from support.tiny import save_tiny_model

ROOT = Path(__file__).parents[2]
BIN = ROOT / os.environ.get("SOONER_INSTALLED", "build/wheel") / "bin"
MESSAGES = [{"role": "user", "content": "Hi"}]


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)


@pytest.fixture(scope="module")
def expected(model):
    with LLM(model, draft="none") as llm:
        return llm.chat(MESSAGES, SamplingParams(seed=1, max_tokens=16))[0]


def run(program, *arguments):
    return subprocess.run([BIN / program, *map(str, arguments)], capture_output=True, text=True, timeout=300)


def test_the_package_is_whole_and_its_own():
    folder = Path(run("python", "-c", "import sooner; print(sooner.__file__)").stdout.strip()).parent
    assert folder.is_relative_to(BIN.parent)
    assert all((folder / name).is_file() for name in ("py.typed", "_kernels.pyi", "backends/gpu/backend.py"))


def test_run(model, expected):
    ended = run("sooner", "run", model, "Hi", "--seed", 1, "--max-tokens", 16, "--json")
    assert ended.returncode == 0, ended.stderr
    assert json.loads(ended.stdout)["token_ids"] == expected.token_ids


def test_serve(model, expected, tmp_path):
    with Server(model, tmp_path / "log", program=[BIN / "sooner"]) as server:
        assert server.chat(seed=1, max_tokens=16).choices[0].message.content == expected.text
        assert server.chat(extra_body={"guided_choice": ["yes"]}).choices[0].message.content == "yes"
        assert "<html" in server.fetch("/")[1]


def test_the_readme_runs_a_gguf_file_and_serves_a_tool_call(tmp_path):
    save_tiny_model(tmp_path / "model", max_position_embeddings=2048)
    file = save(Path("model-Q4_K_M.gguf"), *convert(tmp_path / "model"), ["Q4_0", "Q8_0"])
    ended = run("sooner", "run", file, "Hello", "--max-tokens", 8, "--seed", 1, "--json")
    assert len(json.loads(ended.stdout)["token_ids"]) == 8
    path, body = re.search(r"curl http://[^/]+(\S+) .*? -d '(.*?)'", (ROOT / "README.md").read_text(), re.S).groups()
    with Server(file, tmp_path / "log", program=[BIN / "sooner"]) as server:
        [call] = server.fetch(path, body.encode())[1]["choices"][0]["message"]["tool_calls"]
    assert call["function"]["name"] == "weather"
    assert json.loads(call["function"]["arguments"])["city"] in ("Paris", "Rome")


@pytest.mark.parametrize(
    ("arguments", "status", "cause"), [(["./absent", "Hi"], 1, "absent"), (["--tempreture", 1], 2, "--tempreture")]
)
def test_an_error_is_one_line(arguments, status, cause):
    ended = run("sooner", "run", *arguments)
    [line] = ended.stderr.splitlines()
    assert (ended.returncode, line.startswith("error: "), cause in line) == (status, True, True)


def test_a_spreadsheet_on_two_ranks_with_a_draft_store(model):
    Path("reviews.csv").write_bytes("id;review\r\n1;Très bon, 5 €\r\n".encode("cp1252"))
    flags = ["--raw", "--json", "--max-tokens", 8, "--ignore-eos", "--tensor-parallel", 2, "--draft-store", "store"]
    ended = run("sooner", "run", model, "--input", "reviews.csv", "--template", "{review}", *flags)
    assert ended.returncode == 0, ended.stderr
    result = json.loads(ended.stdout)
    assert (bytes(result["prompt_token_ids"]).decode(), len(result["token_ids"])) == ("Très bon, 5 €", 8)
    assert Path("store/suffix.safetensors").is_file()


def test_installed_extras(tmp_path):
    save_tiny_model(tmp_path / "phi", "phi")
    Path("prompts.txt").write_text("Hi\n")
    flags = ["--max-tokens", 4, "--repeats", 1, "--config", "--draft ngram", "--plot", "speed.svg"]
    ended = run("sooner", "bench", tmp_path / "phi", "prompts.txt", *flags)
    assert ended.returncode == 0, ended.stderr
    assert "<svg" in Path("speed.svg").read_text()


def test_a_missing_extra_names_its_install_command(model, tmp_path):
    save_tiny_model(tmp_path / "phi", "phi")
    Path("prompts.txt").write_text("Hi\n")
    for package, arguments in {
        "transformers": ["run", tmp_path / "phi", "Hi"],
        "matplotlib": ["bench", model, "prompts.txt", "--plot", "speed.svg"],
        "ray": ["serve", model, "--port", 0, "--replicas", 2, "--ray-address", "auto"],
    }.items():
        ended = run("sooner", *arguments)
        assert ended.returncode
        assert f"install it with: pip install '{package}" in ended.stderr.splitlines()[-1]
