"""What `make test-wheel` installed, used from outside the checkout."""

import json
import subprocess
from pathlib import Path

import pytest

from sooner import LLM, SamplingParams
from support.servers import Server
from support.tiny import save_tiny_model

BIN = Path(__file__).parents[2] / "build/wheel/bin"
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
